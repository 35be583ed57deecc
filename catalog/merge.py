"""Joining catalogs. Runs, bags and experiments are matched by content, so a repeat adds nothing."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from neuroncat.catalog.bags import Bag, bag_names, load_bag, save_bag
from neuroncat.catalog.bags.editing import save_edition
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.neuron_notes import add_notes, joined, notes_of
from neuroncat.catalog.store import file
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.store.schema import tables_with
from neuroncat.catalog.store.streams import GROUP_ROWS
from neuroncat.catalog.writer import (
    MAX_NAME,
    belongings,
    delete_run,
    experiments,
    free_name,
    insert,
    mark_grids,
    remove_everywhere,
    replaced_by,
    result_name,
    update,
    write_run,
)

GRIDS_AT_ONCE = 64  # a buffer of a whole run's would cost more to allocate than to fill
# What can be added to a finished run, and the columns that identify each addition.
ADDITIONS = {
    "grids": "place, layer, neuron",
    "neuron_outputs": "layer, neuron",
    "paper_labels": "place, layer, neuron",
}


def merge(catalog: Catalog, *others: str | Path | Catalog, overwrite: bool = False) -> Rows:
    """Add the files' runs, bags, notes and results. A name that is taken by something else gets a number.

    With `overwrite`, a run takes the place of an older one with its name or its settings, whose bags and results go
    with it, and a result takes the place of the same experiment's.
    """
    file.check_can_store(catalog.path)
    sources = [Catalog(path) for path in others]
    known = set[str]()
    for source in sources:  # a bad file is refused before anything is merged
        with source.session():
            runs, whole = source.runs(), _whole_runs(source)
        if catalog.path.exists() and source.path.samefile(catalog.path):
            raise NeuroncatError(f"{source.path} is the catalog that is being merged into")
        for run in runs:
            if run.run not in whole and run.identity not in known | _identities(catalog):
                raise NeuroncatError(
                    f"{source.path} holds only results of run {run.run}, which {catalog.path} lacks: add that run first"
                )
            known.add(run.identity)
    file.create(catalog.path)
    report = Rows(columns=("file", "kind", "name", "stored_as", "added"))
    for source in sources:
        with source.session():
            report += [{"file": str(source.path)} | row for row in _merge_one(catalog, source, overwrite)]
    return report


def _identities(catalog: Catalog) -> set[str]:
    return {run.identity for run in catalog.runs()} if catalog.path.exists() else set()


def _whole_runs(source: Catalog) -> set[str]:
    """A file of rescued results has no more of their run than its row of `runs`."""
    return set(source.arrays("SELECT run FROM tasks")["run"])


def _merge_one(catalog: Catalog, source: Catalog, overwrite: bool) -> Iterator[Row]:
    runs: dict[str, Run] = {}
    for run in source.runs():
        with catalog.session(write=True):
            for old in (
                replaced_by(run, catalog.runs()) if overwrite and run.run in _whole_runs(source) else ()
            ):
                if old.created < run.created:
                    yield _line("replaced", f"{old.run}, with {belongings(catalog, old)}", None, False)
                    delete_run(catalog, old.run)
            twin = next((ours for ours in catalog.runs() if ours.identity == run.identity), None)
            runs[run.run] = _top_up(catalog, twin, source, run) if twin else _copy_run(catalog, source, run)
        yield _line("run", run.run, runs[run.run].run, not twin)

    with catalog.session(write=True):
        bags: dict[str, Bag] = {}
        own_bags = [load_bag(catalog, name) for name in bag_names(catalog, editions=True)]
        theirs = (load_bag(source, name) for name in bag_names(source, editions=True))
        for bag in sorted(theirs, key=lambda bag: bag.edited_into is not None):
            bag, became = replace(bag, run=runs[bag.run.run]), bags.get(bag.edited_into or "")
            if same := _counterpart(catalog, bag, own_bags):
                bags[bag.name] = same
            elif became:
                bags[bag.name] = save_edition(catalog, bag, became)
            else:
                bags[bag.name] = save_bag(
                    catalog, free_name(bag.name, bag_names(catalog, editions=True)), bag
                )
            yield _line("bag", bag.name, bags[bag.name].name, not same)
        if stored := experiments(source):
            new = _copy_experiments(catalog, source, stored, runs, bags, overwrite)
            yield _line("results", f"{new} new of {len(stored)}", None, bool(new))


def _line(kind: str, name: str, stored_as: str | None, added: bool) -> Row:
    return {"kind": kind, "name": name, "stored_as": stored_as, "added": added}


def _counterpart(catalog: Catalog, bag: Bag, own_bags: list[Bag]) -> Bag | None:
    """The catalog's bag of a like name that has the same members. It takes in the other's note."""
    alike = [ours for ours in own_bags if _stem(ours.name) == _stem(bag.name) and ours.same_as(bag)]
    if not alike:
        return None
    same = min(alike, key=lambda ours: ours.name != bag.name)
    if bag.note:
        with catalog.session(write=True) as connection:
            note = joined(load_bag(catalog, same.name).note, bag.note)
            update(connection, "bags", {"note": note}, bag=same.name)
    return same


def _stem(name: str) -> str:
    """Without the numbers that merges and edits gave it, for which a long name was cut."""
    return re.sub(r"([-@]\d+)+$", "", name)[: MAX_NAME - 20]


def _copy_run(catalog: Catalog, source: Catalog, run: Run) -> Run:
    stored = write_run(catalog, run, {})
    with catalog.session(write=True) as connection:
        for name in tables_with("run"):
            if name not in ("runs", *tables_with("bag"), *tables_with("experiment")):
                with source.stream(
                    f"SELECT * EXCLUDE (run) FROM {name} WHERE run = $run", run=run.run
                ) as rows:
                    insert(
                        connection,
                        name,
                        rows.arrow(GRIDS_AT_ONCE if name == "grids" else GROUP_ROWS),
                        run=stored.run,
                    )
    return stored


def _top_up(catalog: Catalog, ours: Run, source: Catalog, run: Run) -> Run:
    # Another machine's rounding can change the tokens that weights are on, and a grid is no use without them.
    names = ADDITIONS if _weighted(catalog, ours) == _weighted(source, run) else ["paper_labels"]
    with catalog.session(write=True) as connection:
        for name in names:
            text = f"concat_ws(' ', {ADDITIONS[name]})"
            keys = f"SELECT DISTINCT {text} AS key FROM {name} WHERE run = $run"
            held = catalog.arrays(keys, run=ours.run)["key"]
            query = f"FROM {name} WHERE run = $run AND {text} NOT IN (SELECT unnest($held::VARCHAR[]))"
            insert(connection, name, source.arrow(query, run=run.run, held=held.tolist()), run=ours.run)
        mark_grids(connection, ours.run)
        add_notes(catalog, ours, notes_of(source, run))
    return ours


def _weighted(catalog: Catalog, run: Run) -> Rows:
    return catalog.sql(
        "SELECT token_id FROM tokens WHERE run = $run AND weight_index >= 0 ORDER BY weight_index",
        run=run.run,
    )


def _copy_experiments(
    catalog: Catalog,
    source: Catalog,
    theirs: Rows,
    runs: dict[str, Run],
    bags: dict[str, Bag],
    overwrite: bool,
) -> int:
    """Returns how many were stored."""
    held = {result_name(row["experiment"], row["bag"]): row["experiment"] for row in experiments(catalog)}
    names = {
        "run": {name: run.run for name, run in runs.items()},
        "bag": {name: bag.name for name, bag in bags.items()},
    }
    found = {result_name(row["experiment"], names["bag"].get(row["bag"])): row for row in theirs}
    names["experiment"] = new = {
        row["experiment"]: row["experiment"] if names["bag"].get(row["bag"]) == row["bag"] else key
        for key, row in found.items()
        if overwrite or key not in held
    }
    with catalog.session(write=True) as connection:
        for key in found.keys() & held.keys() if overwrite else ():
            remove_everywhere(connection, experiment=held[key])
        for name in tables_with("experiment"):
            query = f"FROM {name} WHERE experiment IN (SELECT unnest($new::VARCHAR[]))"
            rows = source.arrow(query, new=list(new))
            for key in names.keys() & rows.column_names:
                renamed = pa.array([names[key].get(old) for old in rows[key].to_pylist()], pa.string())
                rows = rows.drop_columns(key).append_column(key, renamed)
            insert(connection, name, rows)
    return len(new)
