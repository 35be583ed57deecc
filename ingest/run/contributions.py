"""How much of the lead each label carries, and so which heuristics the model uses.

    contribution = mean of gradient * coefficient * (mask - the mask's mean)

That is, to first order, what the lead would lose if the neuron stopped following the label. The gradients are
those that ranked the neurons, with a few more for narrow rules. A gradient underrates a saturated rule, so the
leading heuristics are also measured by really taking their labels out of their neurons.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from neuroncat.catalog.heuristics import Heuristic
from neuroncat.ingest.arrow import table
from neuroncat.ingest.interventions.activations import read_activations, sites
from neuroncat.ingest.interventions.edits import Treatment, answer_logits, neuron_edits
from neuroncat.ingest.interventions.gradients import LeadGradients, lead_gradients
from neuroncat.ingest.interventions.swings import LabelList
from neuroncat.ingest.labels.fitting import NEAR_COPY
from neuroncat.ingest.labels.strata import LEAST_PER_SIDE, MOST_PROMPTS, Strata
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.prompts.tokens import Prompts

LEADING_LABELS = 300  # a narrow rule is topped up if one of its labels could be among these,
MOST_TOPPED_UP = 80  # with up to so many more prompts for each half and place
GROUPED_RULES = 1000
MEASURED, MEASURING_PROMPTS = 10, 48


@dataclass(eq=False)
class PlaceContributions:
    runner: Runner
    prompts: Prompts
    held_out: np.ndarray
    place: int
    gradients: list[LeadGradients]  # of each half
    labels: LabelList
    is_echo: np.ndarray  # [labels]
    rules: list[Heuristic]
    seed: int

    def by_label(self) -> dict[str, np.ndarray]:
        """Columns of `stored_labels`."""
        (fitting, sampled), (held_out, _) = self._estimates
        return {"contribution": fitting, "held_out_contribution": held_out, "sampled": sampled}

    def by_neuron(self) -> np.ndarray:
        """[layers * neurons], NaN where no label but an echo has a contribution."""
        counted = ~self.is_echo & ~np.isnan(contribution := self._estimates[0][0])
        units = self.runner.network.units
        neuron, size = self.labels.neuron[counted], len(units.layers) * units.width
        return np.where(
            np.bincount(neuron, minlength=size), np.bincount(neuron, contribution[counted], size), np.nan
        )

    def tables(self) -> dict[str, pa.Table]:
        """Which heuristics stand under another, and the exact measurements of the leaders."""
        totals = np.bincount(
            self.labels.rule, np.nan_to_num(self._estimates[0][0]) * ~self.is_echo, len(self.rules)
        )
        leader, texts = self._leaders(totals), np.array([rule.sql for rule in self.rules])
        led = leader != np.arange(len(leader))
        found = {
            "heuristic_leaders": table(place=self.place, heuristic=texts[led], leader=texts[leader[led]])
        }
        totals = np.bincount(leader, totals, len(leader))
        best = np.argsort(-totals, kind="stable")[: min(MEASURED, (totals > 0).sum())]
        if len(best) and self._is_open:
            names = ("measured", "low", "high", "control", "control_low", "control_high")
            figures = dict(zip(names, self._measure(best, leader), strict=True))
            rows = table(place=self.place, heuristic=texts[best], **figures)
            # A narrow rule may hold on none of the measuring prompts.
            found["stored_measurements"] = rows.filter(~np.isnan(figures["measured"]))
        return found

    @cached_property
    def _is_open(self) -> bool:
        """Where every answer has the same token, as the hundreds of a sum below 200, there is no choice to explain."""
        return bool(np.ptp(self.prompts.answer(self.prompts.having(self.place), self.place)))

    @cached_property
    def _halves(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each half: its prompts in a random order, first those with a gradient; and the rules' masks on them."""
        having, halves = self.prompts.having(self.place), []
        for held_out, known in enumerate(self.gradients):
            first = known.prompt[known.place == self.place]
            rest = np.setdiff1d(having[self.held_out[having] == held_out], first)
            order = np.append(first, np.random.default_rng([self.seed, 2]).permutation(rest))[:MOST_PROMPTS]
            problems = self.prompts.problems.take(order)
            halves.append((order, np.array([rule.mask(problems) for rule in self.rules])))
        return halves

    @cached_property
    def _estimates(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each half and label: its contribution, and how many prompts on its rule's rarer side that rests on."""
        halves = []
        for (order, holds), known in zip(self._halves, self.gradients, strict=True):
            reads = slice(*np.searchsorted(known.place, [self.place, self.place + 1]))
            slopes = known.values[reads].flatten(1)
            strata = Strata.of(holds, len(slopes))
            if self._is_open:
                strata.top_up(self._worth_more(strata, slopes), MOST_TOPPED_UP)
            halves.append((strata, slopes, order[strata.prompts[len(slopes) :]]))
        # In one pass, since the halves' prompts begin alike.
        more, found = np.concatenate([added for *_, added in halves]), slopes[:0]
        if len(more):
            found = lead_gradients(
                self.runner, self.prompts, more, np.full(len(more), self.place)
            ).values.flatten(1)
        return [
            (self._estimate(strata, torch.cat([slopes, own])), strata.rarer[self.labels.rule])
            for (strata, slopes, _), own in zip(
                halves, found.split([len(added) for *_, added in halves]), strict=True
            )
        ]

    def _estimate(self, strata: Strata, slopes: Tensor) -> np.ndarray:
        """From gradients [strata.prompts, neurons]."""
        centred = strata.holds[:, strata.prompts] - strata.share
        weights, by_neuron = (
            torch.as_tensor(strata.weights() * centred, device=slopes.device),
            slopes.T.contiguous(),
        )
        pairs = torch.as_tensor(np.c_[self.labels.neuron, self.labels.rule], device=slopes.device)
        sums = [weights[some[:, 1]].mul_(by_neuron[some[:, 0]]).sum(1) for some in pairs.split(2**15)]
        return self.labels.coefficient * torch.cat(sums).cpu().numpy()

    def _worth_more(self, strata: Strata, slopes: Tensor) -> np.ndarray:
        """The thinly sampled rules with a label that could lead, to judge by its neuron's usual gradient; best first."""
        labels, share, estimate = self.labels, strata.share[:, 0], self._estimate(strata, slopes)
        usual = slopes.float().square().mean(0).sqrt().cpu().numpy()[labels.neuron]
        reach = np.fmax(np.abs(labels.coefficient) * (share * (1 - share))[labels.rule] * 2 * usual, estimate)
        promise = np.zeros(len(self.rules))
        np.maximum.at(promise, labels.rule, reach * ~self.is_echo)
        bar = np.sort(np.nan_to_num(estimate))[-LEADING_LABELS:][0]
        order = np.argsort(-promise, kind="stable")
        return order[((promise > max(bar, 0)) & (strata.rarer < LEAST_PER_SIDE))[order]]

    def _leaders(self, totals: np.ndarray) -> np.ndarray:
        """For each rule, the first before it in contribution that is nearly the same, or else itself."""
        order = np.argsort(-np.abs(totals), kind="stable")[: min(GROUPED_RULES, np.count_nonzero(totals))]
        order = order[np.argsort(-totals[order], kind="stable")]
        masks = self._halves[0][1][order].astype(np.float32)
        alike = np.abs(np.atleast_2d(np.corrcoef(masks, dtype=np.float32))) >= NEAR_COPY
        leader, free = np.arange(len(totals)), np.ones(len(order), dtype=bool)
        for at, rule in enumerate(order):
            if free[at]:
                leader[order[free & alike[at]]] = rule
                free &= ~alike[at]
        return leader

    def _measure(self, best: np.ndarray, leader: np.ndarray) -> np.ndarray:
        """[6, leaders]: the fall in the lead with its interval, and the same with random neurons moved alike.

        Neurons are set to their intact values less their swings. Subtracting a swing as the model runs would take
        it out twice wherever one of these neurons feeds another.
        """
        network, (order, holds) = self.runner.network, self._halves[1]
        strata = Strata.of(holds[best], MEASURING_PROMPTS)
        strata.top_up(np.arange(len(best)), MEASURING_PROMPTS)
        prompts = self.prompts.take(order[strata.prompts]).cut_after(self.place)
        seen = read_activations(self.runner, prompts, prompts.at_place(0), sites(network, "neurons"))
        intact = torch.cat(list(seen.values()), dim=1).float().cpu().numpy()
        centred = holds[:, strata.prompts] - holds.mean(1, keepdims=True, dtype=np.float32)
        drawn = np.random.default_rng([self.seed, 3]).permutation(network.width)
        # A layer's units first, and then its filling, which writes nothing.
        shuffled = np.stack(
            [drawn[np.argsort(drawn >= count, kind="stable")] for count in network.units.counts.values()]
        )

        def without(rule: int, control: bool) -> Treatment:
            neurons, swings = self.labels.take((leader[self.labels.rule] == rule) & ~self.is_echo).swings(
                centred
            )
            row, neuron = np.divmod(neurons, network.width)
            neuron, layer = shuffled[row, neuron] if control else neuron, np.array(network.units.layers)[row]
            return neuron_edits(
                prompts, np.c_[0 * layer, layer, neuron], intact[:, row * network.width + neuron] - swings
            )

        treatments = (without(rule, control) for control in (False, True) for rule in best)
        logits, every = answer_logits(self.runner, prompts, treatments), np.arange(len(prompts))
        right = np.searchsorted(prompts.answer_tokens(), prompts.answer(every, 0))
        lead = logits[:, every, right] - logits.mean(-1)
        return np.concatenate([strata.interval(falls) for falls in np.split(lead[0] - lead[1:], 2)])
