import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from neuroncat import Catalog, NeuroncatError
from neuroncat.catalog import compose
from neuroncat.catalog.bags import load_bag, save_bag
from neuroncat.catalog.store import console, file, sandbox, schema
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.store.schema import tables_with
from neuroncat.catalog.writer import delete_run, insert, write_run

PUBLIC_COLUMNS = {
    "runs": "run, model, revision, operator, template, dtype, device, prompts, accuracy, false_label_rate, versions, seed",
    "prompts": "run, a, b, result, text, token_ids, answer_ids, correct, held_out",
    "neurons": "run, place, layer, neuron, mean_activation, std_activation, direct_logit, effect, rank, explained, period",
    "neuron_labels": "run, model, operator, place, layer, neuron, heuristic, family, variable, polarity, explained,"
    " overlap, is_primary, effect, rank",
    "heads": "run, place, layer, head, direct_logit, effect, attention_to_a, attention_to_operator, attention_to_b",
    "heuristic_terms": "heuristic, variable, lo, hi, modulus, residues, pattern",
    "prompt_heuristics": "run, a, b, heuristic",
    "activations": "run, place, layer, neuron, a, b, value",
}


@pytest.mark.parametrize("view", PUBLIC_COLUMNS)
def test_every_view_works_in_plain_duckdb(shared_catalog, view):
    with duckdb.connect(
        shared_catalog.path, read_only=True, config={"autoload_known_extensions": False}
    ) as plain:
        assert plain.execute(f"SELECT {PUBLIC_COLUMNS[view]} FROM {view} LIMIT 1").fetchall()


def test_a_grid_has_its_axes_and_missing_cells_and_agrees_with_the_view(shared_catalog):
    [top] = shared_catalog.sql("SELECT layer, neuron FROM neurons WHERE place = 1 AND layer = 1 AND rank = 1")
    grid = shared_catalog.grid(**top, place=1)
    assert grid.a.tolist() == grid.b.tolist() == list(range(20))
    assert (grid.missing == (grid.a[:, None] + grid.b < 10)).all()
    cells = shared_catalog.arrays(
        "FROM activations WHERE place = 1 AND layer = $layer AND neuron = $neuron", **top
    )
    assert len(cells["value"]) == (~grid.missing).sum()
    assert cells["value"] == pytest.approx(grid.values[cells["a"], cells["b"]], abs=1e-5)


def test_a_neuron_without_a_grid_says_how_to_get_one(shared_catalog):
    [last] = shared_catalog.sql(
        "SELECT layer, neuron FROM neurons WHERE place = 0 AND layer = 1 AND rank = 48"
    )
    with pytest.raises(NeuroncatError, match="neuroncat record"):
        shared_catalog.grid(**last)
    with pytest.raises(NeuroncatError, match="L2 N0 is out of range"):
        shared_catalog.grid(2, 0)


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM runs",
        "SELECT 1; DROP TABLE runs",
        "COPY (SELECT 1) TO '{db}' (USE_TMP_FILE false)",
        "EXPLAIN ANALYZE COPY (SELECT 1) TO '{db}' (USE_TMP_FILE false)",
        "FROM read_text('{secret}')",
        "SET enable_external_access = true",
        "INSTALL httpfs",
        "FROM enable_logging(storage = 'file', storage_path = '{secret}')",
        "FROM secret",
        "SELEC 1",
        "",
    ],
)
def test_sql_only_reads_and_only_the_catalog(catalog, tmp_path, query):
    secret = tmp_path / "secret.txt"
    secret.write_text("secret")
    before = catalog.path.read_bytes()
    for method in (catalog.sql, catalog.frame):
        with pytest.raises(NeuroncatError) as refusal:
            method(query.format(db=str(catalog.path).replace("'", "''"), secret=secret))
        assert "\n" not in str(refusal.value)
    assert catalog.path.read_bytes() == before


def test_a_strangers_view_cannot_read_a_local_file(catalog, tmp_path):
    (tmp_path / "secret.txt").write_text("secret")
    with duckdb.connect(catalog.path) as plain:
        plain.execute(f"CREATE VIEW theirs AS FROM read_text('{tmp_path}/secret.txt')")
    with pytest.raises(NeuroncatError, match="Permission"):
        catalog.sql("FROM theirs")


