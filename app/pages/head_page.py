"""Heads: which attention heads matter, and where they look."""

import numpy as np
import streamlit as st

from neuroncat.app import figures
from neuroncat.app.captions import number, percent
from neuroncat.app.pages import edge_parts, parts
from neuroncat.app.pages.parts import term
from neuroncat.app.pages.view import View
from neuroncat.catalog import survey


def show(view: View) -> None:
    with view.catalog.session():
        maps = survey.head_maps(view.catalog, view.place, view.run)
        leading = survey.leading_heads(view.catalog, view.place, view.run)
    parts.title(
        "Heads", f"Means over a sample of prompts, at the position that predicts the {view.place_name}."
    )
    if not leading:
        parts.notice("This run has no attention heads.")
        return
    edge_parts.of_chosen_head(view)
    attention = {measure: values for measure, values in maps.items() if measure.startswith("attention")}
    parts.section(
        "Which heads matter",
        *(term("Direct logit"), " is what a head writes straight to the right token. ", term("Effect")),
        " also counts what it feeds to later layers, and only what varies from prompt to prompt.",
    )
    _maps({measure: values for measure, values in maps.items() if measure not in attention})
    if attention:
        parts.section(
            "Where they attend",
            "The share of each head's attention that falls on those tokens of the problem.",
        )
        _maps(attention)
    edge_parts.of_heads(view)
    parts.section("The largest effects")
    parts.table(
        ["Head", ">Effect", ">Effect, held out", ">Direct logit", ">To a", ">To the operator", ">To b"],
        (
            [
                edge_parts.head_link(view, row["layer"], row["head"]),
                *(number(row[key], ".3f") for key in ("effect", "held_out_effect", "direct_logit")),
                *(percent(row[f"attention_to_{key}"]) for key in ("a", "operator", "b")),
            ]
            for row in leading
        ),
    )


def _maps(maps: dict[str, np.ndarray]) -> None:
    for column, (measure, values) in zip(st.columns(len(maps), gap="medium"), maps.items(), strict=True):
        with column:
            parts.chart(figures.heads(values, measure), measure.replace("_", " ").capitalize())
