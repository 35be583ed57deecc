"""From one place's sums and grids to its rows: statistics, labels, periods, what top neurons write.

In the tables made here, `heuristic` holds indices into the rulebook; `tables.py` turns them into text.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from neuroncat.catalog.heuristics import Heuristic
from neuroncat.catalog.heuristics.families import PLAIN_VARIABLES
from neuroncat.catalog.heuristics.labels import active_inside
from neuroncat.ingest.arrow import table
from neuroncat.ingest.interventions.swings import LabelList
from neuroncat.ingest.labels import control
from neuroncat.ingest.labels.echoes import Written
from neuroncat.ingest.labels.fitting import FittedLabels, Fitter, place_groups
from neuroncat.ingest.labels.groups import Groups, Sums, neurons_at_once
from neuroncat.ingest.labels.periods import Waves
from neuroncat.ingest.labels.regression import Moments
from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.progress import Advance
from neuroncat.ingest.prompts.tokens import Prompts
from neuroncat.ingest.run.outputs import OutputWeights
from neuroncat.ingest.run.sweep import PlaceRecord
from neuroncat.ingest.run.top_neurons import overlap

FLOAT32_NOISE = 1e-5  # how far rounding alone moves a constant activation, relative to its size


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
        self.resolution = max(FLOAT32_NOISE, torch.finfo(self.record.grids.dtype).eps / 2)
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
        """[prompts, top neurons]"""
        self.record.grids = self.record.grids[:, self.is_top]  # the control's are no longer needed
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
        labels, statistics, finer, sums = self.labels, self.statistics, self.top_labels, self.top_sums
        top = self.top.flatten().nonzero()[:, 0]
        # A weight belongs to the token being predicted, so it cannot echo the ones before.
        weights, plain = self._weight_sums(outputs), Written(self.fine.groups, ignored=True)
        extra = torch.full((2, *labels.rule.shape), torch.nan, device=top.device)
        extra[0, top] = overlap(self.book, self.fine.groups, self.grids, finer.rule, finer.polarity)
        extra[1, top] = self._direct_scores(finer, Moments(plain, weights, FLOAT32_NOISE))

        every = self._addresses(torch.arange(self.top.numel(), device=top.device))
        yield (
            "stored_neurons",
            table(
                **every,
                **by_neuron,
                **statistics,
                explained=labels.explained,
                is_top=self.top,
                has_grid=self.top,
            ),
        )
        at = (labels.rule >= 0).nonzero(as_tuple=True)
        neuron, turn = at
        mean = statistics["fitting_mean"]
        baseline = mean - (labels.coefficient * labels.share).nansum(1)
        yield (
            "stored_labels",
            table(
                **self._addresses(neuron),
                **by_label,
                heuristic=labels.rule[at],
                polarity=labels.polarity[at],
                explained=labels.alone[at],
                turn=turn + 1,
                added=labels.added[at],
                beyond_forced_token=(labels.alone * ~labels.is_echo)[at],
                is_echo=labels.is_echo[at],
                active_inside=active_inside(mean[neuron], labels.coefficient[at], labels.share[at]),
                baseline=baseline[neuron],
                coefficient=labels.coefficient[at],
                overlap=extra[0][at],
                direct_score=extra[1][at],
                effect=by_neuron["effect"].flatten()[neuron],
                rank=by_neuron["rank"].flatten()[neuron],
                is_top=self.top.flatten()[neuron],
            ),
        )
        if self.chance is not None:
            on_result = Fitter(self.book, plain, True, variable="result")
            swapped = Fitter(self.book, Written(self.fine.groups.swapped()), fine=True)
            on_result.chance = swapped.chance = self.chance
            yield (
                "neuron_writes",
                self._primaries(top, on_result.fit(weights, FLOAT32_NOISE, primary_only=True)),
            )
            flipped = Sums(sums.groups.flip(0), sums.squares.flip(0), sums.centre)
            yield (
                "swapped_labels",
                self._primaries(top, swapped.fit(flipped, self.resolution, primary_only=True)),
            )

    def _control_neurons(self) -> Tensor:
        """The neurons drawn at random, which are often sparse, and as many top ones."""
        drawn, top = (~self.is_top).nonzero()[:, 0], self.is_top.nonzero()[:, 0]
        return torch.cat([drawn, top[:: max(1, len(top) // max(len(drawn), 256))]])

    def _every_neuron(self, advance: Advance) -> tuple[FittedLabels, dict[str, Tensor]]:
        groups, problems = self.record.groups, self.prompts.problems.take(self.record.having)
        fitter = Fitter(self.book, Written(groups), fine=False)
        fitter.chance = self.fine.chance
        waves = {
            variable: Waves(self.book, groups, variable, problems[variable]) for variable in PLAIN_VARIABLES
        }
        labels, statistics = [], []
        together = 1 if groups.device.type == "cpu" else 2  # layers; a GPU is idle on less
        for first in range(0, len(self.record.sums), together):
            layers = self.record.sums[first : first + together]
            moments = Moments(fitter.written, Sums.cat(layers), self.resolution)
            if self.chance is None:
                moments.varies[:] = False
            labels.append(fitter.fit_moments(moments))
            own = {
                "mean_activation": moments.mean,
                "std_activation": moments.std,
                "fitting_mean": moments.fitting_mean,
                "forced_token_explained": moments.written_share,
            }
            for variable in PLAIN_VARIABLES:
                wave = waves[variable].strongest(moments)
                own |= {
                    f"{name}_{variable}": x
                    for name, x in zip(("period", "phase", "periodic"), wave, strict=True)
                }
            statistics.append(own)
            advance(len(layers))
        return FittedLabels.cat(labels), {
            name: torch.cat([own[name] for own in statistics]).float() for name in statistics[0]
        }

    def _weight_sums(self, outputs: OutputWeights) -> Sums:
        """Each top neuron's weight on each prompt's answer, summed as if it were an activation."""
        weights, rows = outputs.on_answers(self.top, self.prompts.answer(self.record.having, self.place))
        pieces = weights.split(neurons_at_once(len(rows), rows.device), dim=1)
        return Sums.cat([self.fine.groups.sums(some.contiguous()[rows]) for some in pieces])

    def _direct_scores(self, labels: FittedLabels, weights: Moments) -> Tensor:
        """On the fitting half, the correlation of each label's swing with the weight on the answer."""
        groups = self.fine.groups
        covariance = torch.empty_like(labels.share)
        for turn, rules in enumerate(labels.rule.T):
            rows = torch.as_tensor(self.book.rows(rules.cpu().numpy())[0], device=groups.device)
            covariance[:, turn] = (rows * weights.sums[0, :, : rows.shape[1]]).sum(1) / groups.prompts[0]
        scores = labels.polarity * covariance / (labels.share * (1 - labels.share)).sqrt()
        return torch.where(weights.varies[:, None], scores, torch.nan)

    def _primaries(self, neurons: Tensor, labels: FittedLabels) -> pa.Table:
        has = labels.rule[:, 0] >= 0
        return table(
            **self._addresses(neurons[has]),
            heuristic=labels.rule[has, 0],
            polarity=labels.polarity[has, 0],
            explained=labels.alone[has, 0],
        )

    def _addresses(self, flat: Tensor) -> dict[str, Tensor | int]:
        width = self.top.shape[1]
        return {"place": self.place, "layer": (flat // width).int(), "neuron": (flat % width).int()}
