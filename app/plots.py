"""The kinds of Plotly figure that neuroncat draws, in one look, and the way back from a figure to its data.

Plotly reads tags in any text, so each function escapes what may come from a catalog.
"""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from html import escape, unescape
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import diverging, sequential

from neuroncat.catalog.store.grids import Grid
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.tasks.task import Task

Values = Sequence[Any] | np.ndarray

# ColorBrewer's and Okabe and Ito's colours, which colour-blind readers can tell apart.
DIVERGING = diverging.RdBu_r
SEQUENTIAL = sequential.Purples
BLUE, ORANGE, GREEN, PINK, SKY, RED, GREY = "#0072b2 #e69f00 #009e73 #cc79a7 #56b4e9 #d55e00 #999999".split()  # noqa: SIM905
PALETTE = (BLUE, ORANGE, GREEN, PINK, SKY, RED, "#f0e442", "#6a51a3")
UP, DOWN = "#d6604d", "#4393c3"  # the two sides of DIVERGING
NAME_WIDTH = 28  # characters in a line of a name beside an axis
MISSING = "rgba(128,128,128,0.3)"  # a cell with no prompt must not look like zero

# The app's theme takes the place of this template.
_AXIS = {"gridcolor": "#e8e8e8", "zerolinecolor": "#bbbbbb", "automargin": True}
_PAPER = {"layout": {"plot_bgcolor": "white", "xaxis": _AXIS | {"showgrid": False}, "yaxis": _AXIS}}


def inert(text: object) -> str:
    return escape(str(text), quote=False)


def figure(traces: Iterable[Any], x: str, y: str, height: int = 260, **layout: Any) -> go.Figure:
    """Any traces, with labelled axes. Keywords go to the layout."""
    traces = list(traces)
    legend = layout.pop("showlegend", len(traces) > 1)
    named = layout.get("xaxis", {}).get("type") == "category"
    shared = {
        "template": _PAPER,
        "height": height,
        # Plotly widens a margin that is too narrow, but then draws the whole figure again.
        "margin": {"l": 60, "r": 10, "t": 45 if legend else 10, "b": 62 if named else 47, "pad": 0},
        "colorway": PALETTE,
        "showlegend": legend,
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
        "xaxis": {"title": {"text": inert(x), "standoff": 8}, "ticklabelstandoff": 3},
        "yaxis": {"title": {"text": inert(y), "standoff": 8}, "ticklabelstandoff": 5},
    }
    return go.Figure(traces, shared).update_layout(layout)


def heatmap(
    z: np.ndarray,
    x: Values,
    y: Values,
    names: tuple[str, str, str],
    *,
    signed: bool = True,
    limit: float | None = None,
    height: int = 380,
    **trace: Any,
) -> go.Figure:
    """`z[i, j]` at `y[i]`, `x[j]`; `names` are those of x, y and z. A signed scale is centred on zero."""
    limit = limit or extent(z)
    across, up, value = map(inert, names)
    shared = {
        "type": "heatmap",
        "z": z,
        "x": _inert_all(x),
        "y": _inert_all(y),
        "zmin": -limit if signed else 0,
        "zmax": limit,
        "colorscale": DIVERGING if signed else SEQUENTIAL,
        "colorbar": {
            "title": {"text": value, "side": "right"},
            "thickness": 10,
            "outlinewidth": 0,
            "len": 0.85,
        },
        "hoverongaps": False,
        "hovertemplate": f"{up} %{{y}}, {across} %{{x}}<br>{value} %{{z:.3~g}}<extra></extra>",
    }
    axis = {"showgrid": False, "zeroline": False, "constrain": "domain"}
    layout = {"xaxis": axis | _axis_type(x), "yaxis": axis | _axis_type(y), "plot_bgcolor": MISSING}
    return figure([shared | trace], names[0], names[1], height, margin_r=80, **layout)


def operand_grid(grid: Grid, task: Task, name: str, **options: Any) -> go.Figure:
    """A value for each prompt: a up, b across. The options are those of `heatmap`."""
    a, b = grid.a_names or grid.a, grid.b_names or grid.b
    # Plotly fills in whatever follows a percent sign and a brace, so the task's own text has its braces spelled out.
    parts = [inert(part).replace("{", "&#123;") for part in re.split(r"\{[ab]\}", task.question)]
    fields = {"a": "%{y}" if grid.a_names else "%{y:d}", "b": "%{x}" if grid.b_names else "%{x:d}"}
    filled = [fields[field] for field in re.findall(r"\{([ab])\}", task.question)]
    asked = "".join(part + field for part, field in zip(parts, [*filled, ""], strict=True))
    hover = f"{asked}<br>{inert(name)} %{{z:.3~g}}<extra></extra>"
    drawn = heatmap(grid.values, b, a, ("b", "a", name), hovertemplate=hover, **options)
    across, up = ({"nticks": 13} if _is_text(axis) else {"nticks": 7, "tickformat": "d"} for axis in (b, a))
    square = {"scaleanchor": "x"} if len(a) == len(b) else {}
    drawn.layout.width = drawn.layout.height + 100  # for Python users: a page stretches it to its column
    return drawn.update_layout(xaxis=across, yaxis=up | square | {"constraintoward": "top"})


