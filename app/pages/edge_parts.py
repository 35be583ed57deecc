"""A run's mean edges, on the Neuron and Heads pages."""

from collections.abc import Iterator
from itertools import groupby

import streamlit as st
from markupsafe import Markup

from neuroncat.app.captions import label_words, neuron_name, number, percent
from neuroncat.app.pages import address, cards, parts
from neuroncat.app.pages.parts import link, tag, term
from neuroncat.app.pages.view import View
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.studies.plans import parse_heads
from neuroncat.catalog.traces import LOGIT, feeds, node_name

SHOWN, SERVED = 8, 3
MEASURE = (" on held-out prompts, in logits of the ", term("lead"), ", as gradients estimate it.")


def of_neuron(view: View, layer: int, neuron: int) -> None:
    if feeds.has_edges(view.catalog, view.place, view.run):
        _of_node(view, node_name("unit", layer, neuron), "What feeds it, and what it feeds")


def of_chosen_head(view: View) -> None:
    """The head that the address names, if it names one."""
    if not (given := address.parameter("head")):
        return
    layer, head = parse_heads(given)[0]
    facts = view.catalog.sql(
        "FROM heads WHERE run = $run AND place = $place AND layer = $layer AND head = $head",
        run=view.run.run,
        place=view.place,
        layer=layer,
        head=head,
    )
    if not facts:
        raise NeuroncatError(f"run {view.run.run} has no head {layer}.{head}")
    [row] = facts
    parts.section(cards.head_name(layer, head))
    parts.facts(
        {"Effect": number(row["effect"]), "Direct logit": number(row["direct_logit"])}
        | {f"Attention to {name}": percent(row[f"attention_to_{name}"]) for name in ("a", "b")}
    )
    if feeds.has_edges(view.catalog, view.place, view.run):
        _of_node(view, node_name("head", layer, head), "What feeds it at this position, and what it feeds")


def _of_node(view: View, node: str, heading: str) -> None:
    sources = feeds.linked_nodes(view.catalog, node, "source", view.place, view.run)
    targets = feeds.linked_nodes(view.catalog, node, "target", view.place, view.run)
    parts.section(
        heading, "The mean ", term("edge"), *MEASURE, f" Only the leading heads and {view.unit}s are counted."
    )
    if not sources and not targets:
        parts.note("This is not among them.")
        return
    for column, side, rows in zip(
        st.columns(2, gap="large"), ("Fed by", "Feeds"), (sources, targets), strict=True
    ):
        with column:
            parts.table(
                [side, "Label", ">Edge", ">95% interval"], (_cells(view, row) for row in rows[:SHOWN])
            )


def of_heads(view: View) -> None:
    parts.section(
        "The heuristics that each head serves",
        *(
            "A head's mean ",
            term("edge"),
            f"s into the leading {view.unit}s, summed by those {view.unit}s' first labels,",
        ),
        *MEASURE,
    )
    rows = feeds.heuristics_served(view.catalog, view.place, view.run)
    if not feeds.has_edges(view.catalog, view.place, view.run):
        parts.note(
            "No edges are stored for this place. This command measures them, where the answers differ:"
        )
        st.code(view.command("study edges"), language="bash")
    elif not rows:
        parts.note(f"No leading head clearly feeds a labelled {view.unit}.")
    else:
        heads = groupby(rows, lambda row: (row["layer"], row["head"]))
        lines = (line for head, served in heads for line in _served(view, *head, list(served)[:SERVED]))
        parts.table(["Head", "Heuristic", ">Edge", f">{view.unit.title()}s"], lines)


def _served(view: View, layer: int, head: int, rows: list[Row]) -> Iterator[list[object]]:
    for turn, row in enumerate(rows):
        heuristic = link(view.link("heuristics", heuristic=row["heuristic"]), row["description"])
        yield [
            "" if turn else head_link(view, layer, head),
            heuristic,
            number(row["weight"], ".3f"),
            row["neurons"],
        ]


def head_link(view: View, layer: int, head: int) -> Markup:
    return link(view.link("heads", head=f"{layer}.{head}"), cards.head_name(layer, head), kind="whole")


def _cells(view: View, row: Row) -> list[object]:
    at, label = (row["layer"], row["number"]), ""
    if row["kind"] == LOGIT:
        name = tag("span", "The lead")
    elif row["kind"] == "head":
        name = head_link(view, *at)
    else:
        name, label = (
            link(view.neuron_link(*at), neuron_name(*at), kind="whole"),
            label_words(row),
        )
    return [
        name,
        label,
        number(row["weight"], "z.3f"),
        " to ".join(number(row[end], "z.3f") for end in ("low", "high")),
    ]
