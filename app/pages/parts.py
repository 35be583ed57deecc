"""The pieces that pages are made of. All text is escaped, unless it is already `Markup` from this module."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import plotly.graph_objects as go
import streamlit as st
from markupsafe import Markup

from neuroncat.app import plots
from neuroncat.app.markup import tag as tag
from neuroncat.app.pages.terms import TERMS
from neuroncat.catalog.store.rows import Rows, printable
from neuroncat.catalog.store.runs import for_unit


def link(address: str, *children: object, kind: str = "") -> Markup:
    return tag("a", *children, href=address, kind=f"link {kind}")


def code(text: object) -> Markup:
    return tag("code", printable(str(text)), kind="code")


def term(name: str) -> Markup:
    """The word, explained on hover if it is one of the app's terms."""
    meaning, words = TERMS.get(name.lower().partition(",")[0]), own_words(name)
    return tag("abbr", words, title=own_words(meaning), kind="term") if meaning else tag("span", words)


def explained(name: str) -> str:
    """A term's meaning, as the help of a control."""
    return own_words(TERMS[name])


def own_words(words: str) -> str:
    return for_unit(words, st.session_state.get("unit", "neuron"))


def title(words: object, *about: object) -> None:
    st.html(tag("header", tag("h1", words), tag("p", *about, kind="quiet"), kind="title"))


def section(words: object, *about: object) -> None:
    st.html(tag("header", tag("h2", words), tag("p", *about, kind="quiet") if about else "", kind="section"))


def note(*children: object) -> None:
    st.html(tag("p", *children, kind="quiet"))


def notice(*children: object, kind: str = "info") -> None:
    """A line that must be seen: kind is info, warning or error."""
    st.html(tag("p", *children, kind=f"notice {kind}", role="alert" if kind == "error" else "status"))


def failure(error: BaseException, kind: str = "error") -> None:
    """A `NeuroncatError` as one line, with any command in it set as code."""
    message = str(error)
    for folder in st.session_state.get("hidden folders", ()):
        message = message.replace(folder, "")
    pieces = printable(message).split("`")
    pieces[0] = pieces[0][:1].upper() + pieces[0][1:] if pieces[0].split(" ")[0].isalpha() else pieces[0]
    notice(*(code(piece) if at % 2 else piece for at, piece in enumerate(pieces)), kind=kind)


def hide_folder_of(path: Path | None) -> None:
    """From now on `failure` gives this file's name alone: visitors are not told where it is."""
    folders = (path.resolve().parent, path.parent) if path else ()
    st.session_state["hidden folders"] = [f"{folder}{os.sep}" for folder in folders if folder.name]


def facts(values: Mapping[str, object]) -> None:
    """A row of headline figures."""
    items = (tag("div", tag("dt", term(name)), tag("dd", value)) for name, value in values.items())
    st.html(tag("dl", *items, kind="facts"))


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], terms: bool = True) -> None:
    """A short table whose cells may be links. A column whose name starts with ">" is set to the right.

    Without `terms`, the columns' names mean something other than the app's terms, and get no explanation.
    """
    kinds = ["right" if column.startswith(">") else "" for column in columns]

    def line(name: str, cells: Iterable[object]) -> Markup:
        return tag("tr", *(tag(name, cell, kind=kind) for cell, kind in zip(cells, kinds, strict=True)))

    head = tag("thead", line("th", ((term if terms else str)(column.lstrip(">")) for column in columns)))
    st.html(tag("div", tag("table", head, tag("tbody", *(line("td", row) for row in rows))), kind="table"))


def subject(**about: object) -> None:
    """What the charts that follow are of, such as a run and a place. Their downloads say so."""
    st.session_state["subject"] = {name: value for name, value in about.items() if value is not None}


def file_name(*words: object) -> str:
    """Each word is cut short by itself, so that a long one leaves room for the others."""
    pieces = (re.sub(r"[^\w.]+", "-", str(word)).strip("-.").encode()[:60] for word in words)
    return "-".join(piece.decode(errors="ignore") for piece in pieces if piece) or "neuroncat"


def download(label: str, data: Any, name: str, **options: Any) -> None:
    """`data` is text, or a function that makes it when the button is pressed."""
    st.download_button(label, data, name, on_click="ignore", icon=":material/download:", **options)


def chart(figure: go.Figure, heading: str, rows: Rows | None = None, cell_link: str | None = None) -> None:
    """A figure under its heading, which is unique on the page, with downloads of it as SVG and its data as CSV.

    The data is what the figure draws, unless `rows` says more. A click on a cell opens `cell_link`, with the
    cell's coordinates in place of {x} and {y}.
    """
    name, about = re.sub(r"\W+", "-", heading.lower()).strip("-"), st.session_state["subject"]
    file = file_name(*(f"place {value}" if key == "place" else value for key, value in about.items()), name)
    caption = printable(", ".join(f"{key} {value}" for key, value in about.items()))
    meta = {"link": cell_link, "file": file, "title": plots.inert(heading), "about": plots.inert(caption)}

    def table() -> str:
        return Rows(about | row for row in (plots.data_of(figure) if rows is None else rows)).to_csv()

    with st.container(key=f"chart-{name}", gap=None):
        with st.container(horizontal=True, vertical_alignment="center", gap="xsmall", wrap=False):
            st.html(tag("h3", heading, kind="heading"), width="stretch")
            # browser.js answers this button: only the browser can draw a Plotly figure.
            st.button("SVG", key=f"svg-{name}", type="tertiary", icon=":material/download:")
            download("CSV", table, f"{file}.csv", key=f"csv-{name}", type="tertiary")
        config = {"modeBarButtons": [["resetScale2d"]], "displaylogo": False}
        key = f"{plots.shape_of(figure)}-{name}"  # style.css gives each shape its least width
        st.plotly_chart(figure.update_layout(meta=meta), key=key, config=config, alt=heading)
