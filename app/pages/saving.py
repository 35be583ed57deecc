"""The form that saves neurons as a bag, wherever they were chosen."""

from collections.abc import Callable

import streamlit as st

from neuroncat.app.pages import address, parts
from neuroncat.app.pages.view import View, remembered
from neuroncat.catalog import bags, browse, compose
from neuroncat.catalog.bags import Bag
from neuroncat.catalog.errors import NeuroncatError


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
        if own := [row["bag"] for row in saved if row["run"] == view.run.run]:
            label = "Or add to a bag, which drops its results"
            existing = st.selectbox(label, own, index=None, placeholder="None", key=f"{key}-existing")
        if not st.form_submit_button("Save bag", type="primary"):
            return
    try:
        if bool(name) == bool(existing):
            raise NeuroncatError("give a name for a new bag, or else choose one to add to")
        if name in [row["bag"] for row in saved]:
            raise NeuroncatError(f"there is a bag named {name!r}: pick another name, or add to it")
        bag = browse.extended(bags.load_bag(catalog, existing), make()) if existing else make()
        bag = bags.save_bag(catalog, existing or name, bag, overwrite=bool(existing))
    except NeuroncatError as error:
        parts.failure(error)
    else:
        address.go(view.link("bags", bag=bag.name))
        st.rerun()
