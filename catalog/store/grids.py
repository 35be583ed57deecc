"""Operand grids: a value for each pair (a, b), and how the catalog stores them in a byte a cell."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.tasks.arithmetic import Problems

LEVELS = 255  # byte 0 marks a missing cell


@dataclass(frozen=True, eq=False)
class Grid:
    """`values[i, j]` belongs to the prompt `a[i]`, `b[j]`. It is NaN where the place has no such prompt."""

    values: np.ndarray
    a: np.ndarray
    b: np.ndarray

    @property
    def missing(self) -> np.ndarray:
        return np.isnan(self.values)

    def sketch(self, most: int = 40) -> str:
        """The first rows and columns as text, denser where the value is higher. Thinning would alias stripes."""
        corner, shades = self.values[:most, :most], np.array(list("·░▒▓█"))
        low, high = np.nanmin(self.values), np.nanmax(self.values)
        level = np.nan_to_num((corner - low) / ((high - low) or 1) * (len(shades) - 1)).round().astype(int)
        cells = np.where(np.isnan(corner), " ", shades[level])
        width = len(str(self.a[-1]))
        lines = [
            f"{a:>{width}} " + "".join(2 * cell for cell in row)
            for a, row in zip(self.a, cells, strict=False)
        ]
        return (
            "\n".join([f"Rows are a; columns are b, from {self.b[0]} to {self.b[:most][-1]}.", *lines]) + "\n"
        )

    @classmethod
    def of(cls, run: Run, problems: Problems, values: np.ndarray) -> Self:
        """Lay out a value for each problem on the run's axes."""
        square = np.full(run.side**2, np.nan, dtype=np.float32)
        square[cell_index(problems, run.operand_lo, run.side)] = values
        axis = np.arange(run.operand_lo, run.operand_hi + 1)
        return cls(square.reshape(run.side, run.side), axis, axis)


@dataclass(frozen=True, eq=False)
class GridStack:
    """Many neurons' activations on the prompts of one place."""

    layer: np.ndarray  # [neurons]
    neuron: np.ndarray
    values: np.ndarray  # [neurons, prompts]
    problems: Problems  # [prompts]
    held_out: np.ndarray


def cell_index(problems: Problems, lo: int, side: int) -> np.ndarray:
    return (problems.a - lo) * side + problems.b - lo


def decode(codes: np.ndarray, low: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Bytes [neurons, cells], none of them missing, to activations."""
    values = codes.astype(np.float32)
    values *= step[:, None]
    values += (low - step)[:, None]
    return values
