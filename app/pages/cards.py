"""Neurons, labels and prompts as pages show them: in words, as links, and as a gallery of grids."""

from collections.abc import Callable, Sequence
from textwrap import shorten
from urllib.parse import quote

import streamlit as st
from markupsafe import Markup
from plotly.graph_objects import Figure

from neuroncat.app.captions import label_words, neuron_name, strength_and_contribution
from neuroncat.app.pages.parts import chart, link, tag
from neuroncat.app.pages.view import View
from neuroncat.catalog.browsing.browse import grids_of, neurons_in
from neuroncat.catalog.neuron_notes import notes_of
from neuroncat.catalog.store.grids import Grid
from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.tasks.folds import folded
from neuroncat.catalog.tasks.task import Problems

FIRST_WRONG = "wrong"  # as the Prompt page's `token`: if the answer goes wrong, open where it does


def head_name(layer: int, head: int) -> str:
    return f"L{layer} head {head}"


def prompt_words(view: View, a: str, b: str) -> str:
    return view.catalog.task(view.run).ask(a, b)


def prompt_links(view: View, problems: Problems) -> list[Markup]:
    return [
        link(view.link("prompt", prompt=asked, token=FIRST_WRONG), f"{asked} = {answer}", kind="whole")
        for asked, answer in zip(problems.questions(), problems.answers(), strict=True)
    ]


def grid_chart(view: View, figure: Figure, heading: str) -> None:
    """A click on a cell opens its prompt, unless the grid is folded, and each cell is many."""
    asked = quote(prompt_words(view, "{y}", "{x}"), safe="{}")
    chart(
        figure,
        heading,
        cell_link=None if view.fold else f"{view.link('prompt', token=FIRST_WRONG)}&prompt={asked}",
    )


def picture(view: View, grid: Grid | None, alt: str) -> Markup:
    if grid:
        return tag("img", src=folded(grid, view.fold).thumbnail(), alt=alt, kind="picture")
    return tag("span", tag("span", "No stored grid", kind="quiet"), kind="picture")


def gallery(
    view: View, rows: Sequence[Row], footer: Callable[[Row], str] = strength_and_contribution
) -> None:
    """A card for each row of `browse.describe`, which opens its neuron."""
    neurons = neurons_in(rows)
    grids = grids_of(view.catalog, view.run, neurons)
    notes, cards = notes_of(view.catalog, view.run), []
    for neuron, row in zip(neurons, rows, strict=True):
        place, layer, index = neuron
        name = neuron_name(layer, index) + ("" if place == view.place else f", {view.place_names[place]}")
        drawn = picture(view, grids.get(neuron), f"The grid of {name}")
        words = tag("b", name), tag("span", label_words(row)), tag("span", footer(row), kind="quiet")
        note = tag("i", shorten(notes[layer, index], 80, placeholder="…")) if (layer, index) in notes else ""
        cards.append(link(view.neuron_link(layer, index, place=place), drawn, *words, note, kind="card"))
    st.html(tag("div", *cards, kind="gallery"))
