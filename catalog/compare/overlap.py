"""How far two runs agree, between what chance gives and how far each agrees with itself.

Each run has two views of itself, one from each half of its prompts. The ceiling sets a run's two views
against each other. The overlap sets each run's view against the other run's view from the opposite half: on
the same prompts, two checkpoints would share their sampling noise too, and could pass the ceiling.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np

from neuroncat.catalog.compare.matching import SAME_RULE, Ground, Labels, alike, random_rules
from neuroncat.catalog.intervals import wilson
from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.studies.plans import HEAD_SHARE

TOP_HEURISTICS = 50
View = TypeVar("View")


class Agreement(NamedTuple):
    share: float
    members: float  # how many things it is a share of; fewer, if their weights differ
    chance: float


def overlap_row(
    measure: str,
    first: Sequence[View],
    second: Sequence[View],
    agree: Callable[[View, View], Agreement],
    directed: bool = False,
) -> Row:
    """Each run is (its view from the fitting half, its view from the held-out half).

    A `directed` measure is a share of the first run, so its ceiling is the first run's alone.
    """

    def mean(*pairs: tuple[View, View]) -> list[float]:
        return np.mean([agree(*pair) for pair in pairs], axis=0).tolist()

    share, members, chance = mean((first[0], second[1]), (first[1], second[0]))
    judged = [first] if directed else [first, second]
    size = max(round(members), 1)
    low, high = wilson(share * size, size)
    return {
        "measure": measure,
        "chance": chance,
        "overlap": share,
        "low": low,
        "high": high,
        "ceiling": mean(*((run[half], run[1 - half]) for run in judged for half in (0, 1)))[0],
        "same_half": mean((first[0], second[0]))[0],
    }


def head_overlap(measure: str, first: np.ndarray, second: np.ndarray) -> Row:
    """Of effects [halves, heads]: the share of the top 2% that the two have in common."""
    count = max(1, round(HEAD_SHARE * first.shape[1]))
    return _top_overlap(f"top {count} {measure}", first[:, None], second[:, None], count)


def neuron_overlap(first: np.ndarray, second: np.ndarray, top: int) -> Row:
    """Of effects [halves, layers, neurons]: the intersection over the union of each layer's top ones."""
    top = min(top, first.shape[-1])
    row = _top_overlap(f"top {top} neurons a layer (IoU)", first, second, top)
    return {name: value if name == "measure" else value / (2 - value) for name, value in row.items()}


def label_overlaps(
    first: Sequence[Labels], second: Sequence[Labels], ground: Ground, aligned: bool
) -> Iterator[Row]:
    theirs = second[0].run
    drawn = ground.vectors(random_rules(theirs.operator, theirs.operand_lo, theirs.operand_hi))
    drawn = drawn[drawn.any(1)]
    # [its rules, random rules that the second run could have had]
    lucky = {own: alike(own.vectors, drawn) for own in first}
    leading = {own: own.leading(TOP_HEURISTICS) for own in (*first, *second)}

    @cache
    def likeness(own: Labels, other: Labels) -> np.ndarray:
        """[own rules, other rules]: +1 for the same rule, -1 for the same in the other polarity, else 0."""
        correlation = own.vectors @ other.vectors.T
        return (correlation >= SAME_RULE).astype(np.int8) - (correlation <= -SAME_RULE)

    def among_leading(own: Labels, other: Labels) -> Agreement:
        ours, theirs = leading[own], leading[other]
        return _found(likeness(own, other)[ours][:, theirs], lucky[own][ours], np.ones(len(ours)))

    def among_all(own: Labels, other: Labels) -> Agreement:
        return _found(likeness(own, other), lucky[own], own.weights)

    def keeping(own: Labels, other: Labels) -> Agreement:
        return _keeping(own, other, likeness(own, other))

    yield overlap_row(f"top {TOP_HEURISTICS} heuristics", first, second, among_leading, directed=True)
    yield overlap_row("effect of shared heuristics", first, second, among_all, directed=True)
    if aligned and all(np.isin(own.neuron, other.neuron).any() for own in first for other in second):
        yield overlap_row("effect of neurons that keep their label", first, second, keeping, directed=True)


def _found(likeness: np.ndarray, lucky: np.ndarray, weights: np.ndarray) -> Agreement:
    """Chance puts as many random rules in place of theirs, as many times over as the sample allows."""
    theirs = likeness.shape[1]
    draws = np.split(lucky, range(theirs, lucky.shape[1] + 1, theirs), axis=1)[:-1] or [lucky]
    return _weighted(np.abs(likeness).max(1), np.mean([draw.any(1) for draw in draws], axis=0), weights)


def _keeping(own: Labels, other: Labels, likeness: np.ndarray) -> Agreement:
    """A neuron that is not among the other run's top ones has not kept its job. Chance shuffles the other
    run's labels among its top neurons."""
    _, here, there = np.intersect1d(own.neuron, other.neuron, return_indices=True)
    same = np.block([[likeness, -likeness], [-likeness, likeness]]) > 0
    ours, theirs = (view.rule + len(view.texts) * (view.polarity < 0) for view in (own, other))  # in `same`
    kept, lucky = np.zeros((2, len(own.neuron)))
    kept[here] = same[ours[here], theirs[there]]
    lucky[here] = (same @ np.bincount(theirs, minlength=same.shape[1]))[ours[here]] / len(theirs)
    return _weighted(kept, lucky, own.effect)


def _weighted(found: np.ndarray, lucky: np.ndarray, weights: np.ndarray) -> Agreement:
    shares = weights / weights.sum() if weights.any() else np.full(len(weights), 1 / len(weights))
    return Agreement(min(float(shares @ found), 1.0), float(1 / (shares @ shares)), float(shares @ lucky))


def _top_overlap(measure: str, first: np.ndarray, second: np.ndarray, count: int) -> Row:
    def agree(own: np.ndarray, other: np.ndarray) -> Agreement:
        return Agreement((own & other).sum() / own.sum(), own.sum(), count / own.shape[-1])

    own, other = (list(np.argsort(-effects, kind="stable").argsort() < count) for effects in (first, second))
    return overlap_row(measure, own, other, agree)
