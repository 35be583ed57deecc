"""Changing the catalog from a page, and the form that saves neurons as a bag, wherever they were chosen."""

from collections.abc import Callable

import streamlit as st

from neuroncat.app.pages import address, parts
from neuroncat.app.pages.view import View, remembered
from neuroncat.catalog import bags, compose
from neuroncat.catalog.bags import Bag, editing
from neuroncat.catalog.errors import NeuroncatError


def attempt(change: Callable[[], tuple[str, str | None]]) -> None:
    """Makes a change, which gives its confirmation and the link to open, if any; or says why it cannot be made."""
    try:
        st.session_state["confirmation"], link = change()
    except NeuroncatError as error:
        parts.failure(error)
    else:
        if link:
            address.go(link)
        st.rerun()


def counted(count: int, view: View) -> str:
    return f"{count:,} {view.unit}{'s' * (count != 1)}"


def limit_input(key: str) -> int:
    return st.number_input("At most, the most important first", 1, 1_000_000, compose.DEFAULT_LIMIT, key=key)


def save_form(
    view: View, key: str, make: Callable[[], Bag], fields: Callable[[], object] | None = None
) -> None:
    """Call it outside a catalog session: saving needs the file to itself."""
    catalog, saved = view.catalog, remembered(bags.list_bags, view.catalog)
    with st.form(key, border=False):
        if fields:
            fields()
        name, existing = st.text_input("Bag name", key=f"{key}-name").strip(), None
        if of_run := [row["bag"] for row in saved if row["run"] == view.run.run]:
            label = "Or add to a bag"
            existing = st.selectbox(label, of_run, index=None, placeholder="None", key=f"{key}-existing")
        if not st.form_submit_button("Save bag", type="primary"):
            return

    def save() -> tuple[str, str]:
        if bool(name) == bool(existing):
            raise NeuroncatError("give a name for a new bag, or else choose one to add to")
        if name in [row["bag"] for row in saved]:
            raise NeuroncatError(f"there is a bag named {name!r}: pick another name, or add to it")
        bag = (
            editing.add_neurons(catalog, existing, make())
            if existing
            else bags.save_bag(catalog, name, make())
        )
        return f"Saved bag {bag.name}, with {counted(len(bag), view)}.", view.link("bags", bag=bag.name)

    attempt(save)
