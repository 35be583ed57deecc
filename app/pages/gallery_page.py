"""Neurons: filter and search, as a gallery of grids or a table."""

from dataclasses import replace
from functools import partial
from typing import Any

import streamlit as st

from neuroncat.app.captions import label_words
from neuroncat.app.pages import address, cards, parts, saving
from neuroncat.app.pages.view import View, remembered
from neuroncat.catalog.bags import Bag, Neuron
from neuroncat.catalog.browsing import browse
from neuroncat.catalog.browsing.browse import NeuronFilter
from neuroncat.catalog.store.rows import Rows

SIZES = {"Gallery": 24, "Table": 200}
FILTERS = ("run", "place", "search", "family", "variable", "echoes", "layers", "strength", "primary", "grids")
SEARCH = (
    "`ends in 7`, a card's words or SQL: rules that cover those prompts, the closest first. `L31 N12` or `L31`: those "
    "neurons. `mod 10`: rules with that modulus. `150`: ranges and values that cover it. `36 + 59`: labels that are "
    "active on it. Anything else: rules with those words."
)


def show(view: View) -> None:
    parts.title(
        f"{view.unit.title()}s",
        f"A grid is a {view.unit}'s activation over a (up) and b (across): red is positive, blue negative.",
    )
    wanted = _filter(view)
    summary, *controls = st.columns([5, 2, 2, 2.2], vertical_alignment="center")
    with controls[0]:
        by: dict[str, Any] = {"format_func": "By {}".format, "label_visibility": "collapsed"}
        order = address.choice("Sort by", "sort", list(browse.ORDERS), follows=(), **by)
    with controls[1]:
        layout = address.segments("Show as", "as", list(SIZES), label_visibility="collapsed", width="stretch")
    size, selected = SIZES[layout], dict[Neuron, str | None]()
    first = (address.page_number((*FILTERS, "sort", "as")) - 1) * size
    with view.catalog.session():
        rows, total = remembered(browse.find_neurons, view.catalog, wanted, order, size, first)
        with summary:
            shown = f"; showing {first + 1:,}–{first + len(rows):,}" if 0 < len(rows) < total else ""
            parts.note(parts.tag("b", saving.counted(total, view)), f" for the {view.place_name}{shown}")
        if not rows:
            parts.notice(
                "The list ends before this page." if total else f"No {view.unit} matches: loosen a filter."
            )
        elif layout == "Gallery":
            cards.gallery(view, rows)
        else:
            selected = _table(view, rows, order)
    address.pager(total, size)
    if total and not view.read_only:
        with controls[2], st.popover("Make a bag", icon=":material/shopping_bag:", width="stretch"):
            _bag(view, wanted, selected)


def heuristic_filter(view: View) -> NeuronFilter:
    """Search, family, variable and echoes, in a row."""
    families, variables = remembered(browse.vocabulary, view.catalog, view.run)
    left, middle, right, last = st.columns([5, 3, 3, 2], vertical_alignment="bottom")
    with left:
        search = address.text(
            "Search",
            "search",
            placeholder="ends in 7, L31 N12, mod 10, 36 + 59",
            help=parts.own_words(SEARCH),
        )
    with middle:
        family = address.choices(
            "Family", "family", families, placeholder="Any", help=parts.explained("family")
        )
    with right:
        variable = address.choices(
            "Variable", "variable", variables, placeholder="Any", help=parts.explained("variable")
        )
    with last:
        echoes = address.switch("Echoes", "echoes", help=parts.explained("echo"))
    return NeuronFilter(
        view.run,
        view.place,
        families=tuple(family),
        variables=tuple(variable),
        search=search,
        echoes=echoes,
    )


