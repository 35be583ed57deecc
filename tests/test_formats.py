"""What a released version stored must open whole in every later one. The fixtures are never remade."""

import gzip
import json
import shutil
from pathlib import Path

import duckdb
import pytest

from neuroncat import Catalog, NeuroncatError
from neuroncat.catalog.bags import delete_bag, load_bag, save_bag
from neuroncat.catalog.explain import explain
from neuroncat.catalog.export import export
from neuroncat.catalog.importing import read_bag
from neuroncat.catalog.merge import merge
from neuroncat.catalog.store import file, schema
from neuroncat.catalog.summary import coverage, important_neurons, summary

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(params=["read", "upgraded", "merged"])
def released(request, tmp_path):
    path, merged = tmp_path / "released.duckdb", Catalog(tmp_path / "merged.duckdb")
    path.write_bytes(gzip.decompress((FIXTURES / "format-1.duckdb.gz").read_bytes()))
    if request.param == "upgraded":
        delete_bag(old := Catalog(path), save_bag(old, "passing", load_bag(old, "threes")))
    if request.param == "merged":
        merge(merged, path)
    return merged if request.param == "merged" else Catalog(path)


def test_a_format_1_catalog_has_all_its_rows_and_columns(released):
    for name, stored in json.loads((FIXTURES / "format-1-tables.json").read_text()).items():
        assert len(released.sql(f"SELECT {stored['columns']} FROM {name}")) == stored["rows"], name


def test_a_format_1_catalog_answers_and_takes_its_exported_bag(released):
    path = FIXTURES / "format-1-bag.json"
    bag = save_bag(released, "again", read_bag(released, path))
    assert bag.neurons == load_bag(released, "threes").neurons
    for now, then in zip(
        *(json.loads(text)["neurons"] for text in (export(released, bag), path.read_text())), strict=True
    ):
        assert now.items() >= then.items()
    assert all(rule.sql == text for text, rule in released.heuristics().items())
    assert explain(released, "4 + 9").rows(released)
    for row in json.loads(path.read_text())["neurons"]:
        values = released.grid(row["layer"], row["neuron"]).values
        assert values.mean() == pytest.approx(row["mean_activation"], abs=float(values.std()) / 100)


@pytest.fixture
def untouched(tmp_path):
    path = tmp_path / "untouched.duckdb"
    path.write_bytes(gzip.decompress((FIXTURES / "format-1.duckdb.gz").read_bytes()))
    return path


def test_no_stored_value_changes(released, untouched):
    with duckdb.connect(untouched, read_only=True) as plain:
        listing = (
            "SELECT table_name FROM duckdb_tables() WHERE table_name NOT IN ('neuroncat_format', 'bags')"
        )
        for (name,) in plain.execute(listing).fetchall():
            columns = ", ".join(f'"{column}"' for column in plain.table(name).columns)
            query = f"SELECT {columns} FROM {name} ORDER BY ALL"
            assert [tuple(row.values()) for row in released.sql(query)] == plain.execute(query).fetchall(), (
                name
            )


def test_its_echoes_are_marked_and_it_is_known_as_old(released):
    labels = released.sql("FROM neuron_labels WHERE place = 0")
    with released.session():
        settled = {
            text: not released.sql(
                f"SELECT result // 10 FROM prompts GROUP BY ALL HAVING count(DISTINCT {text}) = 2"
            )
            for text in {label["heuristic"] for label in labels}
        }
    assert any(settled.values()) and not all(label["is_echo"] for label in labels)
    assert all(label["is_echo"] for label in labels if settled[label["heuristic"]])
    assert not any(label["is_echo"] and label["is_primary"] for label in labels)
    assert important_neurons(released) and coverage(released)[0]["median_explained"] is None
    assert "0.2.0 made this run" in summary(released)


def test_a_read_that_waited_for_an_upgrade_sees_the_upgraded_file(untouched, tmp_path, monkeypatch):
    query = "FROM stored_labels ORDER BY ALL"
    with (upgraded := Catalog(shutil.copy(untouched, tmp_path / "upgraded.duckdb"))).session(
        True
    ) as connection:
        connection.exec_driver_sql("DELETE FROM stored_labels WHERE neuron % 2 = 0")
    expected, attach = upgraded.sql(query), file._attach
    assert len(Catalog(untouched).sql(query)) > len(expected)

    def after_the_writer(*arguments):
        shutil.copy(upgraded, untouched)
        attach(*arguments)

    monkeypatch.setattr(file, "_attach", after_the_writer)
    assert Catalog(untouched).sql(query) == expected


def test_reading_changes_nothing_and_a_failed_write_upgrades_nothing(untouched):
    before, old = untouched.read_bytes(), Catalog(untouched)
    untouched.chmod(0o444)
    assert summary(old) and untouched.read_bytes() == before
    untouched.chmod(0o644)
    with pytest.raises(NeuroncatError, match="there is a bag named"):
        save_bag(old, "threes", load_bag(old, "threes"))
    assert old.sql("FROM neuroncat_format") == [{"version": 1}]
    save_bag(old, "more", load_bag(old, "threes"))
    with duckdb.connect(untouched, read_only=True) as plain:
        assert plain.execute("FROM neuroncat_format").fetchall() == [(schema.VERSION,)]
        assert plain.execute("FROM neuron_labels WHERE is_echo").fetchall()
        assert {name: plain.table(name).columns for name in schema.columns()} == {
            name: list(types) for name, types in schema.columns().items()
        }
