"""The boxes of a drawn trace: a token, or a head or a unit beside its picture."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from markupsafe import Markup

from neuroncat.app.markup import tag
from neuroncat.app.trace_layout import (
    GAP_ACROSS,
    WIDTH,
    Box,
)
from neuroncat.app.trace_shapes import GREY, INK, frame, shape, shortened, signed, text
from neuroncat.catalog.bags import Neuron
from neuroncat.catalog.browsing.browse import grids_of
from neuroncat.catalog.store.grids import Grid
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import printable
from neuroncat.catalog.tasks.folds import Fold, folded
from neuroncat.catalog.traces import Node, Trace, visible

Address = Callable[[Node], str | None]  # where a click on a node leads
PICTURE = 52  # pixels
MOST_TOKENS = 18


class Picture(NamedTuple):
    grid: Grid
    predicted: bool  # by the unit's labels, since its own grid is not stored
    prompt: tuple[int, int] | None  # the traced prompt's row and column


def _positions(trace: Trace) -> Sequence[int]:
    """From the first that the graph uses, to the last. Of a long prompt, none between that it does not use."""
    last = len(trace.tokens) - 1
    used = {
        last,
        *(node.position for node in trace.nodes),
        *(node.reads for node in trace.nodes if node.reads is not None),
    }
    return range(min(used), last + 1) if last - min(used) < MOST_TOKENS else sorted(used)


def token_boxes(trace: Trace) -> dict[str, Box]:
    positions = _positions(trace)
    step = min(104, (WIDTH - GAP_ACROSS) / len(positions))
    left = (WIDTH - step * len(positions)) / 2
    return {
        f"T{position}": Box(left + at * step + 3, 32, step - 6, 42) for at, position in enumerate(positions)
    }


def token_card(trace: Trace, name: str, box: Box) -> Markup:
    token = trace.tokens[int(name[1:])]
    effects = [f"{name} · {signed(node.effect)}" for node in trace.nodes if node.node == name]
    shown = shortened(visible(token), int(box.width / 8))
    return tag(
        "g",
        tag("title", f"{name}: {token!r}"),
        frame(box, stroke_width=1.6 if effects else 0.6),
        text(shown, box.middle, box.y + 19, 15, text_anchor="middle", font_weight=600),
        text(
            effects[0] if effects and box.width > 52 else name,
            box.middle,
            box.y + 35,
            10.5,
            text_anchor="middle",
            opacity=0.7,
        ),
    )


def node_card(
    trace: Trace, members: list[Node], box: Box, grids: Mapping[Neuron, Picture], address: Address
) -> Markup:
    """A fold shows its strongest member."""
    node, more = members[0], len(members) - 1
    picture = Box(box.x + 5, box.y + 5, PICTURE, PICTURE)
    left = picture.x + PICTURE + 6
    lines = textwrap.wrap(printable(trace.words(node)), 21, max_lines=4, placeholder="…")
    details = [f"{each.node}, effect {signed(each.effect)}: {trace.words(each)}" for each in members]
    drawn = [
        tag("title", "\n".join(map(printable, details))),
        *([frame(Box(box.x + 4, box.y - 4))] if more else []),
        frame(box),
        _grid(grids[node.neuron], picture)
        if node.neuron and node.neuron in grids
        else _bars(trace, node, picture),
        text(node.node + (f" +{more}" if more else ""), left, box.y + 15, 12, font_weight=600),
        text(
            signed(node.fold_effect),
            picture.middle,
            box.bottom - 3.5,
            11,
            text_anchor="middle",
            font_weight=600,
        ),
        *(text(line, left, box.y + 29 + 12.5 * at, 11) for at, line in enumerate(lines)),
    ]
    if link := address(node):
        return shape("a", "link node", *drawn, href=link, data_node=node.fold)
    return shape("g", "node", *drawn)


def pictures_of(catalog: Catalog, trace: Trace, fold: Fold | None) -> dict[Neuron, Picture]:
    shown = {node.neuron: node for node, *_ in trace.folds().values() if node.neuron}
    with catalog.session():
        stored = grids_of(catalog, trace.run, list(shown))
        predicted = {
            neuron: catalog.predicted_grid(neuron.layer, neuron.neuron, neuron.place, trace.run)
            for neuron, node in shown.items()
            if neuron not in stored and node.heuristic
        }

    def cell(grid: Grid) -> tuple[int, int] | None:
        if fold or trace.a not in grid.a or trace.b not in grid.b:
            return None
        return grid.a.tolist().index(trace.a), grid.b.tolist().index(trace.b)

    return {
        neuron: Picture(folded(grid, fold), neuron in predicted, cell(grid))
        for neuron, grid in (stored | predicted).items()
    }


def _grid(picture: Picture, box: Box) -> Markup:
    grid, predicted, prompt = picture
    sharp = "pixelated" if min(grid.values.shape) < PICTURE else "auto"
    area = {"x": box.x, "y": box.y, "width": box.width, "height": box.height}
    drawn = [
        shape("rect", "", **area, fill=GREY, fill_opacity=0.3),
        shape("image", "", **area, href=grid.thumbnail(), preserveAspectRatio="none", image_rendering=sharp),
    ]
    if predicted:
        drawn.append(shape("rect", "outline", **area, fill="none", stroke=INK, stroke_dasharray="3 2"))
    if prompt:
        up, across = ((at + 0.5) / side for at, side in zip(prompt, grid.values.shape, strict=True))
        ring = {"cx": box.x + across * box.width, "cy": box.bottom - up * box.height, "r": 3, "fill": "none"}
        drawn += [
            shape("circle", "", **ring, stroke=ink, stroke_width=width)
            for ink, width in (("white", 2.6), ("black", 1.1))
        ]
    return Markup().join(drawn)


def _bars(trace: Trace, node: Node, box: Box) -> Markup:
    """What has no grid: a head shows its attention to each token from the first operand on, a unit its token."""
    drawn = [
        shape("rect", "", x=box.x, y=box.y, width=box.width, height=box.height, fill=GREY, fill_opacity=0.15)
    ]
    if node.attention is None:
        token = shortened(visible(trace.tokens[node.position]), 5)
        return drawn[0] + text(
            token, box.middle, box.y + box.height / 2 + 6, 17, text_anchor="middle", opacity=0.7
        )
    first = _positions(trace)[0]
    step = box.width / (len(trace.tokens) - first)
    for at, share in enumerate(node.attention[first:]):
        bar = {"x": box.x + at * step, "y": box.bottom - share * box.height, "width": 0.8 * step}
        drawn.append(shape("rect", "", **bar, height=share * box.height, fill="#807dba"))
    return Markup().join(drawn)
