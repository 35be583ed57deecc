"""Bags: compose, inspect, download and ablate."""

from dataclasses import replace
from functools import partial
from typing import Any, get_args

import streamlit as st

from neuroncat.app import figures
from neuroncat.app.captions import READING_ABLATION, number, percent
from neuroncat.app.pages import address, bag_edits, cards, jobs, parts, saving
from neuroncat.app.pages.parts import code, link
from neuroncat.app.pages.view import View
from neuroncat.catalog import bags, compose
from neuroncat.catalog.bags import Bag, designs, editing
from neuroncat.catalog.browsing import browse
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.export import SUFFIXES, export
from neuroncat.catalog.store import console

GALLERY = 12
OF_BAG = ("bag",)  # what the page's other parameters follow
FORMATS = {"json": "JSON", "csv": "CSV", "neuronpedia": "Neuronpedia", "transformer-lens": "TransformerLens"}
# Each way to compose from text: its field's label, an example, its function, and the view that typed SQL reads.
WAYS = {
    "For some prompts": (
        "A condition, in words or in SQL on `prompts`",
        "ends in 3",
        compose.for_prompts,
        "prompts",
    ),
    "By label": ("A SQL condition on `neuron_labels`", "family = 'modulo'", compose.where, "neuron_labels"),
    "For one prompt": ("A problem", "36 + 59", compose.for_prompt, None),
}


def show(view: View) -> None:
    parts.title("Bags", f"A bag is a named set of {view.unit}s, to ablate here or to take to other tools.")
    names = bags.bag_names(view.catalog)
    if not view.read_only:
        with st.expander("New bag", expanded=not names, icon=":material/add:"):
            _compose(view, names)
    if not names:
        parts.notice("This catalog has no bags yet.")
        return
    if (asked := address.parameter("bag", names[-1], follows=())) not in names:
        bags.load_bag(view.catalog, asked)  # an earlier edition, or else it says which bags there are
        names = [*names, asked]
    chooser = st.container(horizontal=True, vertical_alignment="bottom")
    with view.catalog.session():
        with chooser:
            bag = bags.load_bag(view.catalog, address.choice("Bag", "bag", names, follows=()))
        view = replace(view, run=bag.run, place=next(iter(bag.neurons)).place)
        parts.subject(run=bag.run.run, bag=bag.name)
        done = designs.list_ablations(view.catalog, bag.name)
        left, right = st.columns([3, 2], gap="large")
        with right:
            cards.grid_chart(view, figures.coverage(view.catalog, bag, view.fold), "Coverage of the prompts")
        with left:
            parts.facts(
                {
                    f"{view.unit.title()}s": f"{len(bag):,}",
                    "Heuristics": f"{len(bag.heuristics):,}",
                    "Run": bag.run.run,
                }
            )
            if bag.note:
                parts.notice(bag.note, kind="info written")
            parts.note("Recipe: ", code(bag.recipe))
            _downloads(view, bag, any(row["run"] == bag.run.run for row in done))
        parts.section(
            f"Its {view.unit}s", "The most important first, each with the label that brought it in."
        )
        first = (address.page_number(OF_BAG) - 1) * GALLERY
        cards.gallery(
            view, browse.describe_members(view.catalog, bag, list(bag.neurons)[first : first + GALLERY])
        )
        address.pager(len(bag), GALLERY)
        parts.section("Ablation", READING_ABLATION)
        _editions(view, bag)
        _results(view, done)
    if not view.read_only:
        _ablate(view, bag)
        with chooser:
            bag_edits.edit_bag(view, bag)
            bag_edits.delete_bag(view, bag)


def _editions(view: View, bag: Bag) -> None:
    if bag.edited_into:
        today = link(view.link("bags", bag=bag.edited_into), bag.edited_into)
        parts.notice(
            "This is an earlier edition of ", today, ", kept for the results that were measured on it."
        )
    for row in editing.editions(view.catalog, bag.name):
        edition = link(view.link("bags", bag=row["bag"]), row["bag"])
        parts.note(f"Results from when it had {saving.counted(row['neurons'], view)}: ", edition, ".")