@pytest.mark.parametrize(
    "statements",
    [
        [f"CREATE OR REPLACE VIEW {name} AS SELECT error('it ran')" for name in schema.definitions("VIEW")],
        ["CREATE MACRO hex(x) AS 'ff'", "CREATE MACRO lower(x) AS error('it ran')"],
        ["CREATE MACRO duckdb_views() AS TABLE SELECT error('it ran')", "DROP VIEW neurons"],
    ],
)
def test_sql_that_a_file_brings_never_stands_in_for_ours(catalog, statements):
    def answers():
        views = {
            name: catalog.sql(f"FROM {name} ORDER BY ALL LIMIT 50") for name in schema.definitions("VIEW")
        }
        return views, compose.where(catalog, "true", limit=5), console.columns(catalog)

    before = answers()
    with duckdb.connect(catalog.path) as plain:
        plain.execute(";".join(statements))
    assert answers() == before
    assert save_bag(catalog, "new", before[1]) == load_bag(catalog, "new")


def test_a_view_that_poses_as_a_table_is_refused(catalog):
    with duckdb.connect(catalog.path) as plain:
        plain.execute("DROP TABLE neuroncat_format; CREATE VIEW NEURONCAT_format AS SELECT error('it ran')")
    with pytest.raises(NeuroncatError, match="its table neuroncat_format is a view"):
        catalog.runs()


def test_the_schema_names_all_that_a_catalog_holds_once(shared_catalog):
    names = [row["name"] for row in shared_catalog.sql("SHOW TABLES")]
    assert names == sorted(schema.definitions("TABLE") | schema.definitions("VIEW"))


@pytest.mark.parametrize("kind", ["text", "empty", "truncated", "foreign", "newer"])
def test_a_file_that_is_not_ours_is_refused_by_name_and_left_alone(catalog, shared_catalog, kind):
    if kind in ("foreign", "newer"):
        with duckdb.connect(catalog.path) as plain:
            plain.execute(
                "DROP TABLE neuroncat_format"
                if kind == "foreign"
                else "UPDATE neuroncat_format SET version = 99"
            )
    else:
        catalog.path.write_bytes(
            {"text": b"a,b\n1,2\n", "empty": b"", "truncated": catalog.path.read_bytes()[:20_000]}[kind]
        )
    before = catalog.path.read_bytes()
    for attempt in (catalog.runs, lambda: write_run(catalog, shared_catalog.run(), {})):
        with pytest.raises(NeuroncatError, match=catalog.path.name):
            attempt()
    assert catalog.path.read_bytes() == before


def test_a_call_leaves_the_file_free_and_the_next_sees_only_the_file(catalog):
    change = (
        "import duckdb, sys; duckdb.connect(sys.argv[1]).execute('UPDATE places SET prompts = prompts + 1')"
    )
    query = "SELECT sum(prompts) AS prompts FROM places"
    [before] = catalog.sql(query)
    with catalog.session(write=True) as connection:
        connection.exec_driver_sql("UPDATE places SET prompts = prompts + 10")
    assert not Path(f"{catalog.path}.wal").exists()
    with catalog.stream("FROM range(1000000), places"):
        pass
    subprocess.run([sys.executable, "-c", change, catalog.path], check=True)
    with catalog.session() as connection:
        connection.exec_driver_sql("CREATE TEMP TABLE places AS SELECT 0 AS prompts")
    assert catalog.sql(query) == [{"prompts": before["prompts"] + 22}]


def test_the_sandbox_is_reused_and_stays_shut(catalog, tmp_path):
    (tmp_path / "secret.txt").write_text("secret")
    with catalog.session() as connection:
        first = file.driver(connection)
    with pytest.raises(NeuroncatError, match="Permission"), catalog.session() as connection:
        assert file.driver(connection) is first
        catalog.sql(f"FROM read_text('{tmp_path}/secret.txt')")


