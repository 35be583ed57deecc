"""Folding a grid: each cell becomes the mean over the values that share their last digits, or their size.

A sampled axis has no neighbouring values, so a neuron that reads the units digit shows no stripes until it is folded.
"""

from typing import Literal, get_args

import numpy as np

from neuroncat.catalog.errors import check_choice, option
from neuroncat.catalog.store.grids import Grid

Fold = Literal["last digit", "last two digits", "size"]
MOST_SIZES = 20


def folded(grid: Grid, fold: Fold | None) -> Grid:
    """An axis of words stays as it is. A folded axis has each group's ending, or its least value, as codes."""
    if fold is None:
        return grid
    check_choice(fold, get_args(Fold), option("fold"))
    (a, a_names, rows), (b, b_names, columns) = (
        _groups(codes, texts, fold) for codes, texts in zip((grid.a, grid.b), grid.texts, strict=True)
    )
    sums, counts = (rows @ cells @ columns.T for cells in (np.nan_to_num(grid.values), ~grid.missing))
    means = np.where(counts, sums / counts.clip(min=1), np.nan).astype(np.float32)
    return Grid(means, a, b, a_names, b_names)


def _groups(
    codes: np.ndarray, texts: list[str], fold: Fold
) -> tuple[np.ndarray, tuple[str, ...], np.ndarray]:
    """The groups' codes and names, and their members [groups, values]."""
    if texts != list(map(str, codes)):
        return codes, tuple(texts), np.eye(len(codes))
    if fold == "size":
        steps = (lead * 10**power for power in range(10) for lead in (1, 2, 5))
        step = next(step for step in steps if np.ptp(codes // step) < MOST_SIZES)
        found = np.unique(keys := codes // step * step)
        names = [f"{low} to {low + step - 1}" if step > 1 else str(low) for low in found]
    else:
        width = 1 if fold == "last digit" else 2
        found = np.unique(keys := np.abs(codes) % 10**width)
        names = [f"…{ending:0{width}}" for ending in found]
    return found, tuple(names), (found[:, None] == keys).astype(float)
