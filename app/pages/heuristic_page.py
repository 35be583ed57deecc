"""Heuristics: each rule with its prompts and its neurons."""

from dataclasses import replace

import streamlit as st
from markupsafe import Markup

from neuroncat.app import figures
from neuroncat.app.captions import percent
from neuroncat.app.pages import address, cards, parts
from neuroncat.app.pages.gallery_page import FILTERS, heuristic_filter
from neuroncat.app.pages.view import View, remembered
from neuroncat.catalog import survey
from neuroncat.catalog.browsing import browse, carriers
from neuroncat.catalog.store.rows import Rows

GALLERY = 12


def show(view: View) -> None:
    parts.title(
        "Heuristics",
        "A heuristic is a condition on a, b and the result. Those that carry the most come first:"
        f" click one to see its prompts and {view.unit}s.",
    )
    with view.catalog.session():
        wanted = heuristic_filter(view)
        order = address.parameter("sort", follows=())
        rows = remembered(browse.find_heuristics, view.catalog, wanted)
        if order in rows.columns:
            rows = _sorted(rows, order)
        chosen = address.parameter("heuristic", rows[0]["heuristic"] if rows else "", follows=FILTERS)
        if rows:
            _table(rows, chosen)
            parts.note(
                f"Heuristics that match for the {view.place_name}: {sum(row['rules'] for row in rows):,}"
            )
        else:
            parts.notice("No heuristic matches at this place.")
        if chosen:
            _rule(view, chosen, wanted.echoes)


def _sorted(rows: Rows, column: str) -> Rows:
    """Words from A, figures from the largest, and blanks last."""
    known = [row for row in rows if row[column] is not None]
    known.sort(key=lambda row: row[column], reverse=not any(isinstance(row[column], str) for row in known))
    return Rows([*known, *(row for row in rows if row[column] is None)], rows.columns)


def _table(rows: Rows, chosen: str) -> None:
    here, texts = address.current(), [row["heuristic"] for row in rows]
    key = f"rules-{hash((here.visit, *texts))}"
    marked = [(row, "description") for row, text in enumerate(texts) if text == chosen]

    def clicked() -> None:
        selection = st.session_state[key].selection
        for row, _ in selection.cells:
            here.change("heuristic", texts[row])
        for column in selection.columns:
            here.change("sort", column)

    st.session_state[key] = {"selection": {"cells": marked}}
    figure = st.column_config.NumberColumn
    columns = {
        "description": st.column_config.TextColumn("Heuristic", width=370),
        "family": st.column_config.TextColumn("Family", help=parts.explained("family"), width=105),
        "rules": figure("Rules", help="Nearly equal rules share a line, and its figures.", width=55),
        "labels": figure(
            "Labels", help="How many labels are one of these rules.", format="localized", width=65
        ),
        "best": figure("Best strength", help=parts.explained("strength"), format="%.2f", width=100),
        "contribution": figure("Contribution", help=parts.explained("contribution"), format="%.3f", width=95),
        "measured": figure("Measured", help=parts.explained("measured"), format="%.3f", width=80),
        "control": figure("Control", help=parts.explained("control"), format="%.3f", width=70),
    }
    st.dataframe(
        rows.frame()[list(columns)],
        column_config=columns,
        hide_index=True,
        height=270,
        placeholder="–",
        key=key,
        on_select=clicked,
        selection_mode=["single-cell", "single-column"],
    )


def _rule(view: View, heuristic: str, echoes: bool) -> None:
    reach = survey.reach(view.catalog, heuristic, view.run, view.place)
    wanted = browse.NeuronFilter(view.run, view.place, heuristic=heuristic, echoes=echoes)
    rows, total = remembered(browse.find_neurons, view.catalog, wanted, "contribution", GALLERY)
    drawn, _ = remembered(
        browse.find_neurons, view.catalog, replace(wanted, with_grid=True), "contribution", GALLERY
    )
    parts.section(f"When {reach.rule.describe(reach.prompts.task)}")
    parts.subject(run=view.run.run, place=view.place, heuristic=heuristic)
    left, right = st.columns([2, 3], gap="large")
    with left:
        cards.grid_chart(view, figures.heuristic(reach, view.fold), "Its prompts")
    with right:
        parts.facts(
            {
                "Prompts": f"{len(reach.prompts):,} of {(~reach.grid.missing).sum():,}",
                "Accuracy on them": percent(reach.correct.mean() if len(reach.prompts) else None),
                f"{view.unit.title()}s, {view.place_name}": f"{total:,}",
            }
        )
        st.code(reach.rule.sql, language="sql", wrap_lines=True)
        if not echoes:
            _nearly_equal(view, heuristic)
        links = cards.prompt_links(view, reach.examples())
        parts.note("A sample of its prompts:")
        st.html(parts.tag("div", *links, kind="gallery"))
    everything = parts.link(view.link("neurons", heuristic=heuristic, echoes=echoes), f"Browse all {total:,}")
    parts.section(
        f"Its {view.unit}s",
        f"Those {'with a stored grid ' * bool(drawn)}in which it carries the most. ",
        everything,
        ".",
    )
    cards.gallery(view, drawn or rows)


def _nearly_equal(view: View, heuristic: str) -> None:
    if rows := carriers.nearly_equal(view.catalog, view.run, view.place, heuristic):
        links = (
            parts.link(view.link("heuristics", heuristic=row["heuristic"]), row["description"])
            for row in rows
        )
        parts.note("Nearly equal: ", Markup("; ").join(links), ".")
