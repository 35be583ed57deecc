"""The thin commands, in each printed form."""

import csv
import io
import json
from importlib.metadata import version

import pytest

from neuroncat.catalog import compose
from neuroncat.catalog.bags import bag_names, load_bag, save_bag


def test_sql_prints_the_same_rows_in_each_format(command, shared_catalog):
    query = "SELECT a, b, text FROM prompts WHERE result = 1 ORDER BY a"
    table, as_csv, as_json = (
        command("sql", query, "--format", form, "--db", shared_catalog.path)[1]
        for form in ("table", "CSV", "json")
    )
    assert json.loads(as_json) == [{"a": 0, "b": 1, "text": "0 + 1 = "}, {"a": 1, "b": 0, "text": "1 + 0 = "}]
    assert list(csv.reader(io.StringIO(as_csv))) == [
        ["a", "b", "text"],
        ["0", "1", "0 + 1 = "],
        ["1", "0", "1 + 0 = "],
    ]
    assert table.splitlines()[2].split(maxsplit=2) == ["0", "1", "'0 + 1 = '"]


@pytest.mark.parametrize(
    ("arguments", "column"),
    [
        (["runs"], "accuracy"),
        (["clusters", "--below", "0.9"], "cluster"),
        (["paper-labels"], "labelled_when_shuffled"),
        (["explain", "3+9"], "lead"),
    ],
)
def test_commands_that_print_rows(command, catalog, arguments, column):
    code, out, _ = command(*arguments, "--format", "json", "--db", catalog.path)
    assert code == 0
    assert json.loads(out)[0][column] is not None


def test_an_export_follows_its_files_ending_and_link(command, catalog, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save_bag(catalog, "few", compose.where(catalog, "true", limit=3))
    (tmp_path / "link.csv").symlink_to(tmp_path / "target")
    assert command("export", "few", "--output=~/link.csv", "--db", catalog.path)[0] == 0
    assert (tmp_path / "target").read_text().startswith("layer,neuron,place")


def test_the_version(command):
    assert command("--version") == (0, f"neuroncat {version('neuroncat')}\n", "")


def test_a_bags_life(command, catalog, tmp_path):
    def run(*arguments):
        code, out, err = command(*arguments, "--db", catalog.path)
        assert code == 0, err
        return out

    run("bag", "create", "x", "--neurons", "0:1 0:2 1:3")
    run("bag", "create", "y", "--prompt", "6 + 7 =", "--place", "1", "--limit", "2")
    run("bag", "create", "both", "--union", "x, y", "--limit", "4")
    assert [neuron.place for neuron in load_bag(catalog, "both").neurons] == [0, 1, 0, 1]
    assert "union of x (a list of neurons) and y (prompt 6 + 7, place 1, limit 2), limit 4" in run(
        "bag", "list"
    )
    run("export", "both", "--experiment", "-o", tmp_path / "both.json")  # ablates first
    assert {
        row["arm"] for row in json.loads((tmp_path / "both.json").read_text())["experiment"]["expected"]
    } >= {"bag", "random"}
    run("bag", "import", "back", tmp_path / "both.json")
    run("bag", "delete", "both")
    assert bag_names(catalog) == ["x", "y", "back"]
    run("delete", "tiny")
    assert (bag_names(catalog), catalog.runs()) == ([], [])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["sql", "SELECT nothing FROM runs"], "nothing"),
        (["summary", "--run", "other"], "no run named 'other'"),
        (["ablate", "none"], "no bag named 'none'"),
        (["ablate", "few", "--sizes", "2,9"], "at most 3, not 9"),
        (["ablate", "few", "--sizes", "some"], "--sizes takes whole numbers"),
        (["ablate", "few", "--on", "a > 500"], "no held-out prompt"),
        (["export", "few", "--format", "pickle"], "unknown format"),
        (["explain", "two and two"], "is not a problem"),
        (["clusters", "--below", "nan"], "--below is a share"),
        (["record", "9:9"], "out of range"),
        (["merge", "nothing.duckdb"], "no catalog at nothing.duckdb"),
    ],
)
def test_bad_input_gets_one_line(command, catalog, arguments, cause):
    save_bag(catalog, "few", compose.where(catalog, "true", limit=3))
    code, out, err = command(*arguments, "--db", catalog.path)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert cause in err
