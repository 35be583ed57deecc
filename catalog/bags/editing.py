"""Changing a saved bag.

Results are stored under a bag's name, and are true only of the members that it had. So an edit first moves them to an
*edition*: a copy of the bag as it was, named `threes@1`, `threes@2` and so on. It is a bag like any other, except that
it cannot be edited and is listed only under the bag that it became.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import count

from neuroncat.catalog import neuron_notes
from neuroncat.catalog.bags import (
    Bag,
    Neuron,
    bag_names,
    check_bag_name,
    list_bags,
    load_bag,
    save_bag,
    saved_bag,
    store_members,
)
from neuroncat.catalog.compose import combine, of_neurons
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.store.schema import tables_with
from neuroncat.catalog.writer import experiments, free_name, result_name, update

Members = Bag | Iterable[tuple[int, int, int]]  # another bag of the run, or some (place, layer, neuron)


def add_neurons(catalog: Catalog, bag: str | Bag, neurons: Members) -> Bag:
    """Put more neurons at the end of a saved bag. It keeps the prompts that it was made for."""
    with catalog.session(write=True):
        bag, more = _operands(catalog, bag, neurons)
        union = combine("union", [bag, more]).neurons
        if len(union) == len(bag):
            raise NeuroncatError(f"bag {bag.name!r} already has these {bag.run.unit}s")
        members = {neuron: bag.neurons.get(neuron, union[neuron]) for neuron in (*bag.neurons, *more.neurons)}
        neuron_notes.add_notes(catalog, bag.run, more.neuron_notes)
        return _edit(catalog, bag, members, f"plus {more.recipe}")


def remove_neurons(catalog: Catalog, bag: str | Bag, neurons: Members) -> Bag:
    """Take neurons out of a saved bag. Each that is listed must be in it; of another bag, at least one."""
    with catalog.session(write=True):
        bag, less = _operands(catalog, bag, neurons)
        rest = combine("difference", [bag, less]).neurons
        absent = [neuron for neuron in less.neurons if neuron not in bag.neurons]
        if absent and not isinstance(neurons, Bag):
            raise NeuroncatError(f"bag {bag.name!r} does not have {_in_words(absent)}")
        if len(rest) == len(bag):
            raise NeuroncatError(f"bag {bag.name!r} has none of these {bag.run.unit}s")
        if not rest:
            raise NeuroncatError(f"bag {bag.name!r} would be empty: delete it instead")
        return _edit(catalog, bag, rest, f"less {less.recipe}")


def rename_bag(catalog: Catalog, bag: str | Bag, name: str) -> Bag:
    """Its results and editions follow it. An edition that is renamed becomes a bag of its own."""
    with catalog.session(write=True):
        old = saved_bag(catalog, bag).name
        check_bag_name(catalog, name, None)
        _rename(catalog, old, name, None)
        for row in editions(catalog, old):
            _rename(catalog, row["bag"], _edition_name(catalog, name), name)
        return load_bag(catalog, name)


def set_bag_note(catalog: Catalog, bag: str | Bag, text: str) -> Bag:
    """Write a bag's note in place of its last. An empty text removes it."""
    with catalog.session(write=True) as connection:
        name = saved_bag(catalog, bag).name
        update(connection, "bags", {"note": neuron_notes.checked(text) or None}, bag=name)
        return load_bag(catalog, name)


def editions(catalog: Catalog, name: str) -> Rows:
    """The earlier forms of a bag that have results, the oldest first."""
    with catalog.session():
        measured = [row["bag"] for row in experiments(catalog)]
        earlier = [row for row in list_bags(catalog, editions=True) if row["edited_into"] == name]
    counted = Rows(row | {"results": measured.count(row["bag"])} for row in earlier)
    return counted.select("bag", "neurons", "results", "created", "recipe")


def save_edition(catalog: Catalog, bag: Bag, of: Bag) -> Bag:
    """Keep a bag as an earlier form of a saved one."""
    name = of.edited_into or of.name
    return save_bag(catalog, _edition_name(catalog, name), bag, edited_into=name)


def _operands(catalog: Catalog, bag: str | Bag, neurons: Members) -> tuple[Bag, Bag]:
    bag = saved_bag(catalog, bag)
    if bag.edited_into:
        raise NeuroncatError(
            f"bag {bag.name!r} is an earlier edition of {bag.edited_into!r}: rename it to make it a bag of its own"
        )
    if isinstance(neurons, Bag):
        return bag, neurons
    listed = list(map(Neuron.of, neurons))
    return bag, of_neurons(catalog, listed, bag.run, _in_words(listed))


def _in_words(neurons: list[Neuron]) -> str:
    shown = ", ".join(f"L{layer} N{neuron} at place {place}" for place, layer, neuron in neurons[:3])
    return shown + (f" and {len(neurons) - 3:,} more" if len(neurons) > 3 else "")


def _edit(catalog: Catalog, bag: Bag, neurons: dict[Neuron, tuple[str, ...]], how: str) -> Bag:
    with catalog.session(write=True) as connection:
        if any(row["bag"] == bag.name for row in experiments(catalog)):
            _move_results(catalog, bag.name, save_edition(catalog, bag, bag).name)
        store_members(connection, replace(bag, neurons=neurons))
        update(connection, "bags", {"recipe": f"{bag.recipe}; {how}"}, bag=bag.name)
        return load_bag(catalog, bag.name)


def _edition_name(catalog: Catalog, name: str) -> str:
    return free_name(name, bag_names(catalog, editions=True), (f"@{number}" for number in count(1)))


def _rename(catalog: Catalog, old: str, new: str, edited_into: str | None) -> None:
    with catalog.session(write=True) as connection:
        _move_results(catalog, old, new)
        for name in tables_with("bag"):
            update(connection, name, {"bag": new}, bag=old)
        update(connection, "bags", {"edited_into": edited_into}, bag=new)


def _move_results(catalog: Catalog, old: str, new: str) -> None:
    with catalog.session(write=True) as connection:
        for experiment in (row["experiment"] for row in experiments(catalog) if row["bag"] == old):
            moved = {"bag": new, "experiment": result_name(experiment, new)}
            for name in set(tables_with("bag")) & set(tables_with("experiment")):
                update(connection, name, moved, experiment=experiment)
