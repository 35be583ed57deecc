"""The objects give what the documented functions give, and show themselves briefly and safely."""

import inspect
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import neuroncat
from neuroncat import NeuroncatError, ingest
from neuroncat.app.objects.loaded_model import LoadedModel
from neuroncat.app.plots import data_of
from neuroncat.catalog import compose
from neuroncat.catalog.bags import load_bag
from neuroncat.catalog.export import export
from neuroncat.catalog.similar import similar
from neuroncat.catalog.store.rows import Rows
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.studies import study

HOSTILE = "<script>alert(1)</script>"


@pytest.fixture
def run(catalog):
    return neuroncat.open(catalog.path)["tiny"]


def some_neuron(run, condition):
    """One whose layer, neuron and place all differ, so that no other order of them would pass."""
    query = f"SELECT layer, neuron, place FROM neurons WHERE layer = 0 AND place = 1 AND neuron > 1 AND {condition}"
    return run.neuron(**run.sql(f"{query} ORDER BY neuron")[0])


def test_a_neuron_is_layer_then_neuron_then_place(run, catalog):
    neuron = some_neuron(
        run, "has_grid AND (place, layer, neuron) IN (SELECT place, layer, neuron FROM neuron_labels)"
    )
    address = 0, neuron.neuron, 1
    assert run.neuron(*address) == neuron
    np.testing.assert_array_equal(neuron.grid.values, catalog.grid(*address).values)
    np.testing.assert_array_equal(neuron.predicted_grid.values, catalog.predicted_grid(*address).values)
    np.testing.assert_array_equal(neuron.plot().data[0].z, neuron.grid.values)
    assert neuron.similar() == similar(catalog, *address)
    query = "FROM neuron_labels WHERE layer = 0 AND place = 1 AND neuron = $n ORDER BY is_echo, turn"
    assert neuron.labels == catalog.sql(query, n=neuron.neuron) != []

    plain = compose.of_neurons(catalog, [(1, 0, neuron.neuron)])
    assert compose.of_neurons(catalog, [neuron]) == plain
    for listed in ([neuron], [address], plain.neurons):
        assert run.bag(neurons=listed) == plain
    bag = run.bag(neurons=[address[:2]], place=1)
    assert list(bag) == [neuron]
    assert address in bag
    assert address[:2] not in bag


def test_bags_compose_combine_and_save_as_the_functions_do(run, catalog, tmp_path):
    low, early = run.bag(matching="a < 5", place=1, limit=6), run.bag(where="layer = 0", limit=30)
    assert low == compose.for_prompts(catalog, "a < 5", place=1, limit=6)
    assert early == compose.where(catalog, "layer = 0", limit=30) != low
    assert run.bag(prompt="3 + 4", limit=5) == compose.for_prompt(catalog, "3 + 4", limit=5)
    assert set(low | early) == set(low) | set(early)
    assert set(low & early) == set(low) & set(early)
    assert set(early - low) == set(early) - set(low)
    assert "No rows" in (low - low)._repr_html_()

    saved = low.save("low")
    assert saved == load_bag(catalog, "low") == run.catalog.bag("low")
    assert saved.run == run
    assert saved.export("csv") == export(catalog, "low", "csv") == export(catalog, saved, "csv")
    (tmp_path / "low.json").write_text(saved.export(), encoding="utf-8")
    assert list(run.bag(file=tmp_path / "low.json")) == list(low)
    assert data_of(saved.plot())
    saved.delete()
    assert run.catalog.bags() == []


def test_a_runs_sql_sees_no_other_run(run, model_folder):
    ingest.ingest(
        model_folder, run.catalog, operands="0-7", template="bare", top=4, name="small", progress=QUIET
    )
    small = run.catalog["small"]
    assert list(run.catalog) == run.catalog._ipython_key_completions_() == ["tiny", "small"]
    assert small.sql("SELECT count(*) AS n FROM Prompts;") == [{"n": 64}]
    assert run.sql("SELECT count(*) AS n FROM prompts WHERE a < $most -- note", most=2) == [{"n": 40}]
    query = "WITH top AS (FROM neurons WHERE is_top) SELECT run, effect FROM top {} ORDER BY effect DESC"
    assert small.sql(query.format("")) == run.catalog.sql(query.format("WHERE run = 'small'"))
    assert run.sql("SELECT 1 AS neurons") == [{"neurons": 1}]


