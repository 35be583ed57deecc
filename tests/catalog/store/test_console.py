from contextlib import suppress

import pytest

from neuroncat import NeuroncatError
from neuroncat.catalog.store import console
from neuroncat.catalog.store.console import Limits


def test_it_answers_as_the_catalog_does_up_to_the_row_limit(catalog):
    query = "SELECT a, b, text || 'é' AS text, answer_ids FROM prompts ORDER BY b DESC, a; -- a comment"
    rows, more = console.query(catalog, query, Limits(seconds=60, rows=7))
    assert more and rows == catalog.sql(query)[:7]
    rows, more = console.query(catalog, "SELECT a FROM prompts WHERE false", Limits(seconds=60))
    assert (rows, rows.columns, more) == ([], ["a"], False)


@pytest.mark.parametrize(
    "query",
    [
        "COPY runs TO '{catalog}' (USE_TMP_FILE false)",
        "SELECT 1; DROP TABLE runs",
        "FROM read_text('{folder}/private.txt')",
        "FROM read_blob('{catalog}')",
        "FROM enable_logging(storage = 'file', storage_path = '{folder}/logs')",
    ],
)
def test_it_reads_and_changes_no_file(catalog, tmp_path, query):
    (tmp_path / "private.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(NeuroncatError) as refusal:
        console.query(catalog, query.format(catalog=str(catalog.path).replace("'", "''"), folder=tmp_path))
    assert "\n" not in str(refusal.value)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_profile_is_never_saved(catalog, tmp_path):
    """DuckDB accepts this SELECT even with its configuration locked."""
    with suppress(NeuroncatError):
        console.query(
            catalog, f"FROM enable_profiling(format = 'json', save_location = '{tmp_path}/profile.json')"
        )
    assert list(tmp_path.iterdir()) == [catalog.path]


@pytest.mark.parametrize(
    ("query", "limits", "message"),
    [
        ("SELECT sum(hash(range)) FROM range(10000000000000)", Limits(seconds=2), "more than 2 seconds"),
        ("SELECT len(range(70000000))", Limits(seconds=60, megabytes=300), "more than 300 MB"),
    ],
)
def test_a_runaway_query_is_stopped_and_lets_go_of_the_file(catalog, query, limits, message):
    with pytest.raises(NeuroncatError, match=message):
        console.query(catalog, query, limits)
    with catalog.session(write=True):
        assert catalog.run().run == "tiny"
