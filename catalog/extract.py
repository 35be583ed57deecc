"""A small catalog of only the leading neurons, to send to someone.

An extract has every prompt, bag and result, but rows for only a few neurons. Three things keep it honest.

- The sums over the other neurons come along, in `extracts` and `omitted_labels`, so the ranking of heuristics
  and the share of labelled neurons are the whole run's.
- Whatever else needs every neuron calls `Catalog.check_whole`, and is refused.
- Its runs and results get new identities, so neither `ingest` nor `merge` takes it for the run that it came from.
"""

from dataclasses import replace
from os import PathLike
from pathlib import Path

from neuroncat.catalog import summary, survey
from neuroncat.catalog.bags import Neuron
from neuroncat.catalog.browsing.browse import neurons_in
from neuroncat.catalog.browsing.showcase import EXTRACTED, leading_neurons
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store import file, paths, schema
from neuroncat.catalog.store.literals import listed
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.runs import Run, identity_of
from neuroncat.catalog.writer import insert, write_run

ADDRESS = ("place", "layer", "neuron")
NOT_COPIED = ("runs", "extracts", "omitted_labels", "similar_neurons")  # a neuron's likes are mostly left out


def extract(
    catalog: Catalog,
    path: str | PathLike[str],
    run: RunName = None,
    top: int = EXTRACTED,
    overwrite: bool = False,
) -> Catalog:
    """Of one run, or of all: the `top` leading neurons of each place, and those of the overview, results and notes.

    `overwrite` replaces an earlier extract, but never a catalog that holds a whole run.
    """
    file.check_can_store((target := Catalog(path)).path)
    if not (earlier := overwrite and _is_extract(target)):
        paths.check_new(target.path, overwrite)
    with catalog.session():
        runs = catalog.runs() if run is None and catalog.runs() else [catalog.run(run)]
        for each in runs:
            catalog.check_whole(each)
        with paths.replacing(target.path) as draft:
            file.create(draft, small=True)
            with (made := Catalog(draft)).session(write=True) as connection:
                for each in runs:
                    _copy_run(catalog, made, each, top, [each.run for each in runs])
                for name in schema.tables_with("experiment"):  # studies of pairs files
                    insert(connection, name, catalog.arrow(f"FROM {name} WHERE run IS NULL"))
            if earlier and Path(f"{target.path}.wal").exists():  # DuckDB would replay it into the new file
                raise NeuroncatError(f"{target.path} is being written to: close it, or name another file")
    return target


def _is_extract(catalog: Catalog) -> bool:
    try:
        runs = catalog.runs()
    except NeuroncatError:
        return False
    return bool(runs) and all(map(catalog.left_out, runs))


def _kept_neurons(catalog: Catalog, run: Run, top: int) -> list[Neuron]:
    used = catalog.sql(
        "SELECT place, layer, neuron FROM bag_neurons WHERE run = $run UNION"
        " SELECT place, layer, number FROM trace_nodes WHERE run = $run AND kind = 'unit' AND place IS NOT NULL UNION"
        " SELECT place, layer, neuron FROM study_results WHERE run = $run AND neuron IS NOT NULL AND place IS NOT NULL"
        " UNION SELECT place, source_layer, source_number FROM mean_edges WHERE run = $run AND source_kind = 'unit'"
        " UNION SELECT place, layer, neuron FROM stored_neurons JOIN neuron_notes USING (run, layer, neuron)"
        " WHERE run = $run",
        run=run.run,
    )
    shown = (neuron for place in range(run.places) for neuron in survey.best_examples(catalog, place, run))
    return sorted({*leading_neurons(catalog, run, top), *neurons_in(used), *shown})


def _copy_run(source: Catalog, made: Catalog, run: Run, top: int, runs: list[str]) -> None:
    neurons = _kept_neurons(source, run, top)
    kept, identity = listed(", ".join(ADDRESS), neurons), identity_of({"extract": [run.identity, neurons]})
    write_run(made, replace(run, identity=identity), {})
    with made.session(write=True) as connection:
        for name in schema.tables_with("run"):
            if name not in NOT_COPIED:
                given = {"run": run.run, "runs": runs, "identity": identity}
                query = _selection(name, kept)
                insert(
                    connection,
                    name,
                    source.arrow(query, **{k: v for k, v in given.items() if f"${k}" in query}),
                )
        omitted = source.arrow(
            "SELECT run, place, heuristic, count(*) AS labels, max(explained) AS best, sum(contribution) AS contribution,"
            f" sum(held_out_contribution) AS held_out_contribution FROM stored_labels ANTI JOIN {kept}"
            " USING (place, layer, neuron) WHERE run = $run AND NOT is_echo GROUP BY ALL ORDER BY ALL",
            run=run.run,
        )
        insert(connection, "omitted_labels", omitted)
        counts = source.sql(
            f"SELECT place, count(*) AS neurons, count(position) AS kept FROM stored_neurons LEFT JOIN {kept}"
            " USING (place, layer, neuron) WHERE run = $run GROUP BY place",
            run=run.run,
        )
        coverage = summary.coverage(source, run)
        whole = [
            row | {key: coverage[row["place"]][key] for key in ("top_labelled", "median_explained")}
            for row in counts
        ]
        insert(connection, "extracts", whole, run=run.run, top=top, source_identity=run.identity)


def _selection(table: str, kept: str) -> str:
    """The rows that an extract takes from a table, which its columns decide."""
    columns = schema.columns()[table]
    query = f"FROM {table} WHERE run = $run"
    if "bag" in columns:  # a bag can be tested on a run other than its own
        query += (
            " AND (bag IS NULL OR bag IN (SELECT bag FROM bags WHERE list_contains($runs::VARCHAR[], run)))"
        )
    if "experiment" in columns:
        return f"SELECT * REPLACE (left(md5(experiment || $identity), 12) AS experiment) {query}"
    if "neuron" in columns and "bag" not in columns and table != "neuron_notes":
        keys = ", ".join(key for key in ADDRESS if key in columns)
        return f"FROM ({query}) SEMI JOIN {kept} USING ({keys}) ORDER BY {keys}"
    return query