def _compose(view: View, names: list[str]) -> None:
    catalog, typed = view.catalog, st.session_state
    way = st.segmented_control(
        "Way",
        key="way",
        options=[*WAYS, "From bags"],
        default=next(iter(WAYS)),
        required=True,
        label_visibility="collapsed",
    )
    browsing = link(view.link("neurons"), f"filter or tick {view.unit}s")
    parts.note(
        f"In run {view.run.run}, for the {view.place_name}. " * (way in WAYS),
        "You can also ",
        browsing,
        " by eye.",
    )

    def fields() -> None:
        left, right = st.columns([3, 1.3])
        if way in WAYS:
            left.text_input(WAYS[way][0], placeholder=WAYS[way][1], key="text")
            with right:
                saving.limit_input("limit")
        else:
            left.multiselect("Bags, in order", names, key="sources")
            right.selectbox("Operation", ["union", "intersection", "difference"], key="operation")

    def make() -> Bag:
        if way not in WAYS:
            return compose.combine(
                typed["operation"], [bags.load_bag(catalog, name) for name in typed["sources"]]
            )
        _, example, choose, reads = WAYS[way]
        if not typed["text"].strip():
            raise NeuroncatError(f"say which {view.unit}s to take, such as `{example}`")
        if reads:
            console.try_condition(catalog, typed["text"], reads, view.run.run)
        return choose(catalog, typed["text"], view.run, view.place, typed["limit"])

    saving.save_form(view, "new", make, fields)


def _downloads(view: View, bag: Bag, ablated: bool) -> None:
    parts.section("Download", f"Lists of its {view.unit}s, or scripts that ablate it without neuroncat.")
    experiment = ablated and address.switch(
        "With the latest ablation's prompts, controls and accuracy", "experiment", OF_BAG
    )
    with st.container(horizontal=True, gap="xsmall"):
        for form, suffix in SUFFIXES.items():
            parts.download(
                FORMATS.get(form, form),
                partial(export, view.catalog, bag, form, experiment=experiment),
                parts.file_name(bag.run.run, "bag", bag.name, form * (suffix != f".{form}")) + suffix,
                disabled=experiment and form in ("csv", "neuronpedia"),
            )


def _results(view: View, done: list[dict[str, Any]]) -> None:
    if not done:
        parts.notice("This bag has not been ablated.")
        return
    wording = "{created:%Y-%m-%d %H:%M:%S} UTC: mode {mode} in {run}, on {matching}"
    words = {row["experiment"]: wording.format(**row) for row in done}
    chosen = address.choice("Result", "result", list(words), follows=OF_BAG, format_func=words.get)
    rows = designs.results(view.catalog, chosen)
    left, right = st.columns(2, gap="large")
    with left:
        parts.chart(figures.ablation(rows), "Accuracy after ablation", rows)
    with right:
        parts.table(
            ["Prompts", "Arm", ">Size", ">Before", ">After", ">95% interval", ">Logit change"],
            (
                [
                    *(f"{row['n']:,} {row['prompts']}", row["arm"].replace("_", " "), row["size"]),
                    *(percent(row["before"]), percent(row["after"]), f"{row['low']:.0%}–{row['high']:.0%}"),
                    number(row["logit_change"], "+.2f"),
                ]
                for row in rows
            ),
        )


def _ablate(view: View, bag: Bag) -> None:
    left, middle, beside, right = st.columns([4, 1.4, 1.2, 1.8])
    default = (
        "Default: the prompts that it was made for" if bag.target else "Default: where its labels are active"
    )
    with left:
        on = address.text(
            "Matching prompts", "on", "", OF_BAG, placeholder=default, help=parts.explained("condition")
        ).strip()
    with middle:
        mode = address.choice(
            "Mode", "mode", get_args(designs.Mode), follows=OF_BAG, help=parts.explained("mode")
        )
    value = None
    if mode in ("clamp", "scale"):
        with beside:
            value = address.number("Value", "value", 2.0, (-1e9, 1e9), OF_BAG, step=0.5)
    with right:
        sample = address.number("Prompts of each kind", "sample", designs.SAMPLE, (1, 100_000), OF_BAG)

    def work(ingest: Any, subject: Any, progress: Any) -> None:
        if on:
            console.try_condition(view.catalog, on, "prompts", bag.run.run)
        ingest.ablate(
            view.catalog,
            bag,
            on=on or None,
            mode=mode,
            value=value,
            sample=sample,
            subject=subject,
            progress=progress,
        )

    jobs.offer(view, "Ablate", ("ablate", bag.name, *bag.neurons), work, shown_by="result")
