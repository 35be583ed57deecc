import subprocess
import sys

import duckdb
import pytest

from neuroncat.catalog.store.literals import filled_in

WRITTEN_OUT = [
    None,
    True,
    0,
    -3,
    2**40,
    0.1,
    -1e300,
    float("inf"),
    "",
    "it's $y -- é\\",
    [],
    [1, None, -2],
    ["a", "'"],
]
LEFT_TO_BIND = [
    "a\0b",
    "two\nlines",
    "no\u00a0break",
    2**70,
    float("nan"),
    b"x",
    [1, 0.5],
    {"a": 1},
    ["a", "\0"],
]


@pytest.mark.parametrize("value", WRITTEN_OUT + LEFT_TO_BIND, ids=repr)
def test_a_parameter_that_is_written_out_gives_what_a_bound_one_does(value):
    query = """SELECT 'é $x', $x, typeof($x), 1-$y, $$ $x $$ AS "$x", $xy -- it's $x\n, $x IS NULL"""
    given = {"x": value, "y": -1, "xy": "other"}
    text, left = filled_in(query, given)
    assert list(left) == ["x"] * any(value is each for each in LEFT_TO_BIND)
    assert repr(duckdb.execute(text, left).fetchall()) == repr(duckdb.execute(query, given).fetchall())


def test_a_parameter_that_the_query_lacks_is_left_for_duckdb_to_refuse():
    assert filled_in("SELECT '$x', $y", {"x": 1}) == ("SELECT '$x', $y", {"x": 1})


def test_reading_a_catalog_does_not_wait_for_pandas(shared_catalog):
    script = "import sys, neuroncat; c = neuroncat.open(sys.argv[1]); c[next(iter(c))].heuristics(); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, shared_catalog.path], capture_output=True, text=True, check=True
    )
    assert "pandas" not in done.stdout.split()
