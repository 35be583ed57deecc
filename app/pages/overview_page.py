"""Overview: which heuristics the model uses, how well it does, and how far to trust the labels."""

import streamlit as st

from neuroncat.app import figures
from neuroncat.app.captions import READING_COVERAGE, number, percent
from neuroncat.app.pages import account, cards, parts
from neuroncat.app.pages.parts import code, link, term
from neuroncat.app.pages.view import View
from neuroncat.catalog import dictionaries, summary, survey
from neuroncat.catalog.browsing import browse
from neuroncat.catalog.places import numbered_place
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.tasks.task import Task


def show(view: View) -> None:
    catalog, run, place = view.catalog, view.run, view.place
    parts.title(
        run.run,
        f"{run.model} on {cards.prompt_words(view, 'a', 'b')}",
        f" for {_operands(catalog.task(run))}, asked as ",
        code("…" * (len(run.template) > 300) + run.template[-300:]),
    )
    with catalog.session():
        coverage, layers = summary.coverage(catalog, run), dictionaries.fit_table(catalog, run)
        parts.facts(
            {
                "Accuracy": percent(run.accuracy),
                "Prompts": f"{run.prompts:,}",
                f"{view.unit.title()}s": dictionaries.unit_count(catalog, run),
                f"Top labelled, {view.place_name}": percent(coverage[place]["top_labelled"]),
                f"False-label rate, {view.place_name}": percent(coverage[place]["false_label_rate"]),
            }
        )
        for warning in summary.warnings(catalog, run):
            parts.notice(warning, kind="warning")
        account.show(view)
        parts.subject(run=run.run)
        _examples(view)

        parts.section("The whole run")
        left, right = st.columns([2, 3], gap="large")
        with left:
            cards.grid_chart(view, figures.accuracy(catalog, run, fold=view.fold), "Where it is right")
            if not view.fold:
                parts.note("Click a cell to see how the model got its answer.")
        if not catalog.left_out(run):
            with right:
                _families(view)

        parts.section("How far to trust the labels", READING_COVERAGE)
        shares = ("accuracy", "top_labelled", "median_explained", "false_label_rate")
        parts.table(
            [
                "Place",
                ">Prompts",
                ">Token accuracy",
                ">Top labelled",
                ">Median explained",
                ">False-label rate",
            ],
            (
                [
                    numbered_place(view.place_names, row["place"]),
                    f"{row['prompts']:,}",
                    *(percent(row[key]) for key in shares),
                ]
                for row in coverage
            ),
        )
        _dictionary(view, layers)
        _runs(view)


def _operands(task: Task) -> str:
    return f"a and b in {task.a}" if str(task.a) == str(task.b) else f"a in {task.a} and b in {task.b}"


def _families(view: View) -> None:
    drawn = figures.families(view.catalog, view.place, view.run)
    parts.chart(drawn, f"Heuristic families by layer, for the {view.place_name}")
    parts.note(
        "The ", term("top neurons"), ", by the ", term("family"), " of their ", term("primary"), " label."
    )


def _examples(view: View) -> None:
    parts.section(
        f"The clearest heuristic {view.unit}s",
        f"Each square is one {view.unit}'s activation on every prompt: a runs up, b runs across, red is positive, blue "
        "negative, and grey has no prompt. A heuristic shows as stripes or blocks. ",
        term("Strength"),
        " is how much of the picture the rule explains. These are the clearest of their kinds, so most are less tidy: ",
        link(view.link("neurons"), "browse them all"),
        ".",
    )
    if best := survey.best_examples(view.catalog, view.place, view.run):
        cards.gallery(view, browse.describe(view.catalog, view.run, best))
    else:
        parts.notice(f"No top {view.unit} at this place has a label, other than an echo.")


def _dictionary(view: View, rows: Rows) -> None:
    if rows:
        parts.section(
            "How well the dictionary fits",
            "A feature is alive if it fires on any of these prompts. Active is how many fire at once, on average. ",
            f"{dictionaries.splicing(view.catalog, view.run)}.",
        )
        parts.table(
            ["Layer", "Reads", ">Features", ">Alive", ">Active", ">Variance reconstructed"],
            (
                [
                    *(row["layer"], row["reads"], f"{row['features']:,}", f"{row['alive']:,}"),
                    *(number(row["active"], ",.1f"), percent(row["reconstructed"])),
                ]
                for row in rows
            ),
        )


def _runs(view: View) -> None:
    parts.section("Runs in this catalog")
    parts.table(
        ["Run", "Model", "Task", ">Operands", ">Prompts", ">Accuracy", ">False-label rate"],
        (
            [
                link(view.link("", run=run.run, place=0), run.run),
                *(run.model, run.operator, view.catalog.task(run).operands, f"{run.prompts:,}"),
                *(percent(run.accuracy), percent(run.false_label_rate)),
            ]
            for run in view.catalog.runs()
        ),
    )
