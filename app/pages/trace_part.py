"""The trace of a prompt, on the Prompt page."""

from pathlib import Path

import streamlit as st

from neuroncat.app.captions import number
from neuroncat.app.pages import jobs, parts, saving
from neuroncat.app.pages.parts import code, link, term
from neuroncat.app.pages.view import View, remembered
from neuroncat.app.trace_drawing import trace_svg
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.traces import Node, Trace
from neuroncat.catalog.traces.graph_file import neuronpedia_graph
from neuroncat.catalog.traces.requests import latest_trace, list_traces

SCRIPT = Path(__file__).parent / "trace.js"
OTHERS = 12


def show(view: View, prompt: str) -> Trace | None:
    """Draws the prompt's stored trace at the view's place, or offers to make it."""
    parts.section(
        "From the operands to the logit",
        *(
            "A ",
            term("trace"),
            f" follows this token through the heads and {view.unit}s that do most for its ",
        ),
        *(term("lead"), ", by every path. Point at a node to see its edges, and click it to open it."),
    )
    if view.place >= view.run.places:
        parts.notice(f"This run has no place {view.place}, so no means to trace it against.")
        return None
    trace = remembered(latest_trace, view.catalog, prompt, view.run, view.place)
    if trace is None:
        _offer(view, prompt)
        return None
    _checks(trace)
    drawing = st.components.v2.component(
        "trace", html="<div></div>", js=SCRIPT.read_text(encoding="utf-8"), isolate_styles=False
    )
    drawing(key="trace", data=remembered(_linked_svg, view.catalog, view, trace))
    with st.expander("Every node"):
        _nodes(view, trace)
    return trace


def buttons(view: View, trace: Trace) -> None:
    """Call it outside a catalog session: saving a bag needs the file to itself."""
    name = parts.file_name(view.run.run, f"place {trace.place}", trace.prompt, "trace")
    with st.container(horizontal=True):
        parts.download(
            "SVG", lambda: trace_svg(view.catalog, trace, grid_fold=view.fold), f"{name}.svg", key="trace-svg"
        )
        parts.download("Neuronpedia graph", lambda: neuronpedia_graph(trace), f"{name}.json")
        parts.download("Edges as CSV", trace.edges.to_csv, f"{name}.csv")
        if not view.read_only and any(node.neuron for node in trace.nodes):
            with st.popover("Make a bag of the graph", icon=":material/shopping_bag:"):
                parts.note(
                    f"A bag takes the {view.unit}s at the positions that predict the answer, and no heads."
                )
                saving.save_form(view, "trace-bag", lambda: trace.as_bag(view.catalog))


def _offer(view: View, prompt: str) -> None:
    if view.read_only:
        parts.notice("No trace of this token is stored.")
    jobs.offer(
        view,
        "Trace it",
        ("trace", prompt, view.place),
        lambda ingest, subject, _: ingest.trace(
            view.catalog, prompt, view.run, place=view.place, subject=subject
        ),
    )
    stored = dict.fromkeys((row["prompt"], row["place"]) for row in list_traces(view.catalog, view.run))
    others = [
        piece
        for other, place in list(stored)[:OTHERS]
        for piece in (
            " · ",
            link(view.link("prompt", prompt=other, place=place), f"{other}, {view.place_names[place]}"),
        )
    ]
    if others:
        parts.note("Stored traces: ", *others[1:])


def _checks(trace: Trace) -> None:
    rows = trace.check_rows()
    parts.table(
        [
            f"The lead of {number(trace.lead, '.2f')}, when",
            ">These nodes",
            ">As many random nodes",
            ">No nodes",
        ],
        ([words, *(number(lead, "z.2f") for lead in leads)] for words, *leads in map(dict.values, rows)),
        terms=False,
    )


def _nodes(view: View, trace: Trace) -> None:
    def cells(node: Node) -> list[object]:
        address = _address(view, node)
        amounts = (number(value, "z.2f") for value in (node.activation, node.mean_activation, node.effect))
        return [link(address, node.node) if address else code(node.node), trace.words(node), *amounts]

    rows = (cells(node) for members in trace.folds().values() for node in members)
    parts.table(["Node", "What it stands for", ">Activation", ">Its mean", ">Total effect"], rows)


def _linked_svg(catalog: Catalog, view: View, trace: Trace) -> str:
    return trace_svg(catalog, trace, lambda node: _address(view, node), view.fold)


def _address(view: View, node: Node) -> str | None:
    """A node at an operand's position opens at the traced place, since the catalog holds only places."""
    if node.layer is None or node.number is None:
        return None
    place = view.place if node.place is None else node.place
    if node.kind == "head":
        return view.link("heads", head=f"{node.layer}.{node.number}", place=place)
    return view.neuron_link(node.layer, node.number, place=place)
