"""The script that Streamlit runs: the list of pages, the sidebar, and what every page needs first."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from shlex import quote
from typing import get_args

import streamlit as st

from neuroncat.app.pages import (
    bag_page,
    error_page,
    gallery_page,
    head_page,
    heuristic_page,
    neuron_page,
    overview_page,
    parts,
    prompt_page,
    sql_page,
    study_page,
)
from neuroncat.app.pages.terms import TERMS, control_name
from neuroncat.app.pages.view import View, choice, remembered
from neuroncat.catalog.errors import NeuroncatError, naming_options
from neuroncat.catalog.folds import Fold
from neuroncat.catalog.store.paths import DEFAULT_PATH, stamp
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.studies.results import list_studies

# Each page's title, Material icon and function. Its address is its title in lower case.
PAGES: list[tuple[str, str, Callable[[View], None]]] = [
    ("Overview", "home", overview_page.show),
    ("Neurons", "grid_view", gallery_page.show),
    ("Neuron", "center_focus_strong", neuron_page.show),
    ("Heuristics", "rule", heuristic_page.show),
    ("Prompt", "calculate", prompt_page.show),
    ("Errors", "troubleshoot", error_page.show),
    ("Heads", "visibility", head_page.show),
    ("Bags", "shopping_bag", bag_page.show),
    ("Studies", "science", study_page.show),
    ("SQL", "terminal", sql_page.show),
]
HERE = Path(__file__).parent
WATCH_SECONDS = 2
ICON = "🧮"  # Streamlit would fetch a Material icon for the tab from Google


def main(path: str, read_only: bool) -> None:
    st.set_page_config(page_icon=ICON, layout="wide", initial_sidebar_state=230)
    pages = [
        st.Page(
            partial(frame, show, Catalog(path), read_only),
            title=title,
            icon=f":material/{icon}:",
            url_path=title.lower(),
            default=show is overview_page.show,
        )
        for title, icon, show in PAGES
    ]
    current = st.navigation(pages, position="hidden")
    st.html(HERE / "style.css")
    with st.container(key="hidden"):
        browser = st.components.v2.component("browser", js=(HERE / "browser.js").read_text(encoding="utf-8"))
        browser(key="browser", data=st.session_state.get("destination"))
    with st.sidebar.container(gap="xxsmall"):
        st.html(parts.tag("div", "neuroncat", kind="brand"))
        kept = {name: st.query_params[name] for name in ("run", "place", "fold") if name in st.query_params}
        for page in pages:
            st.page_link(page, query_params=kept)
    current.run()


@naming_options(control_name)
def frame(show: Callable[[View], None], catalog: Catalog, read_only: bool) -> None:
    """Shows a page in the chosen run and place, or the one line that says why it cannot."""
    try:
        with st.container(key="hidden-watch"):
            runs = runs_of(catalog)
            watch(catalog, stamp(catalog.path), runs)
        if runs:
            run, place = choose(catalog, runs)
            show(View(catalog, run, place, read_only, choose_fold(catalog, run)))
        elif catalog.path.exists() and list_studies(catalog):
            study_page.stored(catalog, None)
            parts.note("This catalog holds only results on pairs files. The other pages need a run.")
        else:
            welcome(catalog)
    except NeuroncatError as error:
        parts.failure(error)


def runs_of(catalog: Catalog) -> list[Run]:
    return remembered(Catalog.runs, catalog) if catalog.path.exists() else []


@st.fragment(run_every=WATCH_SECONDS)
def watch(catalog: Catalog, seen: object, runs: list[Run]) -> None:
    """Redraws when an ingest has added a run. The file is opened only after it has changed."""
    try:
        changed = stamp(catalog.path) != seen and runs_of(catalog) != runs
    except NeuroncatError:
        changed = True  # the page will say what is wrong
    if changed:
        st.rerun()


def choose(catalog: Catalog, runs: list[Run]) -> tuple[Run, int]:
    """The sidebar's run and place. They stay on offer when a link names one that is not here."""
    by_name = {run.run: run for run in runs}
    name, given = st.query_params.get("run", runs[0].run), st.query_params.get("place", "0")

    def move() -> None:
        run = by_name[st.session_state["run"]]
        place = min(st.session_state.get("place") or 0, run.places - 1)
        # Filters may mean nothing in another run, but a neuron is worth following there.
        kept = {key: value for key, value in st.query_params.items() if run.run == name or key == "neuron"}
        kept.pop("page", None)
        st.query_params.from_dict(kept | {"run": run.run, "place": str(place)})

    st.session_state["run"] = name if name in by_name else None
    st.sidebar.selectbox("Run", list(by_name), key="run", on_change=move, help=TERMS["run"])
    run = by_name.get(name) or catalog.run(name)
    places = {str(place): place for place in range(run.places)}
    st.session_state["place"] = places.get(given)
    st.sidebar.segmented_control(
        "Place", places.values(), key="place", on_change=move, required=True, help=TERMS["place"]
    )
    if given not in places:
        raise NeuroncatError(f"run {run.run} has places 0-{run.places - 1}, not {given!r}")
    return run, places[given]


def choose_fold(catalog: Catalog, run: Run) -> Fold | None:
    if not catalog.task(run).sampled:
        return None
    folds: dict[str, Fold | None] = {"nothing": None} | {fold: fold for fold in get_args(Fold)}
    with st.sidebar:
        return folds[choice("Fold grids by", "fold", list(folds), help=TERMS["fold"])]


def welcome(catalog: Catalog) -> None:
    state = "has no runs yet" if catalog.path.exists() else "does not exist yet"
    parts.title("Make a catalog", parts.code(catalog.path), f" {state}. This command sweeps a small model:")
    db = "" if catalog.path == DEFAULT_PATH else f" --db {quote(str(catalog.path))}"
    st.code(f"neuroncat ingest{db}", language="bash")
    parts.note("Leave this page open: the run appears here when it is done.")


if __name__ == "__main__":
    main(sys.argv[1], read_only=sys.argv[2] == "read-only")
