"""The script that Streamlit runs: the list of pages, the sidebar, and what every page needs first."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from shlex import quote
from typing import get_args
from urllib.parse import urlencode

import streamlit as st

from neuroncat.app.pages import (
    address,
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
from neuroncat.app.pages.terms import control_name
from neuroncat.app.pages.view import View, remembered
from neuroncat.catalog.errors import CatalogBusyError, NeuroncatError, naming_options
from neuroncat.catalog.places import place_names
from neuroncat.catalog.store.paths import DEFAULT_PATH, stamp
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import Run, for_unit
from neuroncat.catalog.studies.results import list_studies
from neuroncat.catalog.tasks.folds import Fold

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
SETTLING_SECONDS = 5  # a file that changed since then may still be on its way
LONG_NAME = 20  # the sidebar cuts off more characters than this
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
    here = address.arrive(current.url_path)
    if tell_browser(here, "first"):
        time.sleep(0.5)  # it is about to ask for another page, which ends this run
    with st.sidebar.container(gap="xxsmall"):
        st.html(parts.tag("div", "neuroncat", kind="brand"))
        unit = unit_of(Catalog(path), here)
        for page in pages:
            st.page_link(page, label=for_unit(page.title, unit), query_params=return_to(page.url_path, here))
    current.run()
    tell_browser(here, "last")


def tell_browser(here: address.Address, when: str) -> bool:
    """Hands browser.js the address, before the page and again with its defaults. True if it will now leave."""
    asked = st.session_state.get("browser-first", {}).get("asked")
    data = {
        "listens": when == "first",
        "visit": here.visit,
        "began": here.began,
        "turn": time.time(),
        "steps": here.steps,
        "query": urlencode(here.values, safe=":;"),
        "destination": here.destination,
        "answered": asked,
    }
    with st.container(key=f"hidden-{when}"):
        browser = st.components.v2.component("browser", js=(HERE / "browser.js").read_text(encoding="utf-8"))
        browser(key=f"browser-{when}", data=data, on_asked_change=lambda: None)
    leaving, st.session_state["answered"] = asked != st.session_state.get("answered"), asked
    return leaving or bool(here.destination)


def unit_of(catalog: Catalog, here: address.Address) -> str:
    """For the sidebar, which is drawn before the page has chosen its run, or said why it cannot."""
    with suppress(NeuroncatError):
        for run in remembered(Catalog.runs, catalog):
            if here.values.get("run", run.run) == run.run:
                return run.unit
    return "neuron"


def return_to(page: str, here: address.Address) -> dict[str, str]:
    """A sidebar link's parameters: another page as it was left, or this one afresh, in this run and place."""
    shared: dict[str, str] = {
        name: here.values[name] for name in ("run", "place", "fold") if name in here.values
    }
    left = st.session_state.get(f"left-{page}")
    return left.moved(shared) if left and page != here.page else shared


@naming_options(control_name)
def frame(show: Callable[[View], None], catalog: Catalog, read_only: bool) -> None:
    """Shows a page in the chosen run and place, or the one line that says why it cannot."""
    here, watcher = address.current(), st.container(key="hidden-watch")
    seen: object = stamp(catalog.path)
    parts.hide_folder_of(catalog.path if read_only else None)
    st.session_state.pop(f"left-{here.page}", None)
    parts.subject()
    runs = None
    try:
        if runs := remembered(Catalog.runs, catalog) if catalog.path.exists() else []:
            run, place = choose(catalog, runs)
            st.session_state["unit"] = run.unit
            parts.subject(run=run.run, place=place)
            if show is not overview_page.show and (lacking := remembered(Catalog.left_out, catalog, run)):
                parts.notice(lacking)
            show(View(catalog, run, place, read_only, choose_fold(catalog, run)))
        elif not catalog.path.exists() or not list_studies(catalog):
            welcome(catalog, read_only)
        elif show is sql_page.show:
            sql_page.console_of(catalog)
        else:
            study_page.stored(catalog, None)
            parts.note(
                "This catalog holds only results on pairs files. The other pages, but for SQL, need a run."
            )
        st.session_state[f"left-{here.page}"] = here
    except NeuroncatError as error:
        if isinstance(error, CatalogBusyError):
            parts.failure(error)
            seen = None
        elif runs is None and is_settling(catalog.path):
            parts.notice("The catalog is still being written. It will open here when it is complete.")
            seen = None
        else:
            parts.failure(error)
            way_out(here, runs or [])
    if not here.destination and (done := st.session_state.pop("confirmation", None)):
        parts.notice(done, kind="done")
    with watcher:
        watch(catalog, seen, time.monotonic())


def way_out(here: address.Address, runs: list[Run]) -> None:
    if runs:
        name = here.values.get("run")
        kept = {"run": name} if name in [run.run for run in runs] else {}
        parts.note(parts.link(f"./{here.page}?{urlencode(kept)}", "Open this page afresh"))


def is_settling(path: Path) -> bool:
    return path.exists() and abs(time.time() - path.stat().st_ctime) < SETTLING_SECONDS


@st.fragment(run_every=WATCH_SECONDS)
def watch(catalog: Catalog, seen: object, drawn: float) -> None:
    """Redraws when the file is not as it was `seen`: a run, a bag or a result has come or gone."""
    if stamp(catalog.path) != seen and time.monotonic() - drawn > WATCH_SECONDS / 2:
        st.rerun()


def choose(catalog: Catalog, runs: list[Run]) -> tuple[Run, int]:
    """The sidebar's run and place."""
    names = {run.run: f"{run.operator}: " * (len(run.run) > LONG_NAME) + run.run for run in runs}
    run = remembered(Catalog.run, catalog, address.parameter("run", runs[0].run))
    before = address.current().controls.get("place")
    with st.sidebar:
        address.choice(
            "Run", "run", list(names), follows=(), format_func=names.get, help=parts.explained("run")
        )
        parts.note(f"{run.operator} on {catalog.task(run).operands}")
        places, nearest = range(run.places), min(int(before.text) if before else 0, run.places - 1)
        if (given := address.parameter("place", str(nearest))) not in map(str, places):
            raise NeuroncatError(f"run {run.run} has places 0-{run.places - 1}, not {given!r}")
        place = address.segments("Place", "place", places, help=parts.explained("place"))
        parts.note(f"the {place_names(catalog, run)[place]}")
    return run, place


def choose_fold(catalog: Catalog, run: Run) -> Fold | None:
    if not catalog.task(run).sampled:
        return None
    folds: dict[str, Fold | None] = {"nothing": None} | {fold: fold for fold in get_args(Fold)}
    with st.sidebar:
        return folds[address.choice("Fold grids by", "fold", list(folds), help=parts.explained("fold"))]


def welcome(catalog: Catalog, read_only: bool) -> None:
    path = Path(catalog.path.name) if read_only else catalog.path
    state = "has no runs yet" if catalog.path.exists() else "does not exist yet"
    parts.title("Make a catalog", parts.code(path), f" {state}. This command sweeps a small model:")
    db = "" if path == DEFAULT_PATH else f" --db {quote(str(path))}"
    st.code(f"neuroncat ingest{db}", language="bash")
    parts.note("Leave this page open: the run appears here when it is done.")


if __name__ == "__main__":
    main(sys.argv[1], read_only=sys.argv[2] == "read-only")
