"""Fitting a user's own family on a run's stored grids, by the same method and control as the built-in ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from neuroncat.catalog.heuristics.families import Rules
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.runs import Run
from neuroncat.ingest.labels import control
from neuroncat.ingest.labels.fitting import FittedLabels, Fitter, resolution_of
from neuroncat.ingest.labels.groups import Sums
from neuroncat.ingest.labels.matrix import LABEL_COLUMNS, label_rows, listed_family, matrix_fitter
from neuroncat.ingest.labels.regression import Moments
from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.model.devices import DTYPES

COLUMNS = ("layer", "neuron", *LABEL_COLUMNS)


@dataclass(frozen=True)
class FamilyFit:
    labels: Rows  # the best explained first
    false_label_rate: float


@dataclass(frozen=True, eq=False)
class FittedGrids:
    """Some of a place's top neurons."""

    addresses: np.ndarray  # [neurons, (layer, neuron)]
    grids: Tensor  # [prompts, neurons]
    sums: Sums
    fitting_mean: Tensor
    labels: FittedLabels

    @classmethod
    def cat(cls, parts: list[Self]) -> Self:
        return cls(
            np.concatenate([part.addresses for part in parts]),
            torch.cat([part.grids for part in parts], dim=1),
            Sums.cat([part.sums for part in parts]),
            torch.cat([part.fitting_mean for part in parts]),
            FittedLabels.cat([part.labels for part in parts]),
        )

    def take(self, kept: Tensor) -> Self:
        return type(self)(
            self.addresses[kept.numpy()],
            self.grids[:, kept],
            self.sums.take(kept),
            self.fitting_mean[kept],
            self.labels.take(kept),
        )

    def rows(self, book: Rulebook) -> Iterator[Row]:
        for at, row in label_rows(book, self.labels, self.fitting_mean):
            yield dict(zip(COLUMNS, self.addresses[at].tolist(), strict=False)) | row


def fit_family(catalog: Catalog, rules: Rules, place: int = 0, run: RunName = None) -> FamilyFit:
    """Label the top neurons of a place with these rules alone, such as `Range("a", 0, 9) & Residues("b", 2, (0,))`.

    Nothing is stored; `store_family` does that.
    """
    run = catalog.run(run)
    book = Rulebook(catalog.problems(run)[0], [listed_family("own", rules)])
    fitter, false_label_rate = calibrated_fitter(catalog, run, place, book)
    rows = [row for some in fit_stored(catalog, run, place, fitter) for row in some.rows(book)]
    return FamilyFit(best_first(rows), false_label_rate)


def calibrated_fitter(catalog: Catalog, run: Run, place: int, book: Rulebook) -> tuple[Fitter, float]:
    """From a book of all the run's problems: a fitter for one place's stored grids, and its false-label rate."""
    having = np.searchsorted(book.problems.cells, catalog.problems(run, place)[0].cells)
    held_out, written = catalog.problems(run)[1], catalog.written(run, place)
    fitter = matrix_fitter(book, having, held_out, written, torch.device("cpu"))
    step = max(1, run.top * run.layers // control.SHUFFLES)
    sample = np.concatenate([stack.values[::step].copy() for stack in catalog.grid_stacks(place, run)])
    return fitter, control.calibrate(fitter, torch.as_tensor(sample).T, run.seed)


def fit_stored(catalog: Catalog, run: Run, place: int, fitter: Fitter) -> Iterator[FittedGrids]:
    for stack in catalog.grid_stacks(place, run):
        grids = torch.as_tensor(stack.values).T
        moments = Moments(fitter.written, sums := fitter.groups.sums(grids), resolution_of(DTYPES[run.dtype]))
        addresses = np.c_[stack.layer, stack.neuron]
        yield FittedGrids(addresses, grids, sums, moments.fitting_mean, fitter.fit_moments(moments))


def best_first(rows: list[Row]) -> Rows:
    return Rows(sorted(rows, key=lambda row: -row["explained"]), COLUMNS)