def bars(
    x: Values,
    series: Mapping[str, Values],
    names: tuple[str, str],
    colours: Sequence[Any] = PALETTE,
    **layout: Any,
) -> go.Figure:
    traces = (
        {"type": "bar", "x": _inert_all(x), "y": y, "name": inert(name), "marker": {"color": colour}}
        for (name, y), colour in zip(series.items(), colours, strict=False)
    )
    return figure(traces, *names, xaxis=_axis_type(x), **layout)


def lines(
    x: Values,
    series: Mapping[str, Values],
    names: tuple[str, str],
    colours: Sequence[str] = PALETTE,
    **layout: Any,
) -> go.Figure:
    mode = "lines+markers" if len(x) <= 25 else "lines"
    traces = (
        go.Scatter(x=_inert_all(x), y=y, name=inert(name), mode=mode, line={"color": colour, "width": 1.6})
        for (name, y), colour in zip(series.items(), colours, strict=False)
    )
    return figure(traces, *names, hovermode="x unified", xaxis=_axis_type(x), **layout)


def listing(drawn: go.Figure, names: Sequence[str]) -> go.Figure:
    """For a figure with a row for each of these escaped names. Long ones wrap, and the figure grows to hold them."""
    names = list(dict.fromkeys(names))
    lines = [textwrap.wrap(unescape(name), NAME_WIDTH) for name in names]
    height = max(drawn.layout.height, 80 + len(names) * (6 + 15 * max(map(len, lines), default=1)))
    ticks = ["<br>".join(map(inert, each)) for each in lines]
    axis = {"type": "category", "autorange": "reversed", "tickvals": names, "ticktext": ticks}
    longest = max((len(line) for each in lines for line in each), default=0)
    return drawn.update_layout(yaxis=axis, height=height, margin_l=60 + 4 * longest)


def shape_of(drawn: go.Figure) -> str:
    """For a layout: a listing needs the most width, then a grid, then any other plot."""
    if drawn.layout.yaxis.ticktext:
        return "listing"
    return "grid" if any(trace.type == "heatmap" for trace in drawn.data) else "plot"


def extent(*arrays: np.ndarray) -> float:
    """The largest magnitude: where a colour scale must end to clip nothing."""
    return max(float(np.abs(np.nan_to_num(values)).max(initial=0)) for values in arrays) or 1.0


def data_of(drawn: go.Figure) -> Rows:
    """A row for each cell, bar or point that the figure draws, with columns named after its axes, and its interval."""
    x = unescape(drawn.layout.xaxis.title.text or "x")
    y = unescape(drawn.layout.yaxis.title.text or "name")
    rows = Rows()
    for trace in drawn.data:
        xs, ys = _plain(trace.x), _plain(trace.y)
        if trace.type == "heatmap":
            z, cells = unescape(trace.colorbar.title.text or "value"), np.asarray(trace.z)
            at = zip(*np.nonzero(~np.isnan(cells)), _plain(cells[~np.isnan(cells)]), strict=True)
            rows += ({y: ys[i], x: xs[j], z: value} for i, j, value in at)
        else:
            series = {"series": unescape(trace.name or "")} if len(drawn.data) > 1 else {}
            points = zip(xs, ys, _intervals(trace), strict=True)
            rows += (series | {x: across, y: up} | ends for across, up, ends in points)
    return Rows(rows)


def _intervals(trace: Any) -> list[dict[str, float]]:
    for axis in "xy":
        bar = getattr(trace, f"error_{axis}", None)
        if bar and bar.array is not None and bar.visible is not False:
            middle = np.asarray(trace[axis], dtype=float)
            ends = zip((middle - bar.arrayminus).tolist(), (middle + bar.array).tolist(), strict=True)
            return [{"low": low, "high": high} for low, high in ends]
    return [{}] * len(trace.x)


def _is_text(values: Values) -> bool:
    return len(values) > 0 and isinstance(values[0], str)


def _inert_all(values: Values) -> Values:
    return [inert(value) for value in values] if _is_text(values) else values


def _axis_type(values: Values) -> dict[str, str]:
    # Plotly would read the tokens "7" and "07" as one number.
    return {"type": "category" if _is_text(values) else "linear"}


def _plain(values: Values) -> list[Any]:
    if _is_text(values):
        return [unescape(value) for value in values]
    array = np.asarray(values)
    # Through text, so that a float32 does not grow nine digits of noise.
    return (array.astype(str).astype(float) if array.dtype == np.float32 else array).tolist()
