"""The opening of the Overview: which heuristics carry each digit, and whether the labels are enough."""

import streamlit as st
from markupsafe import Markup

from neuroncat.app import study_figures
from neuroncat.app.captions import READING_GRIDS, READING_REPLAY, measurement, neuron_name, number, percent
from neuroncat.app.pages import cards, jobs, parts
from neuroncat.app.pages.parts import link, tag, term
from neuroncat.app.pages.view import View, remembered
from neuroncat.catalog import usage
from neuroncat.catalog.browsing import carriers
from neuroncat.catalog.browsing.carriers import Carrier
from neuroncat.catalog.compare import twins
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.places import numbered_place
from neuroncat.catalog.store.runs import Run


def show(view: View) -> None:
    try:
        usage.check_contributions(view.run)
    except NeuroncatError as error:
        parts.failure(error, kind="info")
        return
    if not (places := remembered(usage.open_places, view.catalog, view.run)):
        return
    parts.section(
        "Which heuristics does the model use?",
        f"Many {view.unit}s follow a simple rule, a heuristic, but only some rules move the answer. A rule's ",
        term("contribution"),
        f" is how far its {view.unit}s lift the right token, in logits, and it is ",
        term("measured"),
        " by taking the rule out of them. ",
        term("Replay"),
        f" asks whether the rules are enough: it replaces every {view.unit} by what its labels predict.",
    )
    replays = {place: usage.replay_at(view.catalog, view.run, place) for place in places}
    for place, name in places.items():
        left, right = st.columns(2, gap="large")
        with left:
            _carriers(view, place, name)
        with right:
            parts.subject(run=view.run.run, place=place)
            if rows := replays[place]:
                parts.chart(study_figures.replay(rows, view.unit), f"Replay of {name}")
            elif place == min(at for at in places if not replays[at]):
                _offer_replay(view)
    parts.note(f"{READING_GRIDS} {READING_REPLAY}")
    if other := twins.twin(view.catalog, view.run):
        _beside_twin(view, other)


def _beside_twin(view: View, other: Run) -> None:
    runs = (other, view.run) if view.run.untrained else (view.run, other)
    parts.section(
        "Beside an untrained twin",
        f"The twin has the same architecture and random weights. Its {view.unit}s get labels too."
        " What tells the two apart is the lead that the ten leading heuristics carry on held-out prompts,"
        " and the accuracy under replay.",
    )
    parts.table(
        ["Place", "Run", ">Token accuracy", ">Top labelled", ">Median explained", ">Contribution", ">Replay"],
        (
            [
                numbered_place(view.place_names, row["place"]),
                link(view.link("", run=row["run"], place=row["place"]), row["run"]),
                *(percent(row[key]) for key in ("accuracy", "top_labelled", "median_explained")),
                number(row["contribution"], "z.2f"),
                percent(row["replay"]),
            ]
            for row in twins.use_of_labels(view.catalog, runs)
        ),
    )


def _carriers(view: View, place: int, name: str) -> None:
    found = remembered(carriers.leading, view.catalog, view.run, place)
    more = link(view.link("heuristics", place=place), "See all")
    heading = tag("h3", f"What carries {name}", kind="heading")
    key = tag("p", f"Each rule's prompts, in red, and its leading {view.unit}. ", more, kind="quiet")
    nothing = tag("p", "No heuristic carries any of the lead.")
    st.html(
        tag("div", heading, key, *([_carrier(view, each) for each in found] or [nothing]), kind="carriers")
    )


def _carrier(view: View, carrier: Carrier) -> Markup:
    row, place = carrier.row, carrier.row["place"]
    address = view.link("heuristics", place=place, heuristic=row["heuristic"])
    prompts = link(address, cards.picture(view, carrier.prompts, "The rule's prompts"), kind="card")
    neuron = cards.picture(view, None, "")
    if carrier.neuron:
        name, opened = (
            neuron_name(*carrier.neuron[1:]),
            view.neuron_link(*carrier.neuron[1:], place=place),
        )
        neuron = link(opened, cards.picture(view, carrier.grid, f"The grid of {name}"), kind="card")
    figures = [f"contribution {number(row['contribution'], 'z.2f')}, over {row['labels']:,} labels"]
    if row["measured"] is not None:
        figures.append(parts.own_words(measurement(row, view.unit)))
    words = tag(
        "div",
        link(address, tag("b", f"When {row['description']}")),
        *(tag("p", line, kind="quiet") for line in figures),
    )
    return tag("div", prompts, neuron, words, kind="carrier")


def _offer_replay(view: View) -> None:
    parts.notice("The labels have not been replayed here yet.")
    jobs.offer_command(
        view,
        "Replay the labels",
        "replay",
        lambda ingest, subject, progress: ingest.replay(
            view.catalog, run=view.run, subject=subject, progress=progress
        ),
    )
