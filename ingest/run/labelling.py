"""From one place's sums and grids to its rows: statistics, labels, periods, what top neurons write.

In the tables made here, `heuristic` holds indices into the rulebook; `tables.py` turns them into text.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from neuroncat.catalog.heuristics import Heuristic
from neuroncat.ingest.arrow import table
from neuroncat.ingest.interventions.swings import LabelList
from neuroncat.ingest.labels import control
from neuroncat.ingest.labels.echoes import Written
from neuroncat.ingest.labels.fitting import FLOAT32_NOISE, FittedLabels, Fitter, place_groups, resolution_of
from neuroncat.ingest.labels.groups import Groups, Sums
from neuroncat.ingest.labels.periods import sinusoids_of
from neuroncat.ingest.labels.regression import Moments
from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.model.threads import map_pieces
from neuroncat.ingest.progress import Advance
from neuroncat.ingest.prompts.tokens import Prompts
from neuroncat.ingest.run.label_columns import (
    direct_scores,
    label_columns,
    primary_columns,
    swapped_labels,
    weight_sums,
)
from neuroncat.ingest.run.outputs import OutputWeights
from neuroncat.ingest.run.sweep import PlaceRecord
from neuroncat.ingest.run.top_neurons import overlap


def groups_at(
    book: Rulebook, prompts: Prompts, held_out: np.ndarray, place: int, fine: bool, device: torch.device
) -> Groups:
    return place_groups(book, prompts.having(place), held_out, prompts.written(place), fine, device)


@dataclass
class PlaceLabeller:
    book: Rulebook
    prompts: Prompts
    held_out: np.ndarray
    place: int
    record: PlaceRecord
    top: Tensor  # [layers, neurons]: those whose grids are stored. The record's others serve the control
    seed: int

    def __post_init__(self) -> None:
        self.resolution = resolution_of(self.record.grids.dtype)
        groups = groups_at(self.book, self.prompts, self.held_out, self.place, True, self.top.device)
        self.fine = Fitter(self.book, Written(groups), fine=True)
        self.is_top = self.top[self.record.kept]
        self.false_label_rate = self.chance = None
        if control.can_label(self.fine):
            self.false_label_rate = control.calibrate(
                self.fine, self.record.grids, self.seed, self._control_neurons()
            )
            self.chance = self.fine.chance
        else:
            self.fine.screens, self.fine.echoes = [], None

    @cached_property
    def grids(self) -> Tensor:
        """[prompts, top neurons]. The control's are no longer needed, and are let go."""
        self.record.grids = self.record.grids.index_select(1, self.is_top.nonzero()[:, 0])
        return self.record.grids

    def fit(self, advance: Advance) -> tuple[LabelList, np.ndarray, list[Heuristic]]:
        """Every label, in the order of `tables`; which of them are echoes; and the rules that they use."""
        self.labels, self.statistics = self._every_neuron(advance)
        self.record.sums.clear()
        self.top_sums = self.fine.groups.sums(self.grids)
        self.top_labels = self.fine.fit(self.top_sums, self.resolution)
        self.labels.overwrite(self.top.flatten().nonzero()[:, 0], self.top_labels)
        at = (self.labels.rule >= 0).nonzero(as_tuple=True)
        used, rule = self.labels.rule[at].unique(return_inverse=True)
        found = LabelList(*(column.cpu().numpy() for column in (at[0], rule, self.labels.coefficient[at])))
        return (
            found,
            self.labels.is_echo[at].cpu().numpy(),
            [self.book.rules[index].heuristic for index in used.tolist()],
        )

    def tables(
        self, by_neuron: dict[str, Any], by_label: dict[str, np.ndarray], outputs: OutputWeights
    ) -> Iterator[tuple[str, pa.Table]]:
        """The two dicts hold the columns of `stored_neurons` and `stored_labels` that labelling does not make."""
        labels, statistics, finer, groups = self.labels, self.statistics, self.top_labels, self.fine.groups
        top = self.top.flatten().nonzero()[:, 0]
        weights = weight_sums(groups, outputs, self.top, self.prompts.answer(self.record.having, self.place))
        extra = torch.full((2, *labels.rule.shape), torch.nan, device=top.device)
        extra[0, top] = overlap(self.book, groups, self.grids, finer.rule, finer.polarity)
        extra[1, top] = direct_scores(self.book, groups, finer, weights)

        every = self._addresses(torch.arange(self.top.numel(), device=top.device))
        rows = table(
            **every, **by_neuron, **statistics, explained=labels.explained, is_top=self.top, has_grid=self.top
        )
        yield "stored_neurons", rows.filter(pc.field("fires") > 0) if "fires" in by_neuron else rows
        neuron, columns = label_columns(labels, statistics["fitting_mean"], *extra)
        yield (
            "stored_labels",
            table(
                **self._addresses(neuron),
                **by_label,
                **columns,
                effect=by_neuron["effect"].flatten()[neuron],
                rank=by_neuron["rank"].flatten()[neuron],
                is_top=self.top.flatten()[neuron],
            ),
        )
        if self.chance is not None:
            on_result = Fitter(self.book, Written(groups, ignored=True), True, variable="result")
            on_result.chance = self.chance
            for name, found in (
                ("neuron_writes", on_result.fit(weights, FLOAT32_NOISE, primary_only=True)),
                ("swapped_labels", swapped_labels(self.book, self.fine, self.top_sums, self.resolution)),
            ):
                neuron, columns = primary_columns(found)
                yield name, table(**self._addresses(top[neuron]), **columns)

    def _control_neurons(self) -> Tensor:
        """The neurons drawn at random, which are often sparse, and as many top ones."""
        drawn, top = (~self.is_top).nonzero()[:, 0], self.is_top.nonzero()[:, 0]
        return torch.cat([drawn, top[:: max(1, len(top) // max(len(drawn), 256))]])

    def _every_neuron(self, advance: Advance) -> tuple[FittedLabels, dict[str, Tensor]]:
        groups, problems = self.record.groups, self.prompts.problems.take(self.record.having)
        fitter = Fitter(self.book, Written(groups), fine=False)
        fitter.chance = self.fine.chance
        waves = sinusoids_of(self.book, groups, problems)
        together = 1 if groups.device.type == "cpu" else 2  # layers; a GPU is idle on less

        def fit_layers(first: int) -> tuple[FittedLabels, dict[str, Tensor]]:
            layers = self.record.sums[first : first + together]
            moments = Moments(fitter.written, Sums.cat(layers), self.resolution)
            if self.chance is None:
                moments.varies[:] = False
            fitted = fitter.fit_moments(moments)
            own = {
                "mean_activation": moments.mean,
                "std_activation": moments.std,
                "fitting_mean": moments.fitting_mean,
                "forced_token_explained": moments.written_share,
            }
            for variable, each in waves.items():
                wave = each.strongest(moments)
                own |= {
                    f"{name}_{variable}": x
                    for name, x in zip(("period", "phase", "periodic"), wave, strict=True)
                }
            advance(len(layers))
            return fitted, own

        found = map_pieces(fit_layers, range(0, len(self.record.sums), together), groups.device)
        labels, statistics = zip(*found, strict=True)
        return FittedLabels.cat(list(labels)), {
            name: torch.cat([own[name] for own in statistics]).float() for name in statistics[0]
        }

    def _addresses(self, flat: Tensor) -> dict[str, Tensor | int]:
        width = self.top.shape[1]
        return {"place": self.place, "layer": (flat // width).int(), "neuron": (flat % width).int()}
