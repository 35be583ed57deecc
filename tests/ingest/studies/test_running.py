"""`neuroncat study` from the command line: storing, repeating, merging, refusing, and the report."""

import json
import re
import shutil

import pytest
import tiny
from visiting import tables_offered

from neuroncat import Catalog, NeuroncatError
from neuroncat.app.report import report_html
from neuroncat.app.study_figures import figures
from neuroncat.catalog.compare import compare
from neuroncat.catalog.merge import merge
from neuroncat.catalog.studies.plans import STUDIES
from neuroncat.catalog.studies.results import TABLES, list_studies, stored_results
from neuroncat.catalog.tasks.pairs import COLUMNS
from neuroncat.catalog.writer import delete_run
from neuroncat.ingest.model.loading import Source
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.studies import study


@pytest.fixture
def forbid_loading(monkeypatch):
    return lambda: monkeypatch.setattr(Source, "load", lambda _: pytest.fail("the model was loaded"))


def contents(catalog):
    with catalog.session():
        return [
            catalog.sql(f"SELECT * EXCLUDE (run) FROM {name} ORDER BY ALL") for name in ("studies", *TABLES)
        ]


def test_all_stores_every_study_and_one_report_and_a_repeat_only_reads(
    adding, command, tmp_path, monkeypatch, forbid_loading
):
    monkeypatch.chdir(tmp_path)
    arguments = "study", "all", "--sample", 12, "--db", adding.path
    code, out, _ = command(*arguments)
    assert code == 0 and {row["study"] for row in list_studies(adding)} == set(STUDIES)
    report = (tmp_path / "neuroncat-report.html").read_text(encoding="utf-8")
    sections = re.findall(r"<section.*?</section>", report, re.DOTALL)
    assert len(sections) == 16 and all(
        '<div class="chart"' in section and "<table>" in section for section in sections
    )
    assert not re.search(r"<(script|link|img)[^>]* (src|href)=", report.split("</head>")[1])
    lacking = (
        "SELECT DISTINCT condition FROM study_results WHERE (control_low IS NULL OR low IS NULL)"
        " AND measure != 'share by source' ORDER BY 1"
    )
    assert [row["condition"] for row in adding.sql(lacking)] == ["MLPs", "embedding and biases"]

    for result in stored_results(adding, "adder").values():
        offered = tables_offered(adding, "Studies", study=result.experiment)
        assert len(offered) == len(figures(result)) and all(offered.values())
        assert all(name.startswith(f"adder-{result.study.name}-") for name in offered)
        if rows := offered.get("adder-sources-share-by-source.csv"):
            shares = [
                row["value"] for row in result.tables["study_results"] if row["measure"] == "share by source"
            ]
            assert [
                float(row["share by source"]) for row in rows if row.get("series") in (None, "measured")
            ] == shares
            checked_shares = True
    assert checked_shares

    stored = contents(adding)
    forbid_loading()
    assert "exists: name another file" in command(*arguments)[2]
    assert command(*arguments, "--report", "again.html")[:2] == (0, out)
    assert contents(adding) == stored


def test_pairs_need_no_catalog_and_print_layer_head_and_effect(adding, pairs_file, command, tmp_path):
    new, model = tmp_path / "new.duckdb", adding.run().model
    code, out, _ = command(
        "study", "path-patching", "--model", model, "--pairs", pairs_file, "--format", "json", "--db", new
    )
    rows = json.loads(out)
    assert code == 0 and sorted((row["layer"], row["head"]) for row in rows) == [
        divmod(n, 4) for n in range(12)
    ]
    assert [row["effect"] for row in rows] == sorted((row["effect"] for row in rows), reverse=True)
    [stored] = list_studies(Catalog(new))
    assert (stored["run"], stored["model"], stored["pairs"]) == (None, model, "sums.csv")
    [with_the_runs_model] = study(adding, "path-patching", pairs=pairs_file, progress=QUIET)
    assert with_the_runs_model.experiment == stored["experiment"]


def test_results_merge_once_follow_their_run_and_can_be_compared(adding, pairs_file, tmp_path):
    other = tmp_path / "fewer.csv"
    other.write_text("".join(pairs_file.read_text().splitlines(keepends=True)[:6]))
    for name, pairs in (
        ("sources", None),
        ("edges", None),
        ("path-patching", None),
        ("transfer", pairs_file),
        ("path-patching", pairs_file),
        ("path-patching", other),
    ):
        study(adding, name, pairs=pairs, sample=4, progress=QUIET)
    for names in (["sums.csv", str(other)], ["adder", "model:sums"]):
        assert [row["measure"] for row in compare(adding, names).rows] == ["top 1 heads by path-patching"]
    [same] = compare(adding, ["sums", "sums"]).rows
    assert (same["same_half"], same["chance"]) == (1, pytest.approx(1 / 12))

    merged = Catalog(tmp_path / "merged.duckdb")
    for _ in range(2):
        merge(merged, adding.path)
        assert contents(merged) == contents(adding) and all(contents(merged))
    delete_run(merged, "adder")
    assert [(row["run"], row["pairs"]) for row in list_studies(merged)] == [
        (None, "sums.csv"),
        (None, "fewer.csv"),
    ]
    assert not merged.sql("FROM head_sources") and len(merged.sql("FROM patching_effects")) == 24


