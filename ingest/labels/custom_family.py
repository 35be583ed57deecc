"""Fitting a user's own family on a run's stored grids, by the same method and control as the built-in ones."""

from dataclasses import dataclass

import numpy as np
import torch

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.heuristics.families import Family, Rules
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.ingest.labels import control
from neuroncat.ingest.labels.echoes import Written
from neuroncat.ingest.labels.fitting import Fitter, place_groups
from neuroncat.ingest.labels.groups import Sums
from neuroncat.ingest.labels.rules import Rulebook

COLUMNS = (
    "layer",
    "neuron",
    "heuristic",
    "description",
    "polarity",
    "turn",
    "explained",
    "explained_together",
)


@dataclass(frozen=True)
class FamilyFit:
    labels: Rows  # the best explained first; not stored
    false_label_rate: float


def fit_family(catalog: Catalog, rules: Rules, place: int = 0, run: RunName = None) -> FamilyFit:
    """Label the top neurons of a place with these rules alone, such as `Range("a", 0, 9) & Residues("b", 2, (0,))`."""
    run, listed = catalog.run(run), list(rules)
    problems, held_out = catalog.problems(run, place)
    book = Rulebook(problems, [Family("own", lambda _: listed)])
    groups = place_groups(
        book, np.arange(len(problems)), held_out, catalog.written(run, place), True, torch.device("cpu")
    )
    fitter = Fitter(book, Written(groups), fine=True)
    if not control.can_label(fitter) or not fitter.screens:
        raise NeuroncatError(
            f"at place {place} of run {run.run}, each rule has too few prompts on one of its sides,"
            " or only echoes the tokens already written"
        )
    neurons: list[tuple[int, int]] = []
    sums, sample = [], []
    for stack in catalog.grid_stacks(place, run):
        grids = torch.as_tensor(stack.values).T
        neurons += zip(stack.layer.tolist(), stack.neuron.tolist(), strict=True)
        sums.append(groups.sums(grids))
        sample.append(grids[:, :: max(1, run.top * run.layers // control.SHUFFLES)].clone())
    false_label_rate = control.calibrate(fitter, torch.cat(sample, dim=1), run.seed)
    labels = fitter.fit(Sums.cat(sums))
    rows: list[Row] = []
    polarity = labels.polarity
    for at, turn in ((labels.rule >= 0) & ~labels.is_echo).nonzero().tolist():
        rule = book.rules[int(labels.rule[at, turn])].heuristic
        figures = (
            int(polarity[at, turn]),
            turn + 1,
            float(labels.alone[at, turn]),
            float(labels.explained[at]),
        )
        rows.append(dict(zip(COLUMNS, (*neurons[at], rule.sql, rule.english, *figures), strict=True)))
    return FamilyFit(Rows(sorted(rows, key=lambda row: -row["explained"]), COLUMNS), false_label_rate)
