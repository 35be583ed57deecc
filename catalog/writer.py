"""Writing to the catalog. Each function is one transaction, so its rows appear whole or not at all."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sized
from dataclasses import asdict, replace
from itertools import count
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, column, delete, table

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store import file
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.runs import Run, identity_of
from neuroncat.catalog.store.schema import tables_with

if TYPE_CHECKING:
    import pyarrow as pa

MAX_NAME = 200
# For each kind of result, a table in which every one has a row.
RESULT_KINDS = {
    "ablations": "ablation",
    "steering_results": "steering",
    "replay_results": "replay",
    "studies": "study",
    "traces": "trace",
}
Tables = Mapping[str, "pa.Table | list[Row]"]


def write_run(catalog: Catalog, run: Run, tables: Tables, overwrite: bool = False) -> Run:
    """Store a run under its name, numbered if that is taken, and return it as stored.

    A run with the same identity stays as it is. With `overwrite`, it and any run of this name give way.
    """
    file.create(catalog.path)
    with catalog.session(write=True) as connection:
        runs = catalog.runs()
        if not overwrite and (same := [old for old in runs if old.identity == run.identity]):
            return same[0]
        for old in replaced_by(run, runs) if overwrite else ():
            delete_run(catalog, old.run)
        run = replace(run, run=free_name(run.run, {old.run for old in catalog.runs()}))
        insert(connection, "runs", [asdict(run)])
        for name, rows in tables.items():
            for part in _top_first(rows) if name == "stored_labels" else [rows]:
                insert(connection, name, part, run=run.run)
    return run


def _top_first(labels: "pa.Table | list[Row]") -> list[Any]:
    """Most views read only the top neurons' labels. Stored together, they let DuckDB skip the others unread.

    It does so for a bound or a join on `rank`, and for `is_top = true`, but not for a bare `is_top`.
    """
    import pyarrow.compute as pc

    if isinstance(labels, list):
        return [labels]
    return [labels.filter(pc.field("is_top") == is_top) for is_top in (True, False)]


def replaced_by(run: Run, runs: Iterable[Run]) -> list[Run]:
    """Those that give way when this one is written with `overwrite`."""
    return [old for old in runs if old.identity == run.identity or old.run == run.run]


def belongings(catalog: Catalog, run: Run) -> str:
    """What would go with a run, in words, such as "2 bags (odd, even), 1 ablation, 3 neuron notes"."""
    with catalog.session():
        bags = catalog.sql("FROM bags WHERE run = $run ORDER BY created, bag", run=run.run)
        names, shown = {row["bag"] for row in bags}, [row["bag"] for row in bags if not row["edited_into"]]
        results = [row for row in experiments(catalog) if row["run"] == run.run or row["bag"] in names]
        notes = catalog.sql("SELECT layer FROM neuron_notes WHERE run = $run", run=run.run)
    kinds = Counter(row["kind"] for row in results)
    counts = {"bag": len(shown), **kinds, "neuron note": len(notes)}
    parts = [
        f"{number:,} {kind if number == 1 else 'studies' if kind == 'study' else kind + 's'}"
        + (f" ({', '.join(shown)})" if kind == "bag" else "")
        for kind, number in counts.items()
        if number
    ]
    return ", ".join(parts) or "no bags or results"


def experiments(catalog: Catalog) -> Rows:
    """Every stored result, with its kind, and its run and bag if it has them."""
    each = (
        f"SELECT experiment, '{kind}' AS kind, run, {'bag' if name in tables_with('bag') else 'NULL'} AS bag FROM {name}"
        for name, kind in RESULT_KINDS.items()
        if name in tables_with("experiment")
    )
    return catalog.sql(" UNION ".join(each) + " ORDER BY kind, experiment")


def result_name(experiment: str, bag: str | None) -> str:
    """What an experiment is called under a bag's name, so that two bags can each have the same result."""
    return experiment.partition("-")[0] + (f"-{identity_of({'bag': bag})[:8]}" if bag else "")


def delete_run(catalog: Catalog, name: str) -> None:
    """Remove a run with its bags and results."""
    with catalog.session(write=True) as connection:
        run = catalog.run(name)
        for row in catalog.sql("SELECT bag FROM bags WHERE run = $run", run=run.run):
            remove_everywhere(connection, bag=row["bag"])
        remove_everywhere(connection, run=run.run)


def write_experiment(catalog: Catalog, experiment: str, tables: Tables, **shared: Any) -> None:
    """Store an experiment's rows in place of its earlier ones. Each keyword is a column that all share."""
    with catalog.session(write=True) as connection:
        remove_everywhere(connection, experiment=experiment)
        for name, rows in tables.items():
            insert(connection, name, rows, experiment=experiment, **shared)


def insert(
    connection: Connection, name: str, rows: "pa.Table | pa.RecordBatchReader | list[Row]", **constants: Any
) -> None:
    """Append rows by column name, through Arrow. Each keyword is a column that all of them share."""
    if isinstance(rows, Sized) and not len(rows):
        return
    import pyarrow as pa

    if isinstance(rows, list):  # `from_pylist` would drop any key that the first row lacks
        rows = pa.table({key: [row.get(key) for row in rows] for key in Rows(rows).columns})
    raw = file.driver(connection)
    raw.register("new_rows", rows)
    # The rows' own column names stay out of the statement: in a merge, they come from another file.
    own = f"* EXCLUDE ({', '.join(both)})" if (both := constants.keys() & rows.schema.names) else "*"
    shared = "".join(f", ${key} AS {key}" for key in constants)
    raw.execute(f"INSERT INTO {name} BY NAME SELECT {own}{shared} FROM temp.new_rows", constants)
    raw.unregister("new_rows")


def numbered(rows: Iterable[Row]) -> list[Row]:
    """With their order, as the column `turn`."""
    return [row | {"turn": turn} for turn, row in enumerate(rows)]


def mark_grids(connection: Connection, run: str) -> None:
    """Bring `has_grid` up to date after grids were added to a finished run."""
    connection.exec_driver_sql(
        "UPDATE stored_neurons SET has_grid = true WHERE run = $run AND NOT has_grid"
        " AND (place, layer, neuron) IN (SELECT place, layer, neuron FROM grids WHERE run = $run)",
        {"run": run},
    )


def update(connection: Connection, name: str, values: Row, **equal: Any) -> None:
    """Set some columns of the rows whose other columns have these values."""
    changed = table(name, *map(column, values)).update().values(values)
    connection.execute(changed.where(*(column(key) == value for key, value in equal.items())))


def remove(connection: Connection, name: str, **equal: Any) -> None:
    """Delete the rows whose columns have these values."""
    connection.execute(delete(table(name)).where(*(column(key) == value for key, value in equal.items())))


def remove_everywhere(connection: Connection, **equal: str) -> None:
    """The same, in every table that has the one column given."""
    for name in tables_with(*equal):
        remove(connection, name, **equal)


def free_name(name: str, taken: Iterable[str], endings: Iterable[str] = ()) -> str:
    """The name, or the first of name-2, name-3, ... that is not taken; or the first with one of `endings`."""
    taken = set(taken)
    endings = endings or ("" if number == 1 else f"-{number}" for number in count(1))
    return next(new for end in endings if (new := name[: MAX_NAME - len(end)] + end) not in taken)


def check_name(name: str, of: str) -> None:
    if not name or name != name.strip() or len(name) > MAX_NAME or not name.isprintable():
        raise NeuroncatError(
            f"a {of}'s name must be 1 to {MAX_NAME} printable characters, with no space at either end"
        )