def test_the_model_does_what_the_functions_do_until_it_is_closed(run, catalog):
    bag, bare = run.bag(matching="a < 5", limit=6).save("low"), some_neuron(run, "NOT has_grid")
    with run.load(quiet=True) as model:
        shared = {"sample": 6, "seed": 3}
        options = {"on": "b > 9", "mode": "zero", "sizes": [2, 4], **shared}
        assert model.ablate(bag, **options) == ingest.ablate(catalog, bag, subject=model.subject, **options)
        assert model.steer("low", 1, "result % 2", **shared) == ingest.steer(
            catalog, bag, 1, "result % 2", **shared
        )
        assert model.explain("30 + 4").table(2) == ingest.explain(catalog, "30 + 4").rows(catalog, 2)
        assert "not stored" in bare._repr_html_()
        assert model.record([(0, bare.neuron, 1)]) == [bare]
        assert "<img" in bare._repr_html_()
        report = model.study("head-knockout", top=2, **shared)
        assert report.rows == study(catalog, "head-knockout", top=2, overwrite=True, **shared)[0].rows
        assert run.studies() == [report]
        assert report.plots()
        assert "<table" in report._repr_html_()
        assert len(repr(report)) < 100
        with pytest.raises(NeuroncatError, match=r"bag\.save"):
            model.ablate(bag | bag)
    with pytest.raises(NeuroncatError, match="closed"):
        model.ablate(bag)


@pytest.mark.parametrize("function", [ingest.ablate, ingest.steer, study])
def test_the_models_methods_have_the_functions_defaults(function):
    _, *parameters = inspect.signature(getattr(LoadedModel, function.__name__)).parameters.values()
    theirs = inspect.signature(function).parameters
    assert [each.default for each in parameters] == [theirs[each.name].default for each in parameters]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: neuroncat.open(run.catalog.path.with_name("none.duckdb")), "none.duckdb"),
        (lambda run: run.catalog["huge"], "it has: tiny"),
        (lambda run: run.neuron(2, 0), "out of range"),
        (lambda run: run.neuron(0, 0, 5), "places 0-1"),
        (lambda run: run.neuron(0, 1.5), "whole numbers"),
        (lambda run: run.bag(), "exactly one of `matching=`"),
        (lambda run: run.bag(where="true", prompt="1 + 1"), "exactly one"),
        (lambda run: run.bag(neurons=(0, 1)), r"\(layer, neuron\)"),
        (lambda run: run.bag(neurons=[replace(run, layers=9).neuron(0, 1)]), "same neurons"),
    ],
)
def test_mistakes_get_one_line(run, call, message):
    with pytest.raises(NeuroncatError, match=message):
        call(run)


def test_everything_prints_briefly_and_shows_as_a_table_or_picture(run):
    neuron, catalog = some_neuron(run, "has_grid"), run.catalog
    bag, rows = run.bag(where="true"), run.sql("FROM neurons")
    for shown in (catalog, run, neuron, neuron.grid, bag, rows, catalog.compare(run, "tiny", place=0)):
        assert len(repr(shown)) < 210
        assert "\n" not in repr(shown)
        assert "<table" in shown._repr_html_() or "<img" in shown._repr_html_()
    assert "first 50 of 192 rows" in rows._repr_html_()
    assert repr(run.explain("3 + 4")).startswith("<Explanation of 3 + 4: the model says")


def test_the_functions_take_neuron_objects_and_their_records_print_briefly(run, catalog):
    bare = some_neuron(run, "NOT has_grid")
    assert ingest.record(catalog, [bare], progress=QUIET) == [(1, 0, bare.neuron)]
    for record in (catalog.run(), compose.where(catalog, "true"), ingest.explain(catalog, "3 + 4")):
        assert len(repr(record)) < 210


def test_text_from_a_catalog_is_escaped(run):
    for shown in (
        Rows([{HOSTILE: HOSTILE, "list": [HOSTILE]}]),
        replace(run, model=HOSTILE),
        replace(run.bag(where="true"), recipe=HOSTILE),
        replace(run.explain("3 + 4"), answer=HOSTILE),
        replace(run.catalog.compare(run, run, place=0), notes=[HOSTILE]),
    ):
        assert "&lt;script&gt;" in shown._repr_html_()
        assert "<script" not in shown._repr_html_()


def test_reading_through_the_objects_imports_no_torch(catalog):
    program = f"""
import sys, neuroncat
assert "open" in dir(neuroncat) and "duckdb" not in sys.modules
run = neuroncat.open({str(catalog.path)!r})["tiny"]
bag = run.bag(matching="a < 5").save("low")
for shown in run, bag, next(iter(bag)):
    shown.plot(), shown._repr_html_()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
