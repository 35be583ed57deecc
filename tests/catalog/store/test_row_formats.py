"""Rows in each form, from a list and from a running query."""

import csv
import io
import json
import os
import re
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from markdown_it import MarkdownIt

from neuroncat.app.commands.options import Format
from neuroncat.catalog import compose
from neuroncat.catalog.bags import save_bag
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store import streams
from neuroncat.catalog.store.formats import ENDINGS
from neuroncat.catalog.store.rows import Rows

TEXTS = ["a | b \\| c", "<b>x</b> &amp;", "![x](y) *z* `w` ~~v~~", "[1] \\input{x} $5 % ^^5c #_", "a\\"]
AWKWARD = Rows({"te|x_t": text, "n": -at} for at, text in enumerate(TEXTS))


def test_markdown_reads_back_as_the_same_plain_text():
    parsed = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(AWKWARD.to_markdown())
    cells = [token.children for token in parsed if token.type == "inline"]
    assert {piece.type for cell in cells for piece in cell} == {"text"}
    assert ["".join(piece.content for piece in cell) for cell in cells[::2]] == ["te|x_t", *TEXTS]


def test_latex_holds_no_command_of_the_users():
    first, _, _, _, *body, _, last = AWKWARD.to_latex().splitlines()
    assert (first, last) == (r"\begin{tabular}{lr}", r"\end{tabular}")
    assert body[3] == (
        r"{[}1] \textbackslash{}input\{x\} \$5 \% \textasciicircum{}\textasciicircum{}5c \#\_ & $-$3 \\"
    )
    assert [len(re.findall(r"(?<!\\)&", line)) for line in body] == [1] * len(TEXTS)


def test_a_file_follows_its_ending_and_replaces_nothing(tmp_path):
    AWKWARD.save(path := tmp_path / "rows.parquet")
    assert pq.read_table(path).to_pylist() == AWKWARD
    for name, form, cause in (
        ("rows.parquet", None, "exists"),
        ("a.xlsx", None, "none of"),
        ("a.md", "csv", "named as"),
    ):
        with pytest.raises(NeuroncatError, match=cause):
            AWKWARD.save(tmp_path / name, form)
    with pytest.raises(NeuroncatError, match="Parquet"):
        Rows([{"x": 1}, {"x": "one"}]).save(path, overwrite=True)
    assert (list(tmp_path.iterdir()), pq.read_table(path).num_rows) == ([path], len(TEXTS))


@pytest.mark.parametrize("count", [0, 3, 7])
def test_a_stream_gives_what_the_whole_result_gives(shared_catalog, monkeypatch, count):
    monkeypatch.setattr(streams, "PAGE_ROWS", 3)
    monkeypatch.setattr(streams, "GROUP_ROWS", 3)
    assert list(Format) == list(ENDINGS)
    query = f"SELECT a, b AS a, text, answer_ids, a / 4 AS x FROM prompts ORDER BY ALL LIMIT {count}"
    with shared_catalog.session():
        whole, streamed = shared_catalog.sql(query), {}
        for form in ENDINGS:
            with shared_catalog.stream(query) as rows:
                rows.write(out := io.BytesIO(), form)
            streamed[form] = out.getvalue()
    table = pq.read_table(io.BytesIO(streamed.pop("parquet")))
    assert (table.to_pylist(), table.column_names) == (whole, whole.columns)
    assert json.loads(streamed["json"]) == whole
    assert len(list(csv.reader(streamed["csv"].decode().splitlines()))) == count + 1
    assert streamed == {form: getattr(whole, f"to_{form}")().encode() for form in streamed}


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_stream_whose_rows_are_gone_is_refused_and_does_not_seem_short(shared_catalog, tmp_path, form):
    path, query = tmp_path / f"rows.{form}", "FROM range(10000)"
    with shared_catalog.stream(query) as rows:
        shared_catalog.runs()
        with pytest.raises(NeuroncatError, match="before any other query"):
            rows.save(path)
    with shared_catalog.stream(query) as rows:
        rows.write(io.BytesIO(), form)
        with pytest.raises(NeuroncatError, match="only once"):
            rows.save(path)
    assert not path.exists()
    with shared_catalog.stream(query) as rows:
        next(pieces := iter(rows.pages()[1] if form == "csv" else rows.arrow(100)))
    with pytest.raises(NeuroncatError, match="inside its block"):
        list(pieces)


def test_an_endless_result_ends_quietly_when_its_reader_leaves(shared_catalog):
    command = [sys.executable, "-m", "neuroncat", "sql", f"FROM range({10**14})", "--format", "csv"]
    with subprocess.Popen([*command, "--db", shared_catalog], stdout=-1, stderr=-1) as process:
        try:
            assert [process.stdout.readline() for _ in range(2)] == [b"range\n", b"0\n"]
            process.stdout.close()
            assert process.stderr.read() == b""
        finally:
            process.kill()


def test_commands_write_the_format_that_the_file_is_named_for(command, catalog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bag = save_bag(catalog, "few", compose.where(catalog, "true", limit=3))
    db = "--db", catalog.path
    assert command("export", "few", "-o", "b.parquet", *db)[0] == 0
    assert pq.read_table("b.parquet")["neuron"].to_pylist() == [each.neuron for each in bag.neurons]
    assert command("sql", "SELECT run FROM runs", "-o", "r.md", *db)[0] == 0
    assert (tmp_path / "r.md").read_text() == "| run |\n|---|\n| tiny |\n"
    assert "\ntiny & " in command("runs", "--format", "latex", *db)[1]
    assert command("export", "few", "-o", "asked.csv", "--format", "json", *db)[0] == 0
    assert (tmp_path / "asked.csv").read_text().startswith("{")
    late = "SELECT if(range < 999999, 1, error('too far')) FROM range(1000000)"
    for arguments, cause in [
        (("export", "few", "-o", "c.xlsx"), ".xlsx"),
        (("sql", late, "-o", "c.parquet"), "the query failed"),
    ]:
        code, _, err = command(*arguments, *db)
        assert (code, err.count("\n"), cause in err) == (1, 1, True), err
    assert not [name for name in os.listdir() if name.startswith(("c.", ".neuroncat"))]  # noqa: PTH208
