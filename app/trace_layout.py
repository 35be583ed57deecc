"""Where the boxes of a drawn graph go, and how its edges get past them. The graph runs from top to bottom.

Boxes stand in rows, on a few fixed columns. A box goes below all that feed it, in the free column nearest to its
neighbours. An edge that crosses a row keeps to the gaps between that row's boxes, so it never seems to touch one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, count

Point = tuple[float, float]
Ends = tuple[str, str]
COLUMNS, BOX_WIDTH, BOX_HEIGHT, GAP_ACROSS, GAP_DOWN = 5, 172, 72, 26, 36
WIDTH = COLUMNS * (BOX_WIDTH + GAP_ACROSS)
LANES = (0, -4, 4, -8, 8)  # side by side in a gap


@dataclass(frozen=True)
class Box:
    x: float
    y: float
    width: float = BOX_WIDTH
    height: float = BOX_HEIGHT

    @property
    def middle(self) -> float:
        return self.x + self.width / 2

    @property
    def bottom(self) -> float:
        return self.y + self.height


def arrange(
    names: Sequence[str], edges: Mapping[Ends, float], above: Mapping[str, Box], top: float
) -> dict[str, Box]:
    """Boxes for the names, which come in the order of their depth. Those `above` are placed already."""
    rows: list[list[str]] = [[] for _ in names]
    row_of: dict[str, int] = {}
    for name in names:
        lowest = max(
            (row_of[source] + 1 for source, target in edges if target == name and source in row_of), default=0
        )
        # No box rises more than a row above the one before it, so that depth still reads downwards.
        lowest = max(lowest, max(row_of.values(), default=0) - 1)
        row_of[name] = next(row for row in count(lowest) if len(rows[row]) < COLUMNS)
        rows[row_of[name]].append(name)
    boxes = dict(above)
    for _ in range(3):  # the first round knows only what lies above each box
        for at, row in enumerate(rows):
            wanted = {name: _pull(name, edges, boxes) for name in row}
            columns = _columns(sorted(wanted.values()))
            for name, column in zip(sorted(row, key=wanted.__getitem__), columns, strict=True):
                boxes[name] = Box(_left(column), top + at * (BOX_HEIGHT + GAP_DOWN))
    return boxes


def routes(edges: Sequence[Ends], boxes: Mapping[str, Box]) -> dict[Ends, list[Point]]:
    """The points that each edge passes. It leaves and enters its boxes downwards, unless it leads back up."""
    tops = sorted({box.y for box in boxes.values()})
    found, used = {}, dict[tuple[float, float], int]()
    for source, target in edges:
        start, end = boxes[source], boxes[target]
        points = [(_port(source, target, edges, boxes), start.bottom if end.y >= start.y else start.y)]
        last = _port(target, source, edges, boxes), end.y if end.y > start.y else end.bottom
        crossed = [y for y in tops if min(start.y, end.y) < y < max(start.y, end.y)]
        for y in crossed if end.y > start.y else crossed[::-1]:
            x = (
                points[-1][0]
                + (last[0] - points[-1][0]) * (BOX_HEIGHT + GAP_DOWN) / (abs(last[1] - y) + GAP_DOWN) / 2
            )
            for box in (box for box in boxes.values() if box.y == y):
                if abs(x - box.middle) < (box.width + GAP_ACROSS) / 2:
                    gap = box.middle + (box.width + GAP_ACROSS) / 2 * (1 if x > box.middle else -1)
                    used[gap, y] = used.get((gap, y), -1) + 1
                    x = gap + LANES[used[gap, y] % len(LANES)]
                    break
            points += [(x, y), (x, y + BOX_HEIGHT)][:: 1 if end.y > start.y else -1]
        found[source, target] = [*points, last]
    return found


def _left(column: int) -> float:
    return GAP_ACROSS / 2 + column * (BOX_WIDTH + GAP_ACROSS)


def _pull(name: str, edges: Mapping[Ends, float], boxes: Mapping[str, Box]) -> float:
    """The mean position of its placed neighbours, by the strength of their edges."""
    pulls = [
        (abs(weight), boxes[other].middle)
        for (source, target), weight in edges.items()
        if name in (source, target) and (other := source if name == target else target) in boxes
    ]
    total = sum(weight for weight, _ in pulls)
    return sum(weight * x for weight, x in pulls) / total if total else WIDTH / 2


def _columns(wanted: list[float]) -> tuple[int, ...]:
    def distance(columns: tuple[int, ...]) -> float:
        return sum(
            (_left(column) + BOX_WIDTH / 2 - x) ** 2 for column, x in zip(columns, wanted, strict=True)
        )

    return min(combinations(range(COLUMNS), len(wanted)), key=distance)


def _port(name: str, other: str, edges: Sequence[Ends], boxes: Mapping[str, Box]) -> float:
    """Where an edge meets a box. Those on one side are spread along it, in the order of their other ends."""
    box = boxes[name]
    alike = [
        end
        for ends in edges
        if name in ends and (boxes[end := ends[ends[0] == name]].y < box.y) == (boxes[other].y < box.y)
    ]
    turn = sorted(alike, key=lambda end: boxes[end].middle).index(other)
    return box.middle + min(14, 0.8 * box.width / len(alike)) * (turn - (len(alike) - 1) / 2)
