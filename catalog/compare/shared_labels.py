"""Three measures of how far one run's labels are found in another, each with its chance level."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from neuroncat.catalog.compare.overlap import Agreement, overlap_row
from neuroncat.catalog.compare.rule_masks import RuleMasks
from neuroncat.catalog.compare.same_rule import PrimaryLabels, PromptSample, random_rules
from neuroncat.catalog.store.rows import Row

TOP_HEURISTICS = 50
Halves = Sequence[PrimaryLabels]  # a run's labels from its fitting half, and from its held-out half


def label_overlaps(first: Halves, second: Halves, sample: PromptSample, aligned: bool) -> Iterator[Row]:
    """Each is a share of the first run. `aligned` says that the two runs have the same neurons."""
    matcher = LabelMatcher(first, second, sample)
    measures = {
        f"top {TOP_HEURISTICS} heuristics": matcher.top_heuristics,
        "effect of shared heuristics": matcher.shared_effect,
    }
    if aligned and all(np.isin(half.neuron, other.neuron).any() for half in first for other in second):
        measures["effect of neurons that keep their label"] = matcher.kept_effect
    for measure, agreement in measures.items():
        yield overlap_row(measure, first, second, agreement, directed=True)


class LabelMatcher:
    """The measures, and the work that they share. Each takes a half of the first run, and any other half."""

    def __init__(self, first: Halves, second: Halves, sample: PromptSample) -> None:
        random = sample.masks(random_rules(second[0].task))
        random = random[random.splits]
        # [the half's rules, random rules that the second run could have had]
        self._random_matches = {half: half.masks.matches(random) for half in first}
        self._top = {half: half.leading(TOP_HEURISTICS) for half in (*first, *second)}
        self._matches = cache(RuleMasks.matches)

    def top_heuristics(self, half: PrimaryLabels, other: PrimaryLabels) -> Agreement:
        """The share of the half's top rules that are among the other's top rules."""
        top = self._top[half]
        matches = self._matches(half.masks, other.masks)[top][:, self._top[other]]
        return _matched_share(matches, self._random_matches[half][top], np.ones(len(top)))

    def shared_effect(self, half: PrimaryLabels, other: PrimaryLabels) -> Agreement:
        """The share of the half's effect whose rule the other has on any top neuron."""
        return _matched_share(
            self._matches(half.masks, other.masks), self._random_matches[half], half.weights
        )

    def kept_effect(self, half: PrimaryLabels, other: PrimaryLabels) -> Agreement:
        """The share of the half's effect whose rule the other has on the same neuron, in the same polarity.

        A neuron that is not among the other's top ones has not kept its label. Chance shuffles the other's
        labels among its top neurons.
        """
        matches = self._matches(half.masks, other.masks)
        _, here, there = np.intersect1d(half.neuron, other.neuron, return_indices=True)
        rules, polarity = half.rule[here], half.polarity[here]
        kept, chance = np.zeros((2, len(half.neuron)))
        kept[here] = matches[rules, other.rule[there]] * polarity * other.polarity[there] > 0
        # Of the other's neurons that have a rule, how many have it in either polarity, and how many more positively.
        rule, same = np.divmod(np.flatnonzero(matches != 0), len(other.texts))
        either = np.bincount(rule, np.bincount(other.rule)[same], len(half.texts))
        surplus = np.bincount(
            rule, matches[rule, same] * np.bincount(other.rule, other.polarity)[same], len(half.texts)
        )
        chance[here] = (either[rules] + polarity * surplus[rules]) / 2 / len(other.rule)
        return _weighted(kept, chance, half.effect)


def _matched_share(matches: np.ndarray, random_matches: np.ndarray, weights: np.ndarray) -> Agreement:
    """Chance puts as many random rules in place of the other's, and averages over as many draws as there are."""
    size = matches.shape[1]
    starts = range(0, max(random_matches.shape[1] - size, 0) + 1, size)
    chance = np.mean([random_matches[:, start : start + size].any(1) for start in starts], axis=0)
    return _weighted(np.abs(matches).max(1), chance, weights)


def _weighted(found: np.ndarray, chance: np.ndarray, weights: np.ndarray) -> Agreement:
    shares = weights / weights.sum() if weights.any() else np.full(len(weights), 1 / len(weights))
    return Agreement(min(float(shares @ found), 1.0), float(1 / (shares @ shares)), float(shares @ chance))
