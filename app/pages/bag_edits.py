"""The controls that change a saved bag, and a neuron's note. Call them outside a catalog session."""

from functools import partial

import streamlit as st

from neuroncat.app.captions import neuron_name
from neuroncat.app.pages import parts
from neuroncat.app.pages.saving import attempt, counted
from neuroncat.app.pages.view import View
from neuroncat.catalog import bags, compose, neuron_notes
from neuroncat.catalog.bags import Bag, Neuron, editing
from neuroncat.catalog.places import numbered_place


def edit_bag(view: View, bag: Bag) -> None:
    with st.popover("Edit", icon=":material/edit:", key=_key("edit", bag)):
        with st.form(_key("describe", bag), border=False):
            name = st.text_input("Name", bag.name, key=_key("name", bag)).strip()
            note = st.text_area("Note", bag.note or "", key=_key("note", bag))
            if st.form_submit_button("Save name and note"):
                attempt(lambda: _describe(view, bag, name, note))
        if not bag.edited_into:
            _members(view, bag)


def delete_bag(view: View, bag: Bag) -> None:
    def delete() -> tuple[str, str]:
        bags.delete_bag(view.catalog, bag.name)
        return f"Deleted bag {bag.name}.", view.link("bags")

    with st.popover("Delete", icon=":material/delete:", key=_key("ask", bag)):
        if st.button("Delete this bag and its results", key=_key("delete", bag)):
            attempt(delete)


def edit_note(view: View, neuron: Neuron, note: str) -> None:
    key = f"note-{hash((view.run.identity, *neuron[1:], note))}"

    def save() -> tuple[str, None]:
        neuron_notes.set_note(view.catalog, neuron.layer, neuron.neuron, text, view.run)
        return f"{'Saved' if text.strip() else 'Removed'} the note on {neuron_name(*neuron[1:])}.", None

    with (
        st.popover("Note", icon=":material/edit_note:", width="stretch", key=key),
        st.form(f"{key}-form", border=False),
    ):
        text = st.text_area("Your note, shown at every place", note, key=f"{key}-text")
        if st.form_submit_button("Save note"):
            attempt(save)


def _describe(view: View, bag: Bag, name: str, note: str) -> tuple[str, str]:
    with view.catalog.session(write=True):
        saved = editing.set_bag_note(view.catalog, bag, note)
        if name != bag.name:
            editing.rename_bag(view.catalog, saved, name)
    done = f"Saved the note on bag {name}." if name == bag.name else f"Renamed bag {bag.name} to {name}."
    return done, view.link("bags", bag=name)


def _members(view: View, bag: Bag) -> None:
    def change() -> tuple[str, str]:
        neurons = compose.parse_neurons(typed, place)
        edited = (editing.add_neurons if add else editing.remove_neurons)(view.catalog, bag, neurons)
        done = f"{'Added' if add else 'Removed'} {counted(abs(len(edited) - len(bag)), view)}"
        return f"{done}: bag {bag.name} now has {len(edited):,}.", view.link("bags", bag=bag.name)

    with st.form(_key("members", bag), border=False):
        label = f"{view.unit.title()}s"
        typed = st.text_input(label, placeholder="31:12, L30 N7", key=_key("typed", bag))
        place = st.selectbox(
            "At place",
            range(bag.run.places),
            view.place,
            partial(numbered_place, view.place_names),
            key=_key("place", bag),
        )
        with st.container(horizontal=True):
            add, remove = st.form_submit_button("Add"), st.form_submit_button("Remove")
        parts.note("Results so far are kept, under an edition with today's members.")
        if add or remove:
            attempt(change)


def _key(name: str, bag: Bag) -> str:
    """A click on one bag's control is dropped if another bag, or another form of it, is shown by then."""
    return f"{name}-{hash((bag.name, bag.note, *bag.neurons))}"
