"""A trace as SVG, for the app, a file or a notebook: the tokens at the top, the lead at the bottom."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise

from markupsafe import Markup

from neuroncat.app.markup import tag
from neuroncat.app.trace_cards import Address, node_card, pictures_of, token_boxes, token_card
from neuroncat.app.trace_layout import (
    GAP_ACROSS,
    GAP_DOWN,
    WIDTH,
    Box,
    Ends,
    Point,
    arrange,
    routes,
)
from neuroncat.app.trace_shapes import GREY, frame, shape, shortened, signed, text
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import printable
from neuroncat.catalog.store.runs import for_unit
from neuroncat.catalog.tasks.folds import Fold
from neuroncat.catalog.traces import LOGIT, Node, Trace

RAISES, LOWERS = "#d6604d", "#4393c3"  # the two sides of a grid's colours
MARGIN = 12  # pixels, for the edges that pass outside the outer boxes
EDGES_PER_BOX = 1.2
LEAST_ATTENTION = 0.2  # for a line from a token to a head that reads it
FONT = "Source Sans, Source Sans Pro, Helvetica, Arial, sans-serif"
LEGEND = (
    "A box's number is the fall in the lead when it is set to its mean. A stack is several neurons of one heuristic.",
    "Of the strongest edges, red ones raise the lead and blue ones lower it. A dotted line is a head's attention.",
    "A grid has a upwards and b across, and a ring on this prompt. A dashed one is what the labels predict.",
    "A head's bars are its attention to each token above. A label in brackets does not account for the neuron here.",
)


def trace_svg(
    catalog: Catalog, trace: Trace, address: Address = lambda node: None, grid_fold: Fold | None = None
) -> str:
    folds = {name: members for name, members in trace.folds().items() if members[0].kind != "token"}
    edges = _strongest(folded_edges(trace), round(EDGES_PER_BOX * len(folds)))
    reading = {ends: share for ends, share in _attention(trace).items() if ends not in edges}
    tokens = token_boxes(trace)
    by_depth = sorted(folds, key=lambda name: _depth(folds[name][0]))
    boxes = arrange(by_depth, reading | edges, tokens, top=_below(tokens))
    boxes[LOGIT] = Box(WIDTH / 2 - 210, _below(boxes), 420, 40)
    pictures, height = pictures_of(catalog, trace, grid_fold), boxes[LOGIT].bottom + 16 * len(LEGEND) + 22
    drawn = [
        shape("rect", "paper", x=-MARGIN, width=WIDTH + 2 * MARGIN, height=height, fill="white"),
        text(shortened(trace.headline, 150), GAP_ACROSS / 2, 18, 13, font_weight=600),
        *_lines(reading, edges, boxes),
        *(token_card(trace, name, box) for name, box in tokens.items()),
        *(node_card(trace, members, boxes[name], pictures, address) for name, members in folds.items()),
        *_foot(trace, boxes[LOGIT]),
    ]
    area = {"viewBox": f"{-MARGIN} 0 {WIDTH + 2 * MARGIN} {height:.0f}", "width": WIDTH}
    about = {"xmlns": "http://www.w3.org/2000/svg", "font_family": FONT, "aria_label": trace.headline}
    return str(shape("svg", "trace", *drawn, **area, **about))


def folded_edges(trace: Trace) -> dict[Ends, float]:
    """Between folds: the sum of their members' stored edges."""
    fold = {node.node: node.fold for node in trace.nodes}
    summed: dict[Ends, float] = defaultdict(float)
    for edge in trace.edges:
        summed[fold[edge["source"]], fold.get(edge["target"], LOGIT)] += edge["weight"]
    return {ends: weight for ends, weight in summed.items() if ends[0] != ends[1]}


def _strongest(edges: Mapping[Ends, float], count: int) -> dict[Ends, float]:
    """So many, and the strongest into and out of each box that is not a token."""
    ranked = sorted(edges, key=lambda ends: -abs(edges[ends]))
    firsts = {(side, ends[side]): ends for ends in reversed(ranked) for side in (0, 1)}
    kept = {*ranked[:count], *(ends for (_, name), ends in firsts.items() if not name.startswith("T"))}
    return {ends: edges[ends] for ends in ranked if ends in kept}


def _depth(node: Node) -> tuple[int, bool]:
    return node.layer or 0, node.kind != "head"


def _attention(trace: Trace) -> dict[Ends, float]:
    return {
        (f"T{node.reads}", node.node): node.attention[node.reads]
        for node in trace.nodes
        if node.attention and node.reads is not None and node.attention[node.reads] >= LEAST_ATTENTION
    }


def _below(boxes: Mapping[str, Box]) -> float:
    return max(box.bottom for box in boxes.values()) + 1.4 * GAP_DOWN


def _foot(trace: Trace, lead: Box) -> Iterator[Markup]:
    words = f"Lead of {shortened(repr(trace.token), 30)}: {signed(trace.lead)}"
    yield frame(lead, stroke_width=1.6)
    yield text(words, lead.middle, lead.y + 25, 15, font_weight=600, text_anchor="middle")
    for at, line in enumerate(LEGEND):
        yield text(
            for_unit(line, trace.run.unit), GAP_ACROSS / 2, lead.bottom + 26 + 16 * at, 11.5, opacity=0.7
        )


def _lines(
    reading: Mapping[Ends, float], edges: Mapping[Ends, float], boxes: Mapping[str, Box]
) -> Iterator[Markup]:
    """The strongest is drawn last, over the others."""
    paths, largest = routes([*reading, *edges], boxes), max(map(abs, edges.values()), default=0) or 1
    for ends, share in reading.items():
        yield _edge(ends, paths[ends], GREY, 1.2, f"{share:.0%} of its attention")
    for ends, weight in [*edges.items()][::-1]:
        colour, width = RAISES if weight > 0 else LOWERS, 0.8 + 5 * abs(weight) / largest
        yield _edge(ends, paths[ends], colour, width, signed(weight))


def _edge(ends: Ends, points: list[Point], colour: str, width: float, value: str) -> Markup:
    path = f"M{points[0][0]:.1f} {points[0][1]:.1f}"
    for (x, y), (to_x, to_y) in pairwise(points):
        bend = (y + to_y) / 2 if y != to_y else y + GAP_DOWN * 0.6  # between two boxes of one row
        path += f"C{x:.1f} {bend:.1f} {to_x:.1f} {bend:.1f} {to_x:.1f} {to_y:.1f}"
    dashes = "2 3" if colour == GREY else "none"
    line = shape("path", "", d=path, fill="none", stroke=colour, stroke_width=width, stroke_dasharray=dashes)
    (x, y), down, size = points[-1], 1 if points[-1][1] > points[-2][1] else -1, 2.5 + width / 2
    corners = ((x, y), (x - size, y - down * 1.6 * size), (x + size, y - down * 1.6 * size))
    arrow = shape("polygon", "", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in corners), fill=colour)
    title = tag("title", printable(f"{ends[0]} to {ends[1]}: {value}"))
    return shape("g", "edge", title, line, arrow, opacity=0.75, data_source=ends[0], data_target=ends[1])