def _filter(view: View) -> NeuronFilter:
    wanted = heuristic_filter(view)
    columns = st.columns([2.5, 2.5, 3, 3], gap="medium", vertical_alignment="center")
    with columns[0]:
        layers = address.span("Layers", "layers", view.run.layers)
    with columns[1]:
        strength = address.number(
            "Least strength",
            "strength",
            0.0,
            (0.0, 1.0),
            box=st.slider,
            step=0.05,
            help=parts.explained("strength"),
        )
    with columns[2]:
        primary = address.switch("Primary labels only", "primary", help=parts.explained("primary"))
    with columns[3]:
        with_grid = address.switch("Stored grids only", "grids", help=parts.explained("top neurons"))
    if heuristic := address.parameter("heuristic") or None:
        everything = parts.link(view.link("neurons"), "Show all")
        parts.notice(f"Only {view.unit}s labelled ", parts.code(heuristic), ". ", everything)
    return replace(
        wanted, layers=layers, strength=strength, primary=primary, with_grid=with_grid, heuristic=heuristic
    )


def _table(view: View, rows: Rows, order: str) -> dict[Neuron, str | None]:
    """Gives the ticked neurons, with the label shown. A click on a cell opens its neuron, and on a heading sorts."""
    here, neurons = address.current(), browse.neurons_in(rows)
    names = [f"{layer}:{neuron}" for _, layer, neuron in neurons]
    ticked = address.parameter("ticked", follows=(*FILTERS, "page", "sort", "as")).split(";")
    at = [row for row, name in enumerate(names) if name in ticked]
    key = f"table-{hash((here.visit, order, *names))}"

    def clicked() -> None:
        selection = st.session_state[key].selection
        here.change("ticked", ";".join(names[row] for row in sorted(selection.rows)))
        for column in selection.columns:
            by = "position" if column in ("layer", "neuron") else column.replace("_", " ")
            here.change("sort", by if by in browse.ORDERS else order)
        for row, _ in selection.cells:
            address.go(view.neuron_link(*neurons[row][1:]))

    share = partial(st.column_config.ProgressColumn, min_value=0, max_value=1, format="%.2f", color="blue")
    figure = st.column_config.NumberColumn
    columns = {
        "layer": figure("Layer"),
        "neuron": figure(view.unit.title(), format="%d"),
        "label": st.column_config.TextColumn("Label", help=parts.explained("label"), width=330),
        "family": st.column_config.TextColumn("Family", help=parts.explained("family")),
        "strength": share("Strength", help=parts.explained("strength"), width=110),
        "explained": share("Explained", help=parts.explained("explained"), width=110),
        "contribution": figure("Contribution", help=parts.explained("contribution"), format="%.4f"),
        "effect": figure("Effect", help=parts.explained("effect"), format="%.4f"),
        "rank": figure("Rank", help=parts.explained("rank")),
        "direct_logit": figure("Direct logit", help=parts.explained("direct logit"), format="%.3f"),
    }
    parts.note("Click a row to open it, or a figure's heading to sort by it. Tick some for a bag.")
    st.dataframe(
        rows.frame().assign(label=[label_words(row) for row in rows])[list(columns)],
        column_config=columns,
        hide_index=True,
        height=560 if len(rows) > 15 else "content",
        placeholder="–",
        key=key,
        on_select=clicked,
        selection_mode=["multi-row", "single-cell", "single-column"],
        selection_default={"selection": {"rows": at}},
    )
    return {neurons[row]: rows[row]["heuristic"] for row in at}


def _bag(view: View, wanted: NeuronFilter, selected: dict[Neuron, str | None]) -> None:
    if selected:
        parts.note(f"From the {len(selected)} ticked {view.unit}s.")
        members: dict[Neuron, tuple[str, ...]] = {
            neuron: (label,) if label else () for neuron, label in selected.items()
        }
        saving.save_form(view, "ticked", lambda: Bag(view.run, members, f"a list of {view.unit}s"))
    else:
        parts.note(f"From the most relevant of the matching {view.unit}s.")
        saving.save_form(
            view,
            "filtered",
            lambda: browse.bag_of(view.catalog, wanted, st.session_state["limit"]),
            lambda: saving.limit_input("limit"),
        )
