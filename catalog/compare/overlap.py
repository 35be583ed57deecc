"""How far two runs agree, between what chance gives and how far each agrees with itself.

Each run is measured twice: on its fitting half and on its held-out half. The ceiling sets a run's two halves
against each other. The overlap sets each half of one run against the opposite half of the other run. On the
same prompts, two checkpoints would share their sampling noise too, and could pass the ceiling.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from neuroncat.catalog.intervals import wilson
from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.studies.plans import HEAD_SHARE

Half = TypeVar("Half")  # what one half of a run's prompts found


class Agreement(NamedTuple):
    share: float
    sample_size: float  # how many things it is a share of; in effect fewer, if their weights differ
    chance: float


def overlap_row(
    measure: str,
    first: Sequence[Half],
    second: Sequence[Half],
    agreement: Callable[[Half, Half], Agreement],
    directed: bool = False,
) -> Row:
    """Each run is (fitting half, held-out half).

    A `directed` measure is a share of the first run, so its ceiling is the first run's alone.
    """

    def mean(pairs: list[tuple[Half, Half]]) -> Agreement:
        return Agreement(*np.mean([agreement(*pair) for pair in pairs], axis=0).tolist())

    def opposite_halves(run: Sequence[Half], other: Sequence[Half]) -> list[tuple[Half, Half]]:
        return [(run[0], other[1]), (run[1], other[0])]

    between = mean(opposite_halves(first, second))
    within = mean(opposite_halves(first, first) + ([] if directed else opposite_halves(second, second)))
    size = max(round(between.sample_size), 1)
    low, high = wilson(between.share * size, size)
    return {
        "measure": measure,
        "chance": between.chance,
        "overlap": between.share,
        "low": low,
        "high": high,
        "ceiling": within.share,
        "same_half": float(agreement(first[0], second[0]).share),
    }


def head_overlap(measure: str, first: np.ndarray, second: np.ndarray) -> Row:
    """Of effects [halves, heads]: the share of the top 2% that the two have in common."""
    count = max(1, round(HEAD_SHARE * first.shape[1]))
    return overlap_row(f"top {count} {measure}", _is_top(first, count), _is_top(second, count), _in_common)


def neuron_overlap(first: np.ndarray, second: np.ndarray, top: int) -> Row:
    """Of effects [halves, layers, neurons]: the intersection over the union of each layer's top ones."""
    top = min(top, first.shape[-1])
    row = overlap_row(
        f"top {top} neurons a layer (IoU)", _is_top(first, top), _is_top(second, top), _in_common
    )
    # Two sets of one size that have a share s in common have an IoU of s / (2 - s).
    return {name: value if name == "measure" else value / (2 - value) for name, value in row.items()}


def _is_top(effects: np.ndarray, count: int) -> list[np.ndarray]:
    """For each half, a mask of the largest so many along the last axis."""
    return list(np.argsort(-effects, kind="stable").argsort() < count)


def _in_common(first: np.ndarray, second: np.ndarray) -> Agreement:
    return Agreement((first & second).sum() / first.sum(), first.sum(), chance=first.mean())
