"""What a page is looking at. The address holds all of it, so that every view has a link that reopens it."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from shlex import quote
from typing import Any, TypeVar
from urllib.parse import urlencode

import streamlit as st

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.folds import Fold
from neuroncat.catalog.store.paths import stamp
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import Run

T = TypeVar("T")


@dataclass(frozen=True)
class View:
    catalog: Catalog
    run: Run
    place: int
    read_only: bool
    fold: Fold | None = None

    def link(self, page: str, **parameters: object) -> str:
        """The address of a page, in this run and place unless the parameters name others."""
        here = {"run": self.run.run, "place": self.place} | ({"fold": self.fold} if self.fold else {})
        return f"./{page}?" + urlencode(here | parameters)

    def neuron_link(self, layer: int, neuron: int, **elsewhere: object) -> str:
        return self.link("neuron", neuron=f"{layer}:{neuron}", **elsewhere)

    def command(self, words: str) -> str:
        """A command on this run, to copy. Visitors are not told where the file is."""
        db = self.catalog.path.name if self.read_only else str(self.catalog.path)
        return f"neuroncat {words} --run {quote(self.run.run)} --db {quote(db)}"


def remembered(ask: Callable[..., T], catalog: Catalog, *arguments: Hashable) -> T:
    """`ask(catalog, *arguments)`, kept until the file changes. Callers share the answer, so they must not change it."""
    return _ask(stamp(catalog.path), ask, catalog, *arguments)


@lru_cache(maxsize=64)
def _ask(_stamp: Hashable, ask: Callable[..., Any], *arguments: Hashable) -> Any:
    return ask(*arguments)


def go(link: str) -> None:
    """Open one of the app's own links, from a callback or before a rerun. browser.js follows it, once."""
    st.session_state["destination"] = {"link": link, "turn": time.time()}


def linked(
    widget: Callable[..., Any], label: str, name: str, default: T, read: Callable[[str], T], **options: Any
) -> T:
    """A widget whose value is the address's parameter `name`. `read` raises ValueError for a bad one."""
    key = f"link-{name}"

    def write() -> None:
        value = st.session_state[key]
        given = ";".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        # With the run and place even if they are the defaults, which change as the catalog gains and loses runs.
        here = {
            other: str(st.session_state[other]) for other in ("run", "place") if other in st.session_state
        }
        kept = {other: text for other, text in st.query_params.items() if other != "page"}
        st.query_params.from_dict(here | kept | {name: given})

    try:
        value = read(st.query_params[name]) if name in st.query_params else default
    except ValueError as error:
        # Falling back on the default would show other numbers than the link's sender saw.
        raise NeuroncatError(
            f"this link asks for {name} {st.query_params[name]!r}, which is not here"
        ) from error
    st.session_state[key] = value
    widget(label, key=key, on_change=write, **options)
    return value


def text(label: str, name: str, default: str = "", **options: Any) -> str:
    return linked(st.text_input, label, name, default, str, **options)


def switch(label: str, name: str, **options: Any) -> bool:
    return linked(st.toggle, label, name, False, _among([False, True]), **options)


def choice(label: str, name: str, among: Sequence[T], default: T | None = None, **options: Any) -> T:
    first = among[0] if default is None else default
    return linked(st.selectbox, label, name, first, _among(among), options=among, **options)


def segments(label: str, name: str, among: Sequence[T], **options: Any) -> T:
    """Only for the app's own words: segments are Markdown."""
    options |= {"options": among, "required": True}
    return linked(st.segmented_control, label, name, among[0], _among(among), **options)


def choices(label: str, name: str, among: Sequence[T], **options: Any) -> list[T]:
    return linked(st.multiselect, label, name, [], _several(among), options=among, **options)


def span(label: str, name: str, count: int) -> tuple[int, int]:
    """Both ends of a stretch of 0..count-1."""

    def read(given: str) -> tuple[int, int]:
        low, high = sorted(_several(range(count))(given))
        return low, high

    if count == 1:
        return 0, 0
    return linked(st.slider, label, name, (0, count - 1), read, min_value=0, max_value=count - 1)


def share(label: str, name: str, **options: Any) -> float:
    def read(given: str) -> float:
        if not 0 <= float(given) <= 1:
            raise ValueError(given)
        return float(given)

    return linked(st.slider, label, name, 0.0, read, min_value=0.0, max_value=1.0, step=0.05, **options)


def page_number() -> int:
    """Which page of a long list the address asks for, from 1."""
    given = st.query_params.get("page", "")
    return max(1, int(given)) if given.isdecimal() and len(given) < 9 else 1


def pager(total: int, size: int) -> None:
    if (pages := -(-total // size)) > 1:
        number = min(page_number(), pages)
        linked(lambda _, **options: st.pagination(pages, **options), "", "page", number, lambda _: number)


def _among(options: Sequence[T]) -> Callable[[str], T]:
    return lambda given: options[[str(option) for option in options].index(given)]


def _several(options: Sequence[T]) -> Callable[[str], list[T]]:
    return lambda given: [_among(options)(part) for part in given.split(";") if part]