def test_a_pair_that_no_logit_tells_apart_is_left_out_and_counted(adding, pairs_file):
    pairs_file.write_text(pairs_file.read_text().replace(",17,20", ",17,1"))
    [result] = study(adding, "path-patching", pairs=pairs_file, progress=QUIET)
    assert result.notes[0].startswith("1 pairs are left out: one answer's tokens") and len(result.rows) == 12


def test_the_same_seed_gives_the_same_rows_and_another_seed_another_experiment(adding):
    first, again, other = (
        study(adding, "head-knockout", sample=4, seed=seed, overwrite=True, progress=QUIET)[0]
        for seed in (1, 1, 2)
    )
    assert first == again and other.rows != first.rows and len(list_studies(adding)) == 2


@pytest.mark.parametrize("shape", ["gpt2", "olmo2", "mistral", "bloom"])
def test_the_head_studies_run_on_other_architectures_or_say_why_not(shape, pairs_file, tmp_path):
    words, catalog = tiny.tokenizer(whole_numbers=shape == "gpt2"), Catalog(tmp_path / "new.duckdb")
    given = {"pairs": pairs_file, "model": tiny.model(shape, words), "tokenizer": words, "progress": QUIET}
    results = study(catalog, "all", **given)
    refused = [result.title.split(" --pairs")[0] for result in results if not result.rows]
    assert refused == (
        ["path-patching --sample 32 --to values", "sources", "attention"] if shape == "bloom" else []
    )
    assert len(list_studies(catalog)) == len(results) - len(refused)
    if refused:
        assert report_html(results).count("Not done: the queries") == 3
        with pytest.raises(NeuroncatError, match="attention interface"):
            study(catalog, "sources", **given)


def test_a_users_text_stays_text_in_the_report(adding, pairs_file):
    path = shutil.move(pairs_file, pairs_file.with_name("<img src=x onerror=alert(1)>.csv"))
    path.write_text(path.read_text().replace(",a,b", ",</script><b>,b", 1))
    results = [
        study(adding, name, pairs=path, progress=QUIET)[0]
        for name in ("patching", "sources", "attention", "transfer")
    ]
    body = report_html(results).split("</script>", 1)[1]
    assert (
        "<img" not in body
        and "<b>" not in body
        and "&lt;img src=x" in body
        and "&lt;/script&gt;&lt;b&gt;" in body
    )
    drawn = json.dumps(
        [figure.to_plotly_json() for result in results for figure in figures(result).values()], default=str
    )
    assert "<b>" not in drawn and "<img" not in drawn and "&lt;b&gt;" in drawn


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing", "unknown study 'nothing'"),
        ("probes --top 3", "takes no --top"),
        ("probes --pairs sums.csv", "takes no --pairs"),
        ("circuit --sample 0", "--sample must be"),
        ("circuit --run other", "no run named 'other'"),
        ("circuit --dtype float16", "a run has its own"),
        ("attention --heads 1-2", "takes layer.head"),
        ("attention --heads 3.0", "there is no head 3.0"),
        ("transfer --top 7", "at most 6 heads"),
        ("path-patching --heads 1.1", "add --to"),
        ("path-patching --to keys --heads 0.1", "nothing comes before"),
        ("path-patching --to everything", "--to is one of"),
        ("failures --from-layer 3", "from 0 to 2"),
        ("all --report missing/report.html", "does not exist"),
        ("patching --pairs missing.csv", "cannot read"),
        ("patching --pairs sums.csv --db new.duckdb", "with --model"),
        ("patching --pairs prefix.csv", "one answer's tokens begin the other's"),
        ("transfer --pairs prefix.csv", "one answer's tokens begin the other's"),
        ("patching --pairs accent.csv", "has no tokens for part of"),
    ],
)
def test_bad_input_gets_one_line_before_the_model_loads(
    adding, pairs_file, command, monkeypatch, forbid_loading, arguments, message
):
    monkeypatch.chdir(pairs_file.parent)
    pairs_file.with_name("prefix.csv").write_text(f"{','.join(COLUMNS)}\na=,b=,1,12\nc=,d=,34,3\n")
    pairs_file.with_name("accent.csv").write_text(
        pairs_file.read_text().replace("2 + 6", "é"), encoding="utf-8"
    )
    forbid_loading()
    code, out, err = command("study", "--db", adding.path, *arguments.split())
    assert (code, out, err.count("\n")) == (1, "", 1) and message in err
