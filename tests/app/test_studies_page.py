import tiny
import visiting

from neuroncat import Catalog
from neuroncat.ingest import ingest
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.studies import study


def visit(catalog, **parameters):
    page = visiting.visit(catalog, "Studies", **parameters)
    assert visiting.errors(page) == []
    return "".join(each.proto.body for each in page.get("html")), len(page.get("plotly_chart"))


def test_the_page_shows_each_kind_of_result_and_a_comparison(catalog):
    assert "no studies yet" in visit(catalog)[0]
    for name, charts in (("patching", 4), ("probes", 2), ("head-knockout", 2), ("sources", 4)):
        [result] = study(catalog, name, sample=6, progress=QUIET)
        text, drawn = visit(catalog, study=result.experiment)
        assert drawn == charts and result.study.control in text
        assert ("too few prompts right" in text) == (name != "probes")
    ingest(
        tiny.model(seed=1), catalog.path, tokenizer=tiny.tokenizer(), like="tiny", name="<b>x", progress=QUIET
    )
    text, drawn = visit(catalog, other="<b>x")
    assert drawn == 5 and "&lt;b&gt;x seem to be of unrelated models" in text and "top 50 heuristics" in text


def test_a_catalog_without_runs_shows_its_results_on_pairs(tmp_path, model_folder):
    lines = [f"{a}+1=,{a}+2=,{a + 1},{a + 2}" for a in range(7)]
    (tmp_path / "p.csv").write_text("\n".join(["prompt,counterfactual,answer,counterfactual_answer", *lines]))
    catalog = Catalog(tmp_path / "c.duckdb")
    [result] = study(catalog, "path-patching", pairs=tmp_path / "p.csv", model=model_folder, progress=QUIET)
    text, drawn = visit(catalog)
    assert drawn == 2 and result.study.control in text
    assert visiting.visit(catalog, "SQL").text_area[0].label == "Query"
