"""Neuron: its grid beside what its labels predict, and all else that the catalog knows of it."""

from typing import Any

import numpy as np
import streamlit as st

from neuroncat.app import figures
from neuroncat.app.captions import label_words, neuron_name, number, percent
from neuroncat.app.pages import address, bag_edits, cards, edge_parts, jobs, parts, saving
from neuroncat.app.pages.parts import code, link, term
from neuroncat.app.pages.view import View, remembered
from neuroncat.catalog import compose, neuron_notes, summary, survey
from neuroncat.catalog.bags import Neuron
from neuroncat.catalog.browsing import browse
from neuroncat.catalog.heuristics.vocabulary import PLAIN_VARIABLES
from neuroncat.catalog.places import numbered_place, place_names
from neuroncat.catalog.portrait import Portrait, answer_weights, elsewhere, portrait, tokens_written
from neuroncat.catalog.similar import similar
from neuroncat.catalog.tasks.task import Problems

MODULI = (*range(2, 14), 15, 20, 25, 50, 100)


def show(view: View) -> None:
    heading, finder, keeper, annotator = st.columns([5, 2.4, 2.1, 2.1], vertical_alignment="center")
    with view.catalog.session():
        with finder:
            chosen = _chosen(view)
        of = portrait(view.catalog, chosen.layer, chosen.neuron, view.place, view.run)
        parts.subject(run=view.run.run, place=view.place, neuron=neuron_name(*chosen[1:]))
        with heading:
            words = label_words(of.labels[0]) if of.labels else "No label"
            parts.title(neuron_name(*chosen[1:]), f"{words}, where it predicts the {view.place_name}.")
        if note := neuron_notes.notes_of(view.catalog, view.run).get(chosen[1:], ""):
            parts.notice(note, kind="info written")
        _facts(of)
        _grids(view, of)
        _labels(view, of)
        edge_parts.of_neuron(view, chosen.layer, chosen.neuron)
        _profiles(view, of)
        if of.grid:
            _extremes(view, of)
            _similar(view, of)
        _elsewhere(view, of)
    if not view.read_only:
        with annotator:
            bag_edits.edit_note(view, chosen, note)
        with keeper, st.popover("Add to a bag", icon=":material/shopping_bag:", width="stretch"):
            recipe = neuron_name(*chosen[1:])
            saving.save_form(
                view, "one", lambda: compose.of_neurons(view.catalog, [chosen], view.run, recipe)
            )


def _chosen(view: View) -> Neuron:
    default = ""
    if "neuron" not in address.current().values:
        best = remembered(survey.best_examples, view.catalog, view.place, view.run) or browse.neurons_in(
            browse.find_neurons(view.catalog, browse.NeuronFilter(view.run, view.place), limit=1)[0]
        )
        default = f"{best[0].layer}:{best[0].neuron}" if best else "0:0"
    typed = address.text(
        f"Go to {view.unit}",
        "neuron",
        default,
        follows=(),
        icon=":material/search:",
        label_visibility="collapsed",
    )
    return compose.parse_neuron(typed, view.place)


def _facts(of: Portrait) -> None:
    row = of.facts
    facts = {
        "Explained": percent(row["explained"]),
        "Written tokens": percent(row["forced_token_explained"]),
        "Effect": number(row["effect"]),
        "Rank": f"{row['rank']:,} of {of.run.neurons_per_layer:,}",
        "Direct logit": number(row["direct_logit"]),
        "Mean ± s.d.": f"{number(row['mean_activation'])} ± {number(row['std_activation'])}",
    }
    parts.facts(facts)
    if of.labels and of.labels[0]["is_echo"]:
        parts.notice(
            "Its only label is an ", term("echo"), ": it reads the answer written so far.", kind="warning"
        )


def _grids(view: View, of: Portrait) -> None:
    left, right = st.columns(2, gap="large")
    with st.container(horizontal=True, vertical_alignment="center", gap="medium"):
        centred = address.switch("Subtract the mean", "centred")
        parts.note(
            "Both grids share one colour scale. " * bool(of.grid),
            "Click a cell to open its prompt." * (not view.fold),
        )
    with right:
        cards.grid_chart(view, figures.predicted(of, centred, view.fold), "What its labels predict")
    with left:
        if of.grid:
            cards.grid_chart(view, figures.activation(of, centred, view.fold), "Measured activation")
        else:
            _recording(view, of)


def _recording(view: View, of: Portrait) -> None:
    place, layer, neuron = of.neuron
    parts.notice(
        "Only the ",
        term("top neurons"),
        " have a stored grid. Recording this one takes a sweep of the prompts.",
    )
    jobs.offer_command(
        view,
        "Record its grid",
        f"record {layer}:{neuron} --place {place}",
        lambda ingest, subject, progress: ingest.record(
            view.catalog, [of.neuron], view.run, subject=subject, progress=progress
        ),
    )


