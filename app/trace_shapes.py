"""The SVG shapes that a drawn trace is made of: dark on white, with classes by which the app recolours them."""

from markupsafe import Markup

from neuroncat.app.captions import number
from neuroncat.app.markup import tag
from neuroncat.app.trace_layout import Box

GREY, INK = "#8a8a8a", "#222222"


def frame(box: Box, stroke_width: float = 0.8) -> Markup:
    area = {"x": box.x, "y": box.y, "width": box.width, "height": box.height}
    return shape("rect", "paper", **area, rx=5, fill="white", stroke=GREY, stroke_width=stroke_width)


def text(words: str, x: float, y: float, size: float, **more: object) -> Markup:
    return shape("text", "", words, x=x, y=y, font_size=size, fill=INK, **more)


def shape(name: str, kind: str, *children: object, **attributes: object) -> Markup:
    given = {
        key.replace("_", "-"): round(value, 2) if isinstance(value, float) else value
        for key, value in attributes.items()
    }
    return tag(name, *children, kind=kind, **given)


def signed(value: float) -> str:
    return number(value, "z.2f")


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: max(most - 1, 1)] + "…"
