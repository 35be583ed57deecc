"""Every figure of the app, as a Plotly figure for a notebook or a paper. `plots.data_of` gives its data.

from neuroncat.catalog.portrait import portrait
figures.activation(portrait(Catalog(), layer=31, neuron=12)).show()
"""

from dataclasses import replace

import numpy as np
import plotly.graph_objects as go

from neuroncat.app import plots
from neuroncat.app.plots import BLUE, DOWN, GREY, ORANGE, PALETTE, RED, SKY, UP
from neuroncat.catalog import bags, survey
from neuroncat.catalog.browsing.breakdown import Breakdown
from neuroncat.catalog.portrait import Portrait
from neuroncat.catalog.store.grids import Grid
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Rows, printable
from neuroncat.catalog.studies import misfires
from neuroncat.catalog.tasks.folds import Fold, folded
from neuroncat.catalog.tasks.task import Problems, Task


def accuracy(
    catalog: Catalog, run: RunName = None, mark: Problems | None = None, fold: Fold | None = None
) -> go.Figure:
    """Where the model is right, with an arrow at one prompt. Any grid can be folded: see `catalog.folds`."""
    grid, task = survey.accuracy_grid(catalog, run), catalog.task(run)
    drawn = _yes_or_no(grid, task, "correct", {"wrong": RED, "right": "#cfe3f2"}, fold)
    if mark and not fold:
        arrow = {"ax": -18, "ay": -18, "arrowhead": 2, "arrowwidth": 2, "arrowcolor": "#111111"}
        # On an axis of names, Plotly takes a number for a position.
        y, x = (
            codes[0] if axis.consecutive and not axis.words else axis.positions(codes)[0]
            for axis, codes in ((mark.task.a, mark.a), (mark.task.b, mark.b))
        )
        drawn.add_annotation(x=x, y=y, text="", **arrow)
    return drawn


def errors(catalog: Catalog, place: int = 0, run: RunName = None, fold: Fold | None = None) -> go.Figure:
    """Where the token at one place is wrong, given the right tokens before it."""
    run = catalog.run(run)
    grid = Grid.of(catalog.problems(run, place)[0], misfires.wrong_tokens(catalog, run, place))
    return _yes_or_no(grid, catalog.task(run), "wrong token", {"right": "#cfe3f2", "wrong": RED}, fold)


def families(catalog: Catalog, place: int = 0, run: RunName = None) -> go.Figure:
    """The top neurons of each layer, by the family of their primary label."""
    run = catalog.run(run)
    counts = survey.families_by_layer(catalog, place, run)
    unlabelled = counts.pop(survey.UNLABELLED, None)
    # A family keeps its colour at every place. More colours than these cannot be told apart.
    colour_of = dict(zip(survey.commonest_families(catalog, run), PALETTE, strict=False))
    series = {family: counts.pop(family) for family in colour_of if family in counts}
    colours = [colour_of[family] for family in series]
    for name, neurons, colour in (
        ("other families", np.sum([*counts.values()], axis=0) if counts else None, "#8c6d46"),
        (survey.UNLABELLED, unlabelled, "rgba(128,128,128,0.35)"),
    ):
        if neurons is not None:
            series[name], colours = neurons, [*colours, colour]
    layers = np.arange(run.layers)
    layout = {"barmode": "stack", "bargap": 0.1, "height": 380, "showlegend": True}
    return plots.bars(layers, series, ("layer", f"top {run.unit}s"), colours, **layout)


def activation(of: Portrait, centred: bool = False, fold: Fold | None = None) -> go.Figure:
    """A neuron's stored grid; if `centred`, less its mean."""
    return _neuron_grid(of, of.measured, centred, fold)


def predicted(of: Portrait, centred: bool = False, fold: Fold | None = None) -> go.Figure:
    """The grid that a neuron's labels predict, on the colour scale of its stored grid."""
    return _neuron_grid(of, of.predicted, centred, fold)


def means(of: Portrait, variable: str, modulus: int | None = None) -> go.Figure:
    """On an axis that spans the means by a, b and result too, so that a faint trend looks faint."""
    x, series = of.means(variable, modulus)
    reached = np.concatenate([*series.values(), of.range_of_means])
    margin = 0.06 * np.ptp(reached) or 1
    names = (f"{variable} mod {modulus}" if modulus else variable, "mean activation")
    words = of.task.words(variable)
    ticks = [words[code] for code in x] if words and not modulus else x
    drawn = plots.lines(ticks, series, names, (DOWN, ORANGE)[-len(series) :], showlegend=True)
    drawn.data[-1].update(mode="lines", line={"dash": "dot", "width": 1.4})  # so that it hides no measurement
    drawn.update_yaxes(range=[reached.min() - margin, reached.max() + margin])
    return drawn.update_xaxes(dtick=1) if len(x) <= 15 and modulus else drawn


def histogram(of: Portrait) -> go.Figure:
    """On a log scale, because the prompts on which a neuron fires are often few."""
    x, series = of.histogram()
    layout = {"barmode": "overlay", "bargap": 0.05, "margin_t": 62, "yaxis": {"type": "log", "dtick": 1}}
    drawn = plots.bars(x, series, ("activation", "prompts"), (ORANGE, SKY)[-len(series) :], **layout)
    return drawn.update_traces(opacity=0.7)


