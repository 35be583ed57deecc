"""Errors: the prompts that the model gets wrong, the neurons that misfire on them, and what mends them."""

from functools import partial
from typing import Any

import streamlit as st
from markupsafe import Markup

from neuroncat.app import figures, study_figures
from neuroncat.app.captions import percent
from neuroncat.app.pages import address, cards, jobs, parts
from neuroncat.app.pages.parts import link
from neuroncat.app.pages.view import View, remembered
from neuroncat.catalog.browsing import browse
from neuroncat.catalog.store.rows import Row, printable
from neuroncat.catalog.studies import error_steps, misfires
from neuroncat.catalog.studies.results import Result, stored_results

GALLERY = 6


def show(view: View) -> None:
    catalog, run, place = view.catalog, view.run, view.place
    with catalog.session():
        parts.title(
            "Errors",
            f"Why the model gets the {view.place_name} wrong. A label says when a {view.unit} should fire,"
            f" so an error can often be traced to a {view.unit} that fires when it should not, or stays silent.",
        )
        stored = remembered(stored_results, catalog, run.run)
        left, right = st.columns([2, 3], gap="large")
        with left:
            cards.grid_chart(view, figures.errors(catalog, place, run, view.fold), "Where it is wrong")
        with right:
            wrong = misfires.wrong_tokens(catalog, run, place)
            parts.facts(
                {
                    "Wrong tokens": f"{wrong.sum():,} of {len(wrong):,}",
                    "Token accuracy": percent(1 - wrong.mean()),
                }
            )
            result = _chosen(
                view, {code: each for code, each in stored.items() if each.study.name == "errors"}
            )
        if result:
            _steps(view, result.tables["study_results"])


def _chosen(view: View, results: dict[str, Result]) -> Result | None:
    """The study to show, with its notes; or else the offer to run one."""
    if view.run.method == 1:
        parts.notice("neuroncat 0.2.0 made this run. To study its errors, ingest the model again.")
        return None
    if not results:
        parts.notice("This run's errors have not been studied yet.")
        jobs.offer_command(view, "Study the errors", "study errors", partial(_study, view))
        return None
    *earlier, code = results
    if earlier or address.parameter("study", code) != code:
        code = address.choice(
            "Study", "study", list(results), code, format_func=lambda code: printable(results[code].title)
        )
    for note in results[code].notes:
        parts.note(note)
    if others := [place for place in error_steps.places(results[code].rows) if place != view.place]:
        links = (
            link(view.link("errors", place=place, study=code), f"the {view.place_names[place]}")
            for place in others
        )
        parts.note("See also ", Markup(", ").join(links), ".")
    return results[code]


def _study(view: View, _: Any, subject: Any, progress: Any) -> None:
    from neuroncat.ingest.studies import study

    study(view.catalog, "errors", view.run, subject=subject, progress=progress)


def _steps(view: View, rows: list[Row]) -> None:
    for step in error_steps.steps(rows, view.place, view.unit):
        parts.section(step.question, step.reading)
        if step.drawn[0]["neuron"] is not None:
            worst = browse.neurons_in(step.drawn[:GALLERY])
            cards.gallery(view, browse.describe(view.catalog, view.run, worst))
        parts.table(
            [name.capitalize() for name in step.table.columns],
            (list(row.values()) for row in step.table),
            terms=False,
        )
        parts.chart(study_figures.error_step(step), step.drawn[0]["measure"].capitalize(), step.drawn)
