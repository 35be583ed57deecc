"""The figures of stored studies, replays and comparisons, for the app, the report or a notebook."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from neuroncat.app import plots
from neuroncat.app.plots import BLUE, GREY, ORANGE, PALETTE, RED, SKY
from neuroncat.catalog.store.rows import Row, printable
from neuroncat.catalog.store.runs import for_unit
from neuroncat.catalog.studies import error_steps
from neuroncat.catalog.studies.results import SHOWN, Result

Figures = dict[str, go.Figure]  # by heading
VALUE, CONTROL = ("value", "low", "high"), ("control", "control_low", "control_high")


def figures(result: Result) -> Figures:
    if effects := result.tables["patching_effects"]:
        return _patching(effects, result.digest)
    rows = result.tables["study_results"]
    if result.study.name == "errors":
        return {
            f"The {result.place_names[place]}: {step.question}": error_step(step)
            for place in error_steps.places(rows)
            for step in error_steps.steps(rows, place, result.unit)
        }
    if any(row["layer"] is not None for row in rows):
        return {
            f"The {result.place_names[place]}": _by_layer(group)
            for place, group in _grouped(rows, "place").items()
        }
    drawn: Figures = {}
    for measure, group in _grouped(rows, "measure").items():
        series = _grouped(group, "condition")
        if all(len({row["size"] for row in some} - {None}) == len(some) > 1 for some in series.values()):
            drawn |= {
                measure.capitalize() + (f": {name}" if name else ""): _by_size(some)
                for name, some in series.items()
            }
        else:
            drawn[for_unit(measure, result.unit).capitalize()] = _by_condition(group, result.place_names)
    if sources := result.tables["head_sources"]:
        drawn["The strongest heads, by source"] = _sources(sources)
    return drawn


def error_step(step: error_steps.Step) -> go.Figure:
    """One step of the study `errors`, beside its control."""
    names, (measured, control) = [_label(row["name"]) for row in step.drawn], step.series
    traces = [_dots(control, names, step.drawn, CONTROL, SKY), _dots(measured, names, step.drawn, VALUE, RED)]
    return _listing(traces, step.drawn[0]["measure"], len(names)).update_xaxes(
        range=[-0.02, 1.02], tickformat=".0%"
    )


def replay(rows: list[Row], unit: str = "neuron") -> go.Figure:
    """One place of `usage.latest_replay`: accuracy as labels are added, between the means and the intact model."""
    arms = _grouped(({**row, "kept": str(row["labels"] or "all")} for row in rows), "arm")
    figures, traces = ("accuracy", "low", "high"), []
    for arm, name, colour in (("labels", "labels", BLUE), ("operand_labels", "operand labels", ORANGE)):
        traces.append(_line(name, arms[arm], "kept", figures, colour).update(mode="lines+markers"))
    drawn = plots.figure(traces, "labels kept, the best first", "accuracy", 370, xaxis={"type": "category"})
    for arm, name, edge, side in (
        ("intact", "intact model", "low", "top"),
        ("means", f"every {unit} at its mean", "high", "bottom"),
    ):
        [row] = arms[arm]
        drawn.add_hrect(row["low"], row["high"], fillcolor=GREY, opacity=0.18, line_width=0, layer="below")
        drawn.add_hline(row["accuracy"], line={"color": GREY, "dash": "dot", "width": 1.4})
        beside = {"xref": "paper", "x": 0.93, "y": row[edge], "yanchor": side, "showarrow": False}
        drawn.add_annotation(text=f"{name}: {row['accuracy']:.0%}", **beside)
    return drawn.update_yaxes(range=[0, 1.03], tickformat=".0%")


def overlap(rows: list[Row], places: Sequence[str] = ()) -> go.Figure:
    """Each overlap of `compare`, between its chance level and its ceiling."""
    names = [_label(row["measure"], _place(row, places)) for row in rows]
    traces = [
        _dots("chance", names, rows, ("chance",), GREY),
        _dots("overlap", names, rows, ("overlap", "low", "high"), RED),
        _dots("ceiling", names, rows, ("ceiling",), BLUE),
    ]
    return _listing(traces, "overlap", len(rows)).update_xaxes(range=[-0.02, 1.02])


def _patching(effects: list[Row], strongest: list[Row]) -> Figures:
    def name(row: Row) -> str:
        part = f"MLP {row['layer']}" if row.get("head") is None else f"head {row['layer']}.{row['head']}"
        return _label(part, row["position"])

    traces = [
        _dots(arm, list(map(name, group)), group, ("effect", "low", "high"), RED if arm == "top" else SKY)
        for arm, group in _grouped(strongest, "arm").items()
    ]
    drawn = {"Patched exactly": _listing(traces, "fall in logit difference", len(strongest))}
    heads, mlps = ([row for row in effects if (row["head"] is None) == is_mlp] for is_mlp in (False, True))
    if heads:
        drawn["Heads, over all positions"] = _map(heads, "head")
    if mlps:
        drawn["MLPs"] = _map(mlps, "position")
    if len(_grouped(heads, "position")) > 1:
        drawn["Each layer's heads, summed"] = _map(heads, "position")
    return drawn


def _map(effects: list[Row], across: str) -> go.Figure:
    """Effects summed by layer and by head or position. Those not patched exactly are gradient estimates."""
    columns = sorted(
        _grouped(effects, across), key=lambda column: (column == "answer", column == "rest", column)
    )
    cells = np.zeros((max(row["layer"] for row in effects) + 1, len(columns)))
    for row in effects:
        cells[row["layer"], columns.index(row[across])] += row["effect"]
    names = across, "layer", "effect, exact or estimated"
    return plots.heatmap(cells, columns, np.arange(len(cells)), names).update_yaxes(dtick=1 + len(cells) // 9)


def _by_layer(rows: list[Row]) -> go.Figure:
    series = list(_grouped(rows, "condition").items())
    traces = [
        _line(name, group, "layer", VALUE, colour)
        for (name, group), colour in zip(series, PALETTE, strict=False)
    ]
    traces.append(_line("shuffled labels", series[-1][1], "layer", CONTROL, GREY))
    return plots.figure(traces, "after layer", "accuracy", 380)


def _by_size(rows: list[Row]) -> go.Figure:
    traces = [
        _line("chosen", rows, "size", VALUE, RED),
        _line("control", rows, "size", CONTROL, SKY),
        _line("intact", rows, "size", ("intact",), GREY).update(mode="lines", line_dash="dot"),
    ]
    return plots.figure(traces, "how many", rows[0]["measure"], 320, xaxis={"type": "category"})


def _by_condition(rows: list[Row], places: Sequence[str]) -> go.Figure:
    names = [
        _label(row["condition"], _place(row, places), row["cases"]) or f"size {row['size']}" for row in rows
    ]
    series = ("intact", ("intact",), GREY), ("control", CONTROL, SKY), ("measured", VALUE, RED)
    traces = [
        _dots(name, names, rows, columns, colour)
        for name, columns, colour in series
        if any(row[columns[0]] is not None for row in rows)
    ]
    return _listing(traces, rows[0]["measure"], len(rows))


def _sources(rows: list[Row]) -> go.Figure:
    heads = _grouped(({**row, "name": f"{row['layer']}.{row['head']}"} for row in rows), "name")
    top = sorted(heads, key=lambda head: -sum(abs(row["direct_logit"]) for row in heads[head]))[:SHOWN]
    by_source = _grouped((row for head in top for row in heads[head]), "source")
    series = {source: [row["direct_logit"] for row in group] for source, group in by_source.items()}
    return plots.bars(
        top, series, ("head", "direct logit difference"), PALETTE * 3, barmode="relative", height=320
    )


def _line(name: str, rows: list[Row], x: str, columns: tuple[str, ...], colour: str) -> go.Scatter:
    y, error = _values(rows, columns, colour)
    return go.Scatter(
        x=[row[x] for row in rows],
        y=y,
        error_y=error,
        name=plots.inert(name),
        line={"color": colour, "width": 1.6},
    )


def _dots(name: str, labels: list[str], rows: list[Row], columns: tuple[str, ...], colour: str) -> go.Scatter:
    x, error = _values(rows, columns, colour)
    marker = (
        {"color": colour, "size": 8}
        if error
        else {"color": colour, "size": 14, "symbol": "line-ns-open", "line_width": 2}
    )
    return go.Scatter(x=x, y=labels, error_x=error, name=plots.inert(name), mode="markers", marker=marker)


def _values(
    rows: list[Row], columns: tuple[str, ...], colour: str
) -> tuple[np.ndarray, dict[str, Any] | None]:
    """The first column, and error bars from the other two. What is missing is NaN."""
    value, *ends = (np.array([row.get(column) for row in rows], dtype=float) for column in columns)
    if not ends:
        return value, None
    return value, {
        "array": ends[1] - value,
        "arrayminus": value - ends[0],
        "color": colour,
        "thickness": 1,
        "width": 0,
    }


def _listing(traces: list[go.Scatter], measure: str, count: int) -> go.Figure:
    drawn = plots.figure(traces, measure, "condition", 120 + 24 * count, showlegend=True)
    return plots.listing(drawn, [name for trace in traces for name in trace.y]).update_yaxes(title_text=None)


def _label(*words: object) -> str:
    return plots.inert(printable(", ".join(str(word) for word in words if word)))


def _place(row: Row, names: Sequence[str]) -> str | None:
    if (place := row.get("place")) is None:
        return None
    return names[place] if place < len(names) else f"place {place}"


def _grouped(rows: Iterable[Row], column: str) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[column], []).append(row)
    return groups