def answer_weights(tokens: list[str], weights: np.ndarray) -> go.Figure:
    """A neuron's weight on each answer token, from `portrait.answer_weights`."""
    colours = [UP if weight > 0 else DOWN for weight in weights]
    return plots.bars(
        list(map(printable, tokens)), {"weight": weights}, ("answer token", "weight"), [colours]
    )


def heuristic(reach: survey.Reach, fold: Fold | None = None) -> go.Figure:
    return _yes_or_no(reach.grid, reach.prompts.task, "holds", {"no": "#f7f7f7", "yes": BLUE}, fold)


def waterfall(grouped: Breakdown) -> go.Figure:
    """Groups of neurons adding up to a token's lead."""
    steps = grouped.steps() | {"total": grouped.token.lead}
    trace = go.Waterfall(
        orientation="h",
        y=[plots.inert(name) for name in steps],
        x=list(steps.values()),
        measure=["relative"] * (len(steps) - 1) + ["absolute"],
        text=[f"{value:+.2f}" for value in steps.values()],
        textposition="outside",
        cliponaxis=False,
        hoverinfo="y+text",
        increasing_marker_color=UP,
        decreasing_marker_color=DOWN,
        totals_marker_color=GREY,
        connector_line={"color": GREY, "width": 1},
    )
    return plots.listing(
        plots.figure([trace], "lead (logits)", "label (how many)", 380, margin_r=40), trace.y
    )


def votes(grouped: Breakdown, tokens: list[str], logits: np.ndarray) -> go.Figure:
    """What each group adds to each answer token, from `breakdown.votes`."""
    names = ("answer token", "label (how many)", "logit above the mean")
    drawn = plots.heatmap(logits, list(map(printable, tokens)), grouped.groups, names, height=340)
    return plots.listing(drawn, drawn.data[0].y)


def vote_totals(grouped: Breakdown, tokens: list[str], logits: np.ndarray) -> go.Figure:
    """The same summed over the groups, with the model's token picked out."""
    colours = [UP if token == grouped.token.token else GREY for token in tokens]
    names, series = ("answer token", "logit above the mean"), {"all groups": logits.sum(0)}
    return plots.bars(list(map(printable, tokens)), series, names, [colours], height=340)


def heads(values: np.ndarray, measure: str) -> go.Figure:
    """One of `survey.head_maps`."""
    layer, head = map(np.arange, values.shape)
    limit = 1 if measure.startswith("attention") else None
    names = ("head", "layer", measure.replace("_", " "))
    drawn = plots.heatmap(values, head, layer, names, signed=measure == "direct_logit", limit=limit)
    return drawn.update_xaxes(dtick=1 + len(head) // 9).update_yaxes(dtick=1 + len(layer) // 9)


def coverage(catalog: Catalog, bag: bags.Bag, fold: Fold | None = None) -> go.Figure:
    """How many of a bag's labels are active on each prompt."""
    return plots.operand_grid(
        folded(bags.coverage(catalog, bag), fold), catalog.task(bag.run), "active labels", signed=False
    )


def ablation(results: Rows) -> go.Figure:
    """Accuracy without a bag and without its controls, with 95% intervals, from `ablations.results`."""
    arms = {"intact": [row | {"after": row["before"]} for row in results if row["arm"] == "bag"]}
    for row in results:
        arms.setdefault(row["arm"].replace("_", " "), []).append(row)
    colours = {"intact": GREY, "bag": RED, "random": SKY}
    traces = [
        go.Bar(
            name=plots.inert(arm),
            x=[f"{row['prompts']}<br>{row['size']} removed" for row in rows],
            y=[row["after"] for row in rows],
            marker_color=colours.get(arm, BLUE),
            error_y={
                "array": [row["high"] - row["after"] for row in rows],
                "arrayminus": [row["after"] - row["low"] for row in rows],
                "color": GREY,
                "visible": arm != "intact",
            },
        )
        for arm, rows in arms.items()
    ]
    return plots.figure(traces, "prompts", "accuracy", 320, yaxis={"range": [0, 1.02], "tickformat": ".0%"})


def _neuron_grid(of: Portrait, grid: Grid, centred: bool, fold: Fold | None) -> go.Figure:
    grid = folded(grid, fold)
    centre = np.float32(of.facts["mean_activation"] if centred else 0)
    limit = plots.extent(*(folded(each, fold).values - centre for each in (of.grid, of.predicted) if each))
    name = "activation − mean" if centred else "activation"
    shifted = replace(grid, values=grid.values - centre)
    return plots.operand_grid(shifted, of.task, name, limit=limit, height=440)


def _yes_or_no(grid: Grid, task: Task, name: str, colours: dict[str, str], fold: Fold | None) -> go.Figure:
    no, yes = colours.values()
    if fold:
        shades = [(0, no), (1, yes)]
        return plots.operand_grid(
            folded(grid, fold), task, f"{name} (share)", signed=False, limit=1, colorscale=shades
        )
    scale = [(0, no), (0.5, no), (0.5, yes), (1, yes)]
    drawn = plots.operand_grid(grid, task, name, signed=False, limit=1, colorscale=scale)
    return drawn.update_traces(
        colorbar={"tickvals": [0.25, 0.75], "ticktext": list(colours), "len": 0.3, "y": 0.75}
    ).update_layout(margin_r=100)
