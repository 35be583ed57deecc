"""Commands that edit saved bags, and keep notes."""

from typing import Annotated, Literal

from typer import Argument, Option, Typer

from neuroncat.app.commands.bag_commands import bag
from neuroncat.app.commands.options import (
    DB,
    BagName,
    Db,
    Format,
    FormatOption,
    Place,
    RunOption,
    open_catalog,
    say,
    show_of_run,
)
from neuroncat.catalog.errors import NeuroncatError

commands = Typer()

Neurons = Annotated[list[str], Argument(help="Such as 31:12 30:7 (layer:neuron).")]
Text = Annotated[str | None, Argument(help="The new note; '' removes it. Without it, the note is shown.")]


@bag.command()
def add(name: BagName, neurons: Neurons, place: Place = 0, db: Db = DB) -> None:
    """Put more neurons at the end of a bag. Its earlier results stay, with the members that it had."""
    _edit("add", name, neurons, place, db)


@bag.command()
def remove(
    name: BagName,
    neurons: Neurons,
    place: Annotated[int | None, Option(help="Default: every place at which the bag has them.")] = None,
    db: Db = DB,
) -> None:
    """Take neurons out of a bag. Its earlier results stay, with the members that it had."""
    _edit("remove", name, neurons, place, db)


def _edit(how: Literal["add", "remove"], name: str, texts: list[str], place: int | None, db: Db) -> None:
    from neuroncat.catalog.bags import editing, load_bag
    from neuroncat.catalog.compose import parse_neurons

    catalog, neurons = open_catalog(db), parse_neurons(" ".join(texts), place or 0)
    with catalog.session(write=True):
        old, earlier = load_bag(catalog, name), editing.editions(catalog, name)
        if place is None:
            at_any_place = (
                [held for held in old.neurons if held[1:] == each[1:]] or [each] for each in neurons
            )
            neurons = [neuron for some in at_any_place for neuron in some]
        new = (editing.add_neurons if how == "add" else editing.remove_neurons)(catalog, old, neurons)
        made = editing.editions(catalog, name)[len(earlier) :]
    say(f"Bag {name} had {len(old):,} {old.run.unit}s, and now has {len(new):,}.")
    for row in made:
        say(f"Its earlier members and their results are kept as {row['bag']}.")


@bag.command()
def rename(name: BagName, new: Annotated[str, Argument(help="Its new name.")], db: Db = DB) -> None:
    """Give a bag another name. Its results follow it."""
    from neuroncat.catalog.bags.editing import rename_bag

    rename_bag(open_catalog(db), name, new)
    say(f"Renamed bag {name} to {new}.")


@bag.command("note")
def bag_note(name: BagName, text: Text = None, db: Db = DB) -> None:
    """Write or show a bag's note."""
    from neuroncat.catalog.bags import load_bag
    from neuroncat.catalog.bags.editing import set_bag_note
    from neuroncat.catalog.store.rows import printable

    if text is None:
        for line in load_bag(open_catalog(db), name).note.splitlines():
            print(printable(line))
    else:
        say(
            f"{'Saved' if set_bag_note(open_catalog(db), name, text).note else 'Removed'} the note of bag {name}."
        )


@commands.command()
def note(
    neuron: Annotated[str | None, Argument(help="Such as 31:12. Without it, all notes are listed.")] = None,
    text: Text = None,
    run: RunOption = None,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Write a note on a neuron, or show notes."""
    from neuroncat.catalog.compose import parse_neurons
    from neuroncat.catalog.neuron_notes import notes_of, set_note
    from neuroncat.catalog.store.rows import Rows

    catalog = open_catalog(db)
    named = [] if neuron is None else [each[1:] for each in parse_neurons(neuron)]
    if text is None:
        notes = [(*key, note) for key, note in notes_of(catalog, run).items() if key in named or not named]
        show_of_run(catalog, catalog.run(run), Rows.of(("layer", "neuron", "note"), notes), form)
        return
    if len(named) != 1:
        raise NeuroncatError("a note is on one neuron; for several, make a bag and use `neuroncat bag note`")
    [(layer, index)] = named
    set_note(catalog, layer, index, text, run)
    say(f"{'Saved' if text.strip() else 'Removed'} the note of L{layer} N{index}.")
