"""Operand grids as small PNGs, in the colours and orientation of the full figure."""

import base64
import io

import numpy as np
from PIL import Image
from plotly.colors import unlabel_rgb

from neuroncat.app.plots import DIVERGING, extent
from neuroncat.catalog.store.grids import Grid

LARGEST = 300
_STOPS = np.array([unlabel_rgb(colour) for colour in DIVERGING])
# 255 shades with zero in the middle, then the transparent colour of a missing cell.
_SHADES = [np.interp(np.linspace(0, len(_STOPS) - 1, 255), range(len(_STOPS)), each) for each in _STOPS.T]
_PALETTE = np.stack(_SHADES, axis=1).round().astype(np.uint8).tobytes() + bytes(3)


def thumbnail(grid: Grid) -> str:
    """A data URL. Every cell is kept, or averaged in a huge grid: thinning would alias stripes."""
    shades = np.nan_to_num(grid.values * (127 / extent(grid.values)) + 127.5, nan=255)
    image = Image.fromarray(shades[::-1].astype(np.uint8))
    image.putpalette(_PALETTE)
    image.info["transparency"] = 255
    if image.width > LARGEST:
        image = image.convert("RGBA").resize((LARGEST, LARGEST), Image.Resampling.BOX)
    png = io.BytesIO()
    image.save(png, "png", compress_level=0)  # it only crosses the loopback, and noise packs slowly
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
