"""Heuristics: each rule with its prompts and its neurons."""

from dataclasses import replace

import streamlit as st
from markupsafe import Markup

from neuroncat.app import figures
from neuroncat.app.pages import cards, parts
from neuroncat.app.pages.gallery_page import heuristic_filter
from neuroncat.app.pages.terms import TERMS
from neuroncat.app.pages.view import View, remembered
from neuroncat.catalog import browse, carriers, survey
from neuroncat.catalog.store.rows import Rows

GALLERY = 12


def show(view: View) -> None:
    parts.title(
        "Heuristics",
        "A heuristic is a condition on a, b and the result. Those that carry the most come first:"
        " click one to see its prompts and neurons.",
    )
    with view.catalog.session():
        wanted = heuristic_filter(view)
        if rows := remembered(browse.find_heuristics, view.catalog, wanted):
            _table(rows, f"rules-{hash(wanted)}")
            parts.note(f"Heuristics that match at place {view.place}: {sum(row['rules'] for row in rows):,}")
        else:
            parts.notice("No heuristic matches at this place.")
        if chosen := st.query_params.get("heuristic", rows[0]["heuristic"] if rows else None):
            _rule(view, chosen, wanted.echoes)


def _table(rows: Rows, key: str) -> None:
    def open_clicked() -> None:
        for row, _ in st.session_state[key].selection.cells:
            st.query_params["heuristic"] = rows[row]["heuristic"]

    figure = st.column_config.NumberColumn
    columns = {
        "description": st.column_config.TextColumn("Heuristic", width=370),
        "family": st.column_config.TextColumn("Family", help=TERMS["family"], width=105),
        "rules": figure("Rules", help="Nearly equal rules share a line, and its figures.", width=55),
        "labels": figure(
            "Labels", help="How many labels are one of these rules.", format="localized", width=65
        ),
        "best": figure("Best strength", help=TERMS["strength"], format="%.2f", width=100),
        "contribution": figure("Contribution", help=TERMS["contribution"], format="%.3f", width=95),
        "measured": figure("Measured", help=TERMS["measured"], format="%.3f", width=80),
        "control": figure("Control", help=TERMS["control"], format="%.3f", width=70),
    }
    st.dataframe(
        rows.frame()[list(columns)],
        column_config=columns,
        hide_index=True,
        height=270,
        placeholder="–",
        key=key,
        on_select=open_clicked,
        selection_mode="single-cell",
    )


def _rule(view: View, heuristic: str, echoes: bool) -> None:
    reach = survey.reach(view.catalog, heuristic, view.run, view.place)
    wanted = browse.NeuronFilter(view.run, view.place, heuristic=heuristic, echoes=echoes)
    rows, total = remembered(browse.find_neurons, view.catalog, wanted, "contribution", GALLERY)
    drawn, _ = remembered(
        browse.find_neurons, view.catalog, replace(wanted, with_grid=True), "contribution", GALLERY
    )
    parts.section(f"When {reach.rule.describe(reach.prompts.task)}")
    left, right = st.columns([2, 3], gap="large")
    with left:
        parts.chart(figures.heuristic(reach, view.fold), "Its prompts", cell_link=cards.cell_link(view))
    with right:
        parts.facts(
            {
                "Prompts": f"{len(reach.prompts):,} of {(~reach.grid.missing).sum():,}",
                "Accuracy on them": parts.percent(reach.correct.mean() if len(reach.prompts) else None),
                f"Neurons at place {view.place}": f"{total:,}",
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
        "Its neurons",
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
