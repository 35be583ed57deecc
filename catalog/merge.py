"""Joining catalogs. Runs, bags and experiments are matched by content, so a repeat adds nothing."""

import re
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from neuroncat.catalog.bags import bag_names, load_bag, save_bag
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store import file, paths
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.store.schema import tables_with
from neuroncat.catalog.writer import free_name, insert, mark_grids, write_run

# What can be added to a finished run, and the columns that identify each addition.
ADDITIONS = {
    "grids": "place, layer, neuron",
    "neuron_outputs": "layer, neuron",
    "paper_labels": "place, layer, neuron",
}


def merge(catalog: Catalog, *others: str | Path | Catalog) -> Rows:
    """Add the files' runs, bags and results. A name that is taken by something else gets a number."""
    paths.check_writable(catalog.path)
    sources = [Catalog(path) for path in others]
    for source in sources:
        source.runs()  # a bad file is refused before anything is merged
        if catalog.path.exists() and source.path.samefile(catalog.path):
            raise NeuroncatError(f"{source.path} is the catalog that is being merged into")
    file.create(catalog.path)
    report = Rows(columns=("file", "kind", "name", "stored_as", "added"))
    for source in sources:
        with source.session():
            report += [{"file": str(source.path)} | row for row in _merge_one(catalog, source)]
    return report


def _merge_one(catalog: Catalog, source: Catalog) -> list[Row]:
    report: list[Row] = []
    runs: dict[str, Run] = {}
    for run in source.runs():
        with catalog.session(write=True):
            twin = next((own for own in catalog.runs() if own.identity == run.identity), None)
            runs[run.run] = _top_up(catalog, twin, source, run) if twin else _copy_run(catalog, source, run)
        report.append({"kind": "run", "name": run.run, "stored_as": runs[run.run].run, "added": not twin})

    with catalog.session(write=True):
        names = {"run": {name: run.run for name, run in runs.items()}, "bag": {}}
        own_bags = [load_bag(catalog, name) for name in bag_names(catalog)]
        for name in bag_names(source):
            bag = load_bag(source, name)
            bag = replace(bag, run=runs[bag.run.run])
            namesakes = sorted(
                (own for own in own_bags if _stem(own.name) == _stem(name)), key=lambda own: own.name != name
            )
            same = next((own for own in namesakes if own.same_as(replace(bag, recipe=own.recipe))), None)
            names["bag"][name] = (same or save_bag(catalog, free_name(name, bag_names(catalog)), bag)).name
            report.append({"kind": "bag", "name": name, "stored_as": names["bag"][name], "added": not same})
        if theirs := _experiments(source):
            new = theirs - _experiments(catalog)
            _copy_experiments(catalog, source, sorted(new), names)
            report.append(
                {
                    "kind": "results",
                    "name": f"{len(new)} new of {len(theirs)}",
                    "stored_as": None,
                    "added": bool(new),
                }
            )
    return report


def _stem(name: str) -> str:
    """Without the numbers that earlier merges gave it."""
    return re.sub(r"(-\d+)+$", "", name)


def _copy_run(catalog: Catalog, source: Catalog, run: Run) -> Run:
    stored = write_run(catalog, run, {})
    with catalog.session(write=True) as connection:
        for name in tables_with("run"):
            if name not in ("runs", *tables_with("bag"), *tables_with("experiment")):
                insert(
                    connection,
                    name,
                    _arrow(source, f"FROM {name} WHERE run = $run", run=run.run),
                    run=stored.run,
                )
    return stored


def _top_up(catalog: Catalog, own: Run, source: Catalog, run: Run) -> Run:
    # Another machine's rounding can change the tokens that weights are on, and a grid is no use without them.
    names = ADDITIONS if _weighted(catalog, own) == _weighted(source, run) else ["paper_labels"]
    with catalog.session(write=True) as connection:
        for name in names:
            text = f"concat_ws(' ', {ADDITIONS[name]})"
            keys = f"SELECT DISTINCT {text} AS key FROM {name} WHERE run = $run"
            held = catalog.arrays(keys, run=own.run)["key"]
            query = f"FROM {name} WHERE run = $run AND {text} NOT IN (SELECT unnest($held::VARCHAR[]))"
            insert(connection, name, _arrow(source, query, run=run.run, held=held.tolist()), run=own.run)
        mark_grids(connection, own.run)
    return own


def _weighted(catalog: Catalog, run: Run) -> Rows:
    return catalog.sql(
        "SELECT token_id FROM tokens WHERE run = $run AND weight_index >= 0 ORDER BY weight_index",
        run=run.run,
    )


def _experiments(catalog: Catalog) -> set[str]:
    union = " UNION ".join(f"SELECT experiment FROM {name}" for name in tables_with("experiment"))
    return set(catalog.arrays(union)["experiment"])


def _copy_experiments(
    catalog: Catalog, source: Catalog, new: list[str], names: dict[str, dict[str, str]]
) -> None:
    with catalog.session(write=True) as connection:
        for name in tables_with("experiment"):
            rows = _arrow(
                source, f"FROM {name} WHERE experiment IN (SELECT unnest($new::VARCHAR[]))", new=new
            )
            for key in names.keys() & rows.column_names:
                renamed = pa.array([names[key].get(old) for old in rows[key].to_pylist()], pa.string())
                rows = rows.drop_columns(key).append_column(key, renamed)
            insert(connection, name, rows)


def _arrow(source: Catalog, query: str, **parameters: object) -> pa.Table:
    with source.session() as connection:
        return file.driver(connection).execute(query, parameters).to_arrow_table()
