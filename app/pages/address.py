"""The address is the state: all that a page shows is a parameter of it, defaults included.

A *visit* begins when the browser opens an address: by a link, Back or a reload. From then on the session holds the
parameters, and browser.js copies them to the address bar. A control that the user moves is a step in the history,
and a default that a page fills in is not. Streamlit's own query parameters are only read, once a visit: writing
them makes a step of every default, and a second click can overtake the write and undo the first.
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

import streamlit as st

from neuroncat.catalog.errors import NeuroncatError

T = TypeVar("T")


class Control(NamedTuple):
    key: (
        str  # its widget's. Any other change of its value makes a new widget, so the browser cannot undo that
    )
    text: str


@dataclass
class Address:
    page: str
    visit: str | None  # browser.js numbers them
    values: dict[str, str]
    began: float = field(default_factory=time.time)
    steps: int = 0
    last_step: str | None = None  # the parameter that it changed
    destination: str | None = None
    follows: dict[str, Collection[str]] = field(default_factory=dict)
    controls: dict[str, Control] = field(default_factory=dict)

    def change(self, name: str, text: str) -> None:
        """Sets a parameter, and drops those that were chosen under its old value."""
        if self.values.get(name, "") == text:
            return
        for other in list(self.values):
            # Most mean nothing in another run.
            if name in self.follows.get(other, ("run",)):
                del self.values[other]
        self.values[name] = text
        self.steps, self.last_step = self.steps + 1, name

    def moved(self, to: Mapping[str, str]) -> dict[str, str]:
        """The parameters as they would be after these changes."""
        copy = deepcopy(self)
        for name, text in to.items():
            copy.change(name, text)
        return copy.values


def arrive(page: str) -> Address:
    """Call it first in each run of the script. It begins a visit, or else takes in the controls that have moved."""
    given, here = st.query_params.to_dict(), st.session_state.get("address")
    visit = given.pop("visit", None)
    if here is None or (here.page, here.visit) != (page, visit):
        here = st.session_state["address"] = Address(page, visit, given)
    # Not by callbacks: one is lost if the next click stops the script before it has run.
    for name, (key, shown) in list(here.controls.items()):
        if key in st.session_state and (text := _text(st.session_state[key])) != shown:
            here.change(name, text)
            here.controls[name] = Control(key, text)
    return here


def current() -> Address:
    return st.session_state["address"]


def go(link: str) -> None:
    """Opens one of the app's own links, from a callback or before a rerun."""
    current().destination = link


def parameter(name: str, default: str = "", follows: Collection[str] = ("run",)) -> str:
    """A parameter's text, which becomes `default` if it has none, and again when one that it `follows` changes."""
    here = current()
    here.follows[name] = follows
    text = here.values.setdefault(name, default)
    if not text and not default:
        del here.values[name]
    return text


def linked(
    draw: Callable[[T, str], object],
    name: str,
    default: T,
    read: Callable[[str], T],
    follows: Collection[str] = ("run",),
) -> T:
    """A control, drawn from its value and key, that is the parameter `name`. `read` raises ValueError for a bad one.

    Falling back on the default would show other numbers than a link's sender saw, so a bad one ends the page.
    """
    text, controls = parameter(name, _text(default), follows), current().controls
    try:
        value = default if text == _text(default) else read(text)
    except ValueError as error:
        raise NeuroncatError(f"this link asks for {name} {text!r}, which is not here") from error
    if name not in controls or controls[name].text != _text(value):
        controls[name] = Control(f"{name}-{uuid4().hex}", _text(value))
    draw(value, controls[name].key)
    return value


def text(
    label: str,
    name: str,
    default: str = "",
    follows: Collection[str] = ("run",),
    box: Callable[..., object] = st.text_input,
    **options: Any,
) -> str:
    return linked(lambda value, key: box(label, value, key=key, **options), name, default, str, follows)


def switch(label: str, name: str, follows: Collection[str] = ("run",), **options: Any) -> bool:
    def draw(value: bool, key: str) -> None:
        st.toggle(label, value, key=key, **options)

    return linked(draw, name, False, _among([False, True]), follows)


def choice(
    label: str,
    name: str,
    among: Sequence[T],
    default: T | None = None,
    follows: Collection[str] = ("run",),
    **options: Any,
) -> T:
    def draw(value: T, key: str) -> None:
        st.selectbox(label, among, among.index(value), key=key, **options)

    return linked(draw, name, among[0] if default is None else default, _among(among), follows)


def segments(
    label: str,
    name: str,
    among: Sequence[T],
    default: T | None = None,
    follows: Collection[str] = ("run",),
    **options: Any,
) -> T:
    """Only for the app's own words: segments are Markdown."""

    def draw(value: T, key: str) -> None:
        st.segmented_control(label, among, default=value, key=key, required=True, **options)

    return linked(draw, name, among[0] if default is None else default, _among(among), follows)


def choices(label: str, name: str, among: Sequence[T], **options: Any) -> list[T]:
    def draw(value: list[T], key: str) -> None:
        st.multiselect(label, among, value, key=key, **options)

    return linked(draw, name, [], _several(among))


def span(label: str, name: str, count: int) -> tuple[int, int]:
    """Both ends of a stretch of 0..count-1."""

    def read(given: str) -> tuple[int, int]:
        low, high = sorted(_several(range(count))(given))
        return low, high

    if count == 1:
        return 0, 0
    return linked(lambda ends, key: st.slider(label, 0, count - 1, ends, key=key), name, (0, count - 1), read)


def number(
    label: str,
    name: str,
    default: Any,
    ends: tuple[Any, Any],
    follows: Collection[str] = ("run",),
    box: Callable[..., object] = st.number_input,
    **options: Any,
) -> Any:
    """Of the type of `default`."""

    def read(given: str) -> Any:
        if not ends[0] <= (value := type(default)(given)) <= ends[1]:
            raise ValueError(given)
        return value

    return linked(
        lambda value, key: box(label, *ends, value, key=key, **options), name, default, read, follows
    )


def page_number(follows: Collection[str]) -> int:
    """Which page of a long list the address asks for, from 1."""
    given = parameter("page", "1", follows)
    return max(1, int(given)) if given.isdecimal() and len(given) < 9 else 1


def pager(total: int, size: int) -> None:
    """After `page_number`."""
    if (pages := -(-total // size)) > 1:
        follows = current().follows["page"]
        shown = min(page_number(follows), pages)
        linked(
            lambda at, key: st.pagination(pages, default=at, key=key), "page", shown, lambda _: shown, follows
        )


def _text(value: object) -> str:
    return (
        ";".join(map(str, value)) if isinstance(value, list | tuple) else "" if value is None else str(value)
    )


def _among(options: Sequence[T]) -> Callable[[str], T]:
    return lambda given: options[[str(option) for option in options].index(given)]


def _several(options: Sequence[T]) -> Callable[[str], list[T]]:
    return lambda given: [_among(options)(part) for part in given.split(";") if part]
