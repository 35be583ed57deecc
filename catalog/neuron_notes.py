"""Users' notes on neurons. A note belongs to one run's neuron, at every place."""

from collections.abc import Mapping

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.writer import insert, remove

MAX_NOTE = 10_000
Notes = Mapping[tuple[int, int], str]  # by (layer, neuron)


def notes_of(catalog: Catalog, run: RunName = None) -> dict[tuple[int, int], str]:
    """A run's notes, by (layer, neuron)."""
    rows = catalog.sql("FROM neuron_notes WHERE run = $run ORDER BY layer, neuron", run=catalog.run(run).run)
    return {(row["layer"], row["neuron"]): row["note"] for row in rows}


def set_note(catalog: Catalog, layer: int, neuron: int, text: str, run: RunName = None) -> None:
    """Write a neuron's note in place of its last. An empty text removes it."""
    with catalog.session(write=True):
        catalog.check_neuron(run := catalog.run(run), layer, neuron)
        _store(catalog, run, notes_of(catalog, run) | {(layer, neuron): checked(text)})


def add_notes(catalog: Catalog, run: Run, notes: Notes) -> None:
    """Where a neuron has another note already, it keeps both."""
    if notes:
        with catalog.session(write=True):
            held = notes_of(catalog, run)
            _store(catalog, run, held | {key: joined(held.get(key, ""), text) for key, text in notes.items()})


def checked(text: str) -> str:
    """A note as it is stored."""
    if len(text) > MAX_NOTE:
        raise NeuroncatError(f"a note holds {MAX_NOTE:,} characters at most, and this has {len(text):,}")
    return "\n".join(text.encode(errors="replace").decode().strip().splitlines())


def joined(first: str, second: str) -> str:
    """The first note, and then the lines that only the second has. Joining them again adds nothing."""
    lines = first.splitlines()
    return "\n".join(lines + [line for line in second.splitlines() if line not in lines]).strip()


def _store(catalog: Catalog, run: Run, notes: Notes) -> None:
    rows = [
        {"layer": layer, "neuron": neuron, "note": text} for (layer, neuron), text in notes.items() if text
    ]
    with catalog.session(write=True) as connection:
        remove(connection, "neuron_notes", run=run.run)
        insert(connection, "neuron_notes", rows, run=run.run)