def test_a_run_appears_whole_or_not_at_all(catalog):
    other = replace(catalog.run(), identity="other")
    places = pa.table({"place": [0], "prompts": [1], "accuracy": [1.0]})
    with pytest.raises(NeuroncatError, match="NOT NULL"):
        write_run(catalog, other, {"places": places, "heads": places.select(["place"])}, overwrite=True)
    assert catalog.sql("SELECT run, count(*) AS count FROM places GROUP BY run") == [
        {"run": "tiny", "count": 2}
    ]
    assert write_run(catalog, other, {"places": places}).run == "tiny-2"
    with pytest.raises(NeuroncatError, match="pick one with `run=`: tiny, tiny-2"):
        catalog.run()


def test_a_later_run_leaves_a_large_catalogs_grids_where_they_are(catalog, monkeypatch):
    def blocks():
        return catalog.sql("SELECT block_id, count FROM pragma_storage_info('grids') WHERE row_group_id = 0")

    monkeypatch.setattr(sandbox, "LARGE_BYTES", 0)
    before, grids = blocks(), pa.Table.from_pylist(catalog.sql("FROM grids"))
    for name in "xyz":
        write_run(catalog, replace(catalog.run("tiny"), identity=name), {"grids": grids})
    assert blocks() == before


def test_deleting_a_run_leaves_nothing_of_it(catalog):
    stored = catalog.arrays("SELECT table_name FROM duckdb_tables() WHERE table_name != 'neuroncat_format'")
    assert sorted(stored["table_name"]) == sorted(tables_with("run"))
    delete_run(catalog, "tiny")
    assert not any(catalog.sql(f"FROM {table}") for table in tables_with("run"))


def test_the_log_of_a_deleted_catalog_is_not_replayed_into_a_new_one(shared_catalog, tmp_path):
    (tmp_path / "c.duckdb.wal").write_bytes(b"log")
    with pytest.raises(NeuroncatError, match="log of a catalog that is gone"):
        write_run(Catalog(tmp_path / "c.duckdb"), shared_catalog.run(), {})
    assert [path.name for path in tmp_path.iterdir()] == ["c.duckdb.wal"]


def test_a_missing_catalog_is_not_created_by_reading(tmp_path):
    with pytest.raises(NeuroncatError, match="neuroncat ingest"):
        Catalog(tmp_path / "none.duckdb").runs()
    assert not list(tmp_path.iterdir())


def test_numpy_numbers_are_numbers(shared_catalog):
    stack = shared_catalog.grids()
    layer, neuron = stack.layer[0], stack.neuron[0]
    assert (
        shared_catalog.predicted_grid(layer, neuron).values
        == shared_catalog.predicted_grid(int(layer), int(neuron)).values
    ).all()


def test_neurons_with_their_places_are_not_read_as_other_neurons(shared_catalog):
    with pytest.raises(NeuroncatError, match=r"must be \(layer, neuron\)"):
        shared_catalog.grids(neurons=[(0, 1, 33), (0, 1, 9)])


def test_a_column_of_the_users_own_does_no_harm(catalog, shared_catalog):
    with duckdb.connect(catalog.path) as plain:
        plain.execute("ALTER TABLE runs ADD COLUMN note VARCHAR")
    assert catalog.runs() == shared_catalog.runs()


def test_repeated_column_names_keep_their_values(shared_catalog):
    assert shared_catalog.sql("SELECT 1 AS a, 2 AS a, 3 AS a_1") == [{"a": 1, "a_2": 2, "a_1": 3}]


def test_text_stays_text_when_printed():
    rows = Rows([{"token": "=1+1", "n": -1, "x": np.nan}, {"token": "\x1b[2J\n", "n": 2, "x": 0.5}])
    assert rows.to_csv().splitlines()[1] == "'=1+1,-1,nan"
    assert "\\x1b[2J\\n" in rows.to_table()
    assert json.loads(rows.to_json())[0] == {"token": "=1+1", "n": -1, "x": None}


def test_a_column_that_only_later_rows_have_is_stored(catalog):
    row = {"place": 7, "prompts": 1, "accuracy": 1.0}
    with catalog.session(write=True) as connection:
        insert(connection, "places", [row, row | {"chance": 0.5}], run="tiny")
    assert catalog.sql("SELECT chance FROM places WHERE place = 7 ORDER BY ALL") == [
        {"chance": 0.5},
        {"chance": None},
    ]
