"""Prompt: the heuristics adding up to the model's answer."""

from dataclasses import replace
from typing import Any, get_args

import streamlit as st

from neuroncat.app import figures
from neuroncat.app.captions import neuron_name, number
from neuroncat.app.pages import address, cards, jobs, parts, trace_part
from neuroncat.app.pages.parts import code, link, tag, term
from neuroncat.app.pages.view import View, remembered
from neuroncat.catalog import survey
from neuroncat.catalog.browsing import breakdown
from neuroncat.catalog.errors import NeedsModelError
from neuroncat.catalog.explain import Explanation, explain
from neuroncat.catalog.store.rows import Row


def show(view: View) -> None:
    catalog = view.catalog
    parts.title("Prompt", "Type a problem or click the grid, and see what added up to the model's answer.")
    with catalog.session():
        finder, verdict = st.columns([1, 3], gap="large", vertical_alignment="center")
        with finder:
            default = remembered(survey.sample_prompt, catalog, view.run)
            typed = address.text("Problem", "prompt", default, label_visibility="collapsed")
        if (run := survey.run_for(catalog, typed, view.run)) != view.run:
            address.current().values = {"run": run.run, "place": "0", "prompt": typed}
            st.rerun()
        try:
            explanation = remembered(explain, catalog, typed, run)
        except NeedsModelError as error:
            parts.failure(error, kind="info")
            explanation = jobs.offer(
                view,
                "Run the model on it",
                ("explain", typed),
                lambda ingest, subject, _: ingest.explain(catalog, typed, run, live=True, subject=subject),
            )
        if explanation:
            view = replace(view, place=_place(view, explanation))
            parts.subject(run=run.run, place=view.place, prompt=explanation.problem.questions()[0])
            with verdict:
                _verdict(view, explanation, typed)
        trace, beneath_trace = trace_part.show(view, typed), st.container()
        if explanation:
            _introduce(view, explanation)
            _sum(view, explanation)
            _neurons(view, explanation)
    if trace:
        with beneath_trace:
            trace_part.buttons(view, trace)


def _place(view: View, explanation: Explanation) -> int:
    """The place of the token to explain. It is the sidebar's, unless the answer is longer than any of the run's."""
    here, places = address.current(), range(len(explanation.tokens))
    wrong = [token.place for token in explanation.tokens if token.token != token.right_token]
    asked = address.parameter("token", follows=("run", "place", "prompt"))
    place = int(asked) if asked in map(str, places) else view.place
    if wrong and place not in wrong and (asked == cards.FIRST_WRONG or here.last_step == "prompt"):
        place = wrong[0]
    if place not in places:
        parts.notice(f"This answer is too short to have a place {place}, so its last token is shown.")
        here.values.pop("token", None)
        return 0
    if (nearest := min(place, view.run.places - 1)) != view.place:
        here.values |= {"place": str(nearest), "token": str(place)}
        here.last_step = None
        st.rerun()
    here.values["token"] = str(place)
    return place


def _verdict(view: View, explanation: Explanation, typed: str) -> None:
    problem, last = explanation.problem, view.run.places - 1
    tokens = (
        link(
            view.link("prompt", prompt=typed, place=min(token.place, last), token=token.place),
            token.right_token,
            kind="token"
            + " chosen" * (token.place == view.place)
            + " missed" * (token.token != token.right_token),
        )
        for token in explanation.tokens
    )
    said = (
        "The model is right."
        if explanation.correct
        else f"The model is wrong: it says {explanation.answer!r}."
    )
    with st.container(horizontal=True, vertical_alignment="center", gap="medium"):
        equation = problem.questions()[0], " = ", *tokens
        st.html(tag("p", *equation, kind="answer"), width="content")
        parts.note(
            tag("b", said), " Click a token of the answer to explain it." * (len(explanation.tokens) > 1)
        )


def _introduce(view: View, explanation: Explanation) -> None:
    token = explanation.at(view.place)
    right = token.token == token.right_token
    parts.section(
        tag("span", f"The {explanation.place_names[view.place]}: the model predicts ", code(token.token)),
        "Given the right tokens before it, it has a " if token is not explanation.tokens[0] else "It has a ",
        term("lead"),
        f" of {number(token.lead, '.2f')} over ",
        "the average answer token" if right else tag("span", "the right token, ", code(token.right_token)),
        f". Each {view.unit}{'' if explanation.live else ' with a stored grid'} counts once, under the first of its labels"
        " that is active here, and only by its direct path to the logits. The remainder is all else",
        "." if explanation.live else f": the other {view.unit}s, the attention heads and the embedding.",
    )


def _sum(view: View, explanation: Explanation) -> None:
    words: dict[str, Any] = {"format_func": "By {}".format, "label_visibility": "collapsed"}
    by = address.segments("Group by", "by", get_args(breakdown.GroupBy), **words)
    grouped = breakdown.break_down(view.catalog, explanation, view.place, by)
    wide, narrow = st.columns([3, 2], gap="large")
    with wide:
        parts.chart(figures.waterfall(grouped), "How the lead adds up")
    with narrow:
        grid = figures.accuracy(view.catalog, view.run, None if explanation.live else explanation.problem)
        in_run = replace(view, fold=None, place=min(view.place, view.run.places - 1))
        cards.grid_chart(in_run, grid, "Pick another prompt")
    if not explanation.live:
        votes = breakdown.votes(view.catalog, explanation, grouped)
        wide, narrow = st.columns([3, 2], gap="large")
        with wide:
            parts.chart(figures.votes(grouped, *votes), "What each group votes for")
        with narrow:
            parts.chart(figures.vote_totals(grouped, *votes), "Their votes together")


def _neurons(view: View, explanation: Explanation) -> None:
    shown = {"activation": ">Activation", "direct_logit": ">Direct logit", "lead": ">Lead"}
    shown |= {"total": ">Total effect"} if explanation.live else {}

    def cells(row: Row) -> list[object]:
        at, name = (row["layer"], row["index"]), row["part"].replace("neuron", view.unit)
        if row["part"] == "neuron":
            name = link(view.neuron_link(*at, place=min(view.place, view.run.places - 1)), neuron_name(*at))
        elif row["part"] == "head":
            name = cards.head_name(*at)
        labels = (
            tag("div", text, kind="faint" * text.startswith("["))
            for text in (row["labels"] or "").split("; ")
        )
        broken = (
            tag("b", f"Here the {view.unit} goes against its first label.") if row["breaks_label"] else ""
        )
        amounts = (number(row[key], ".2f") for key in shown)
        return [tag("span", name, kind="whole"), tag("div", *labels, broken), *amounts]

    parts.section("What raised and lowered it most", "A label in brackets is not active on this prompt.")
    rows = (cells(row) for row in explanation.rows(view.catalog) if row["place"] == view.place)
    parts.table(["Part", "Labels", *shown.values()], rows)
