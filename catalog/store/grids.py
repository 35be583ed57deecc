"""Operand grids: a value for each pair (a, b), and how the catalog stores them in a byte a cell."""

import base64
import io
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from neuroncat.catalog.store.rows import html_block, one_line
from neuroncat.catalog.tasks.axes import Axis
from neuroncat.catalog.tasks.task import Problems

LEVELS = 255  # byte 0 marks a missing cell
THUMBNAIL_SIDE = 300  # pixels, at most


@dataclass(frozen=True, eq=False)
class Grid:
    """`values[i, j]` belongs to the prompt `a[i]`, `b[j]`. It is NaN where the place has no such prompt."""

    values: np.ndarray
    a: np.ndarray
    b: np.ndarray
    a_names: tuple[str, ...] | None = None  # for an axis that is no number line: words, a sample, or a fold
    b_names: tuple[str, ...] | None = None

    @property
    def texts(self) -> tuple[list[str], list[str]]:
        """Of the rows, and of the columns."""
        return list(self.a_names or map(str, self.a)), list(self.b_names or map(str, self.b))

    @property
    def missing(self) -> np.ndarray:
        return np.isnan(self.values)

    def sketch(self, most: int = 40) -> str:
        """The first rows and columns as text, denser where the value is higher. Thinning would alias stripes."""
        corner, shades = self.values[:most, :most], np.array(list("·░▒▓█"))
        low, high = np.nanmin(self.values), np.nanmax(self.values)
        level = np.nan_to_num((corner - low) / ((high - low) or 1) * (len(shades) - 1)).round().astype(int)
        cells = np.where(np.isnan(corner), " ", shades[level])
        rows, columns = self.texts
        width = max(map(len, rows))
        lines = [
            f"{a:>{width}} " + "".join(2 * cell for cell in row) for a, row in zip(rows, cells, strict=False)
        ]
        return (
            "\n".join([f"Rows are a; columns are b, from {columns[0]} to {columns[:most][-1]}.", *lines])
            + "\n"
        )

    def thumbnail(self) -> str:
        """A PNG as a data URL, in the colours and orientation of the full figure. A huge grid is averaged."""
        from PIL import Image

        extent = np.abs(np.nan_to_num(self.values)).max() or 1
        shades = np.nan_to_num(self.values * (127 / extent) + 127.5, nan=255)
        image = Image.fromarray(shades[::-1].astype(np.uint8))
        image.putpalette(_palette())
        image.info["transparency"] = 255
        if max(image.size) > THUMBNAIL_SIDE:
            width, height = (min(side, THUMBNAIL_SIDE) for side in image.size)
            image = image.convert("RGBA").resize((width, height), Image.Resampling.BOX)
        png = io.BytesIO()
        image.save(png, "png", compress_level=0)  # it only crosses the loopback, and noise packs slowly
        return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()

    def __repr__(self) -> str:
        rows, columns = self.texts
        axes = f"a {rows[0]} to {rows[-1]}, b {columns[0]} to {columns[-1]}"
        known = self.values[~self.missing]
        values = f"values {known.min():.3g} to {known.max():.3g}" if known.size else "no values"
        return one_line(f"Grid: {axes}, {values}")

    def _repr_html_(self) -> str:
        style = f"width: {THUMBNAIL_SIDE}px; image-rendering: pixelated; background: #8884"
        key = "a runs up and b across. Red is positive, blue is negative, and grey has no prompt."
        return f'<img src="{self.thumbnail()}" style="{style}">' + html_block(repr(self), key)

    @classmethod
    def of(cls, problems: Problems, values: np.ndarray) -> Self:
        """Lay out a value for each problem on its task's axes."""
        task = problems.task
        square = np.full(task.defined.shape, np.nan, dtype=np.float32)
        square.flat[problems.cells] = values
        return cls(square, task.a.codes, task.b.codes, _ticks(task.a), _ticks(task.b))


@dataclass(frozen=True, eq=False)
class GridStack:
    """Many neurons' activations on the prompts of one place."""

    layer: np.ndarray  # [neurons]
    neuron: np.ndarray
    values: np.ndarray  # [neurons, prompts]
    problems: Problems  # [prompts]
    held_out: np.ndarray


@cache
def _palette() -> bytes:
    """255 shades with zero in the middle, then the transparent colour of a missing cell."""
    from plotly.colors import diverging, unlabel_rgb

    stops = np.array([unlabel_rgb(colour) for colour in diverging.RdBu_r])
    shades = [np.interp(np.linspace(0, len(stops) - 1, 255), range(len(stops)), each) for each in stops.T]
    return np.stack(shades, axis=1).round().astype(np.uint8).tobytes() + bytes(3)


def _ticks(axis: Axis) -> tuple[str, ...] | None:
    return None if axis.consecutive and not axis.words else tuple(axis.texts(axis.codes))


def decode(codes: np.ndarray, low: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Bytes [neurons, cells], none of them missing, to activations."""
    values = codes.astype(np.float32)
    values *= step[:, None]
    values += (low - step)[:, None]
    return values