def _labels(view: View, of: Portrait) -> None:
    if not of.labels:
        fitted = summary.coverage(view.catalog, view.run)[view.place]["false_label_rate"] is not None
        parts.notice(
            f"No heuristic describes this {view.unit} on held-out prompts, so its prediction is flat."
            if fitted
            else "This place has too few prompts, so no labels were fitted."
        )
        return
    parts.table(
        ["Label", "SQL", "Family", ">Strength", ">Adds", ">Overlap", ">Contribution"],
        (
            [
                link(
                    view.link("heuristics", heuristic=label["heuristic"], echoes=label["is_echo"]),
                    label_words(label),
                ),
                *(code(rule.sql), label["family"]),
                *(percent(label[key]) for key in ("explained", "added", "overlap")),
                number(label["contribution"], ".2g"),
            ]
            for label, rule in zip(of.labels, of.rules, strict=True)
        ),
    )


def _profiles(view: View, of: Portrait) -> None:
    parts.section("What it reads and writes" if of.grid else "What its labels say it reads")
    for column, variable in zip(st.columns(3, gap="medium"), PLAIN_VARIABLES, strict=True):
        with column:
            parts.chart(figures.means(of, variable), f"Mean by {variable}")
    left, middle, right = st.columns(3, gap="medium")
    with left:
        above, (variable, modulus) = st.container(), of.natural_residue
        with st.container(horizontal=True):
            variables = list(dict.fromkeys([*PLAIN_VARIABLES, variable]))
            words: dict[str, Any] = {"follows": ("run", "place", "neuron"), "label_visibility": "collapsed"}
            variable = address.choice("Variable", "of", variables, variable, **words)
            words["format_func"] = "mod {}".format
            modulus = address.choice(
                "Modulus", "mod", sorted({*MODULI, *of.task.moduli, modulus}), modulus, **words
            )
        with above:
            parts.chart(figures.means(of, variable, modulus), "Mean by residue")
    if of.grid:
        with middle:
            parts.chart(figures.histogram(of), "Histogram")
    tokens, weights = answer_weights(view.catalog, of)
    if tokens:
        with right:
            parts.chart(figures.answer_weights(tokens, weights), "Weight on each answer")


def _extremes(view: View, of: Portrait) -> None:
    parts.section(
        "Strongest prompts and tokens",
        "Tokens are from the whole vocabulary. A weight is what a unit of activation adds to a token's logit, "
        "before the final norm's scale. A negative activation turns promoted into suppressed.",
    )
    columns = st.columns(4, gap="medium")
    for column, name, sign in zip(columns, ("Highest on", "Lowest on"), (1, -1), strict=False):
        with column:
            best = of.strongest(sign)
            problems = Problems(
                of.task, np.array([row["a"] for row in best]), np.array([row["b"] for row in best])
            )
            rows = zip(
                cards.prompt_links(view, problems), (number(row["activation"]) for row in best), strict=True
            )
            parts.table([name, ">Activation"], rows)
    for column, (side, tokens) in zip(columns[2:], tokens_written(view.catalog, of).items(), strict=False):
        with column:
            parts.table(
                [side.title(), ">Weight"], ([code(token), number(weight)] for token, weight in tokens[:8])
            )


def _similar(view: View, of: Portrait) -> None:
    if view.catalog.left_out(view.run):
        return
    found = remembered(similar, view.catalog, of.neuron.layer, of.neuron.neuron, view.place, view.run)[:6]
    if found:
        parts.section(
            f"Similar {view.unit}s",
            "By the correlation of their grids. A negative one is the same picture inverted.",
        )
        likeness = {Neuron(view.place, row["layer"], row["neuron"]): row["correlation"] for row in found}
        cards.gallery(
            view,
            browse.describe(view.catalog, view.run, list(likeness)),
            lambda row: f"correlation {number(likeness[browse.neurons_in([row])[0]], '+.2f')}",
        )


def _elsewhere(view: View, of: Portrait) -> None:
    if rows := elsewhere(view.catalog, of):
        parts.section("In other places and runs")
        names = {
            name: place_names(view.catalog, view.catalog.run(name)) for name in {row["run"] for row in rows}
        }
        parts.table(
            ["Run", "Task", "Place", "Label", ">Strength", ">Effect", ">Rank"],
            (
                [
                    *(row["run"], row["operator"], numbered_place(names[row["run"]], row["place"])),
                    link(
                        view.neuron_link(*of.neuron[1:], run=row["run"], place=row["place"]),
                        label_words(row),
                    ),
                    *(percent(row["strength"]), number(row["effect"]), f"{row['rank']:,}"),
                ]
                for row in rows
            ),
        )
