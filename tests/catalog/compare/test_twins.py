"""`ingest --untrained`, and what is shown of a twin."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from neuroncat import Catalog
from neuroncat.catalog import compose
from neuroncat.catalog.compare import compare, twins
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.export import export
from neuroncat.ingest import Subject, ingest, replay
from neuroncat.ingest.model.loading import Source, find_model, model_of
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.run.ingestion import Ingestion
from neuroncat.ingest.run.settings import TaskRequest, plan

SETTINGS = {"operands": "0-19", "top": 12, "device": "cpu", "untrained": True, "progress": QUIET}


@pytest.fixture(scope="module")
def both(shared_catalog, model_folder, tmp_path_factory):
    catalog = Catalog(shutil.copy(shared_catalog.path, tmp_path_factory.mktemp("twins")))
    [twin] = ingest(model_folder, catalog, **SETTINGS)
    return catalog, catalog.run("tiny"), twin


def weights(source):
    return torch.cat([part.flatten() for part in source.load().model.parameters()])


def test_a_seed_draws_the_same_weights_and_leaves_the_users_alone(model_folder):
    lent, state = tiny.model(), torch.get_rng_state()
    source, before = find_model(lent, tiny.tokenizer()), lent.lm_head.weight.clone()
    drawn = weights(source.twin(0))
    assert torch.equal(torch.get_rng_state(), state) and torch.equal(lent.lm_head.weight, before)
    assert torch.equal(drawn, weights(find_model(model_folder, device="cpu").twin(0)))
    assert not torch.equal(drawn, weights(source.twin(1))) and not torch.equal(drawn, weights(source))


def test_a_twin_is_asked_as_its_model_was_and_stores_its_own_logits(both, model_folder):
    catalog, run, twin = both
    assert twin.run.endswith("-untrained-add") and (twin.untrained, twin.template) == (True, run.template)
    assert (twins.twin(catalog, run), twins.twin(catalog, twin)) == (twin, run)
    assert np.array_equal(catalog.problems(run)[1], catalog.problems(twin)[1])
    assert ingest(model_folder, catalog, **SETTINGS) == [twin]
    query = "FROM prompts JOIN predictions USING (run, a, b) WHERE run = $run AND (a, b, place) = (7, 8, 0)"
    [row] = catalog.sql(query, run=twin.run)
    ids = row["token_ids"] + row["answer_ids"]
    drawn, trained = (
        tiny.plain_pass(model, ids)[0][-2, ids[-1]] for model in (model_of(twin).load().model, tiny.model())
    )
    assert float(drawn) == pytest.approx(row["answer_logit"], abs=1e-4) != float(trained)


@pytest.mark.parametrize(("named", "used"), [("{a}+{b}=", "{a}+{b}= "), ("{a}+{b}:", "{a}+{b}:")])
def test_a_twin_gets_the_space_that_was_added_to_its_models_template(both, model_folder, named, used):
    catalog, run, _ = both
    trained = [replace(run, template="{a}+{b}= ")]
    [job] = plan(
        catalog, TaskRequest(operands="0-19"), named, None, False, None, 0, None, None, True, trained
    )
    ingestion = Ingestion(find_model(model_folder, device="cpu").twin(0), False, QUIET)
    assert ingestion.template(job).text == used


def test_a_twin_of_a_python_function_takes_the_template_of_that_function_alone(model_folder, tmp_path):
    settings = {"operands": "0-4", "top": 1, "device": "cpu", "progress": QUIET}
    [run] = ingest(model_folder, path := tmp_path / "own.duckdb", result=max, template="{a}>{b}:", **settings)
    with pytest.raises(NeuroncatError, match="built-in templates cannot ask"):
        ingest(model_folder, path, result=min, untrained=True, **settings)
    [twin] = ingest(model_folder, path, result=max, untrained=True, **settings)
    assert twin.template == run.template and twins.twin(Catalog(path), run) == twin


def test_compare_sets_what_the_labels_carry_side_by_side(both):
    catalog, run, twin = both
    replayed = replay(catalog, run=twin, place=0, labels=[], sample=20, progress=QUIET)
    rows = compare(catalog, [run.run, twin.run], place=0).rows
    assert [(row["run"], row["replay"]) for row in rows] == [
        (run.run, None),
        (twin.run, replayed[2]["accuracy"]),
    ]
    query = (
        "FROM heuristic_contributions WHERE (run, place) = ('tiny', 0) ORDER BY contribution DESC LIMIT 10"
    )
    assert rows[0]["contribution"] == pytest.approx(catalog.arrays(query)["held_out_contribution"].sum())
    with pytest.raises(NeuroncatError, match="one model or its relatives"):
        compare(catalog, [run.run, twin.run], "neurons", related=True)


@pytest.mark.parametrize("form", ["hooks", "neuronpedia"])
def test_no_export_passes_a_twin_off_as_its_model(both, form):
    catalog, _, twin = both
    with pytest.raises(NeuroncatError, match="random weights"):
        export(catalog, compose.where(catalog, "place = 0", run=twin, limit=3), form)


def test_a_seed_that_draws_other_weights_is_refused(both, monkeypatch):
    catalog, _, twin = both
    drawing = Source._draw_weights
    monkeypatch.setattr(
        Source, "_draw_weights", lambda source, where: drawing(replace(source, twin_seed=9), where)
    )
    with pytest.raises(NeuroncatError, match="now draws other weights"), Subject(catalog, twin).running():
        pass
