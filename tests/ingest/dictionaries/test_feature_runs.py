"""One run of features, through all that serves neurons. Layer 1 has none, and the other two differ in width."""

import json
import runpy
import shutil
from types import SimpleNamespace

import coders
import numpy as np
import pytest
import tiny
import torch
import visiting

from neuroncat import Catalog, NeuroncatError
from neuroncat.catalog import compose, dictionaries, summary
from neuroncat.catalog.bags import save_bag
from neuroncat.catalog.compare import compare
from neuroncat.catalog.export import SCRIPTS, export
from neuroncat.catalog.importing import read_bag
from neuroncat.ingest import Subject, ablate, explain, ingest, record, replay, steer, trace
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.studies import study

POINTS = {0: ("model.layers.0:out",) * 2, 2: ("model.layers.2.mlp:in", "model.layers.2.mlp:out")}
SETTINGS = {"operands": "0-11", "template": "spaced", "top": 6, "progress": QUIET}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("features"), tiny.model(num_hidden_layers=3)
    about = {"neuronpedia_id": "tiny/0-res"}
    own = {
        0: coders.lens(
            "jumprelu", "blocks.0.hook_resid_post", about=about, normalize_activations="layer_norm"
        ),
        2: coders.sparse(features=96, transcode=True),
    }
    own[0].b_enc.data[::2] = -100  # the even ones never fire
    own[0].save_model(folder / "mine" / "stream")
    own[2].save_to_disk(folder / "mine" / "layers.2.mlp")
    catalog = Catalog(folder / "features.duckdb")
    [run] = ingest(
        tiny.save(folder / "model", model), catalog, dictionary=folder / "mine", device="cpu", **SETTINGS
    )
    rows = catalog.sql("FROM prompts ORDER BY a, b")
    passes = {
        layer: [coders.plain_pass(model, ids(row), *POINTS[layer], lambda *_: 0)[1] for row in rows]
        for layer in own
    }
    with torch.no_grad():  # [prompts, features] at place 0
        features = {
            layer: coders.encode(own[layer], torch.stack([x[-1] for x in passes[layer]])) for layer in own
        }
    subject = Subject(catalog, run)
    return SimpleNamespace(**locals(), given={"subject": subject, "run": run, "progress": QUIET})


def ids(row):
    return row["token_ids"] + row["answer_ids"][:-1]


def best(made, layer):
    query = "SELECT 0 AS place, layer, neuron FROM neurons WHERE run = $run AND place = 0 AND layer = $layer ORDER BY rank"
    return [tuple(row.values()) for row in made.catalog.sql(query, run=made.run.run, layer=layer)]


def logits_with(made, layer, row, feature, value):
    def edit(features):
        features = features.clone()
        features[-1, feature] = value
        return features

    def added(read, _):
        return coders.change(made.own[layer], read, edit)

    return coders.plain_pass(made.model, ids(row), *POINTS[layer], added)[0][-1]


def test_only_features_that_fire_have_rows_and_they_keep_their_own_numbers(made):
    catalog, run = made.catalog, made.run
    assert (run.run, run.unit, run.shape) == ("model-mine-add", "feature", (3, 96))
    for layer, values in made.features.items():
        query = "FROM neurons WHERE run = $run AND place = 0 AND layer = $layer ORDER BY neuron"
        found, fires = catalog.arrays(query, run=run.run, layer=layer), (values != 0).sum(0).numpy()
        assert found["neuron"].tolist() == np.flatnonzero(fires).tolist() and 0 < len(found["neuron"]) < len(
            fires
        )
        assert found["fires"].tolist() == fires[fires > 0].tolist()
        assert sorted(found["rank"]) == list(range(1, len(found["rank"]) + 1))
        np.testing.assert_allclose(found["mean_activation"], values.mean(0)[fires > 0], atol=1e-4)
        for *_, feature in best(made, layer)[:6]:
            grid = catalog.grid(layer, feature, 0, run).values.ravel()
            np.testing.assert_allclose(grid, values[:, feature], atol=0.005 * float(values[:, feature].max()))
    strays = (
        "FROM similar_neurons AS s ANTI JOIN grids AS g ON (g.layer, g.neuron) = (other_layer, other_neuron)"
    )
    assert not catalog.sql(strays) and catalog.sql("FROM stored_labels WHERE layer = 2 AND contribution != 0")
    for ask in (
        lambda: catalog.grid(0, 2, 0, run),
        lambda: save_bag(catalog, "x", compose.of_neurons(catalog, [(0, 1, 3)], run)),
    ):
        with pytest.raises(NeuroncatError, match=r"has no feature \d of layer \d that fires"):
            ask()


def test_the_fit_is_measured_where_answers_are_predicted_and_a_bad_one_comes_first(made):
    reads = [
        [
            x[-1 - place]
            for x, row in zip(made.passes[0], made.rows, strict=True)
            if len(row["answer_ids"]) > place
        ]
        for place in (0, 1)
    ]
    with torch.no_grad():
        every = torch.stack(reads[0] + reads[1])
        errors, fired = (made.own[0](every) - every).square().sum(), made.own[0].encode(every) != 0
    variance = sum((x - x.mean(0)).square().sum() for x in map(torch.stack, reads))
    first, second = dictionaries.fit_table(made.catalog, made.run)
    assert first["reconstructed"] == pytest.approx(float(1 - errors / variance), rel=1e-3)
    assert (first["alive"], first["active"]) == (
        fired.any(0).sum(),
        pytest.approx(fired.sum(1).float().mean()),
    )
    assert (second["features"], second["active"]) == (96, pytest.approx(8, abs=0.1))
    assert next(summary.warnings(made.catalog, made.run)).startswith("The dictionary fits this task badly")
    assert "spliced in" in summary.summary(made.catalog, made.run)


def test_gradients_reach_features(made):
    digits = tiny.tokenizer().encode("0123456789")
    for layer in made.own:
        *_, feature = best(made, layer)[0]
        query = (
            "FROM neuron_gradients JOIN prompts USING (run, a, b)"
            " WHERE run = $run AND place = 0 AND layer = $layer AND neuron = $feature"
        )
        row = made.catalog.sql(query, run=made.run.run, layer=layer, feature=feature)[0]
        value = float(made.features[layer][12 * row["a"] + row["b"], feature])
        low, high = (logits_with(made, layer, row, feature, value + step) for step in (-0.02, 0.02))
        slope = (high - low) / 0.04
        assert row["gradient"] == pytest.approx(
            float(slope[row["answer_ids"][-1]] - slope[digits].mean()), abs=2e-3
        )


def test_an_ablation_has_living_controls_and_each_script_repeats_it(made, tmp_path, monkeypatch):
    catalog = made.catalog
    bag = save_bag(
        catalog, "both", compose.of_neurons(catalog, best(made, 0)[:2] + best(made, 2)[:3], made.run)
    )
    ablate(catalog, bag, on="b > 3", sample=2, **made.given)
    assert not catalog.sql("FROM ablation_neurons ANTI JOIN stored_neurons USING (run, place, layer, neuron)")
    ours = {
        (row["a"], row["b"]): row["logit_change"]
        for row in catalog.sql("FROM ablation_results WHERE arm = 'bag'")
    }
    assert max(map(abs, ours.values())) > 0.01
    monkeypatch.setattr("sys.argv", ["script.py"])
    for form in SCRIPTS:
        (tmp_path / "script.py").write_text(export(catalog, bag, form, experiment=True))
        script = runpy.run_path(tmp_path / "script.py")
        model, _ = script["load"]()
        for prompt in script["BAG"]["experiment"]["prompts"]:
            before, after = (
                script["ablated_logits"](model, prompt, some) for some in ([], script["BAG"]["neurons"])
            )
            change = (after - before)[prompt["positions"][::-1], prompt["answer_ids"]].sum()
            assert float(change) == pytest.approx(ours[prompt["a"], prompt["b"]], abs=1e-3)
    (tmp_path / "bag.json").write_text(export(catalog, bag, experiment=True))
    assert read_bag(catalog, tmp_path / "bag.json").same_as(bag)
    listed = json.loads(export(catalog, bag.narrowed(None, 1), "neuronpedia"))
    assert listed == [{"modelId": "tiny", "layer": "0-res", "index": str(best(made, 0)[0][2])}]
    with pytest.raises(NeuroncatError, match="not known to host layer 2"):
        export(catalog, bag, "neuronpedia")


def test_a_trace_measures_features_and_their_edges(made):
    found = trace(made.catalog, "7 + 1", made.run, place=0, nodes=12, subject=made.subject)
    row, lead = made.rows[12 * 7 + 1], made.catalog.sql("FROM traces")[0]
    nodes = [node for node in found.nodes if node.kind == "unit" and node.position == len(ids(row)) - 1]
    said, right = tiny.tokenizer().convert_tokens_to_ids([lead["token"], lead["right_token"]])
    assert nodes and said != right
    for node in nodes:
        logits = logits_with(made, node.layer, row, node.number, node.mean_activation)
        assert node.effect == pytest.approx(lead["lead"] - float(logits[said] - logits[right]), abs=1e-3)


def test_the_other_commands_serve_features(made):
    catalog, run = made.catalog, made.run
    weakest = best(made, 2)[-1]
    assert record(catalog, [weakest], **made.given)
    values = made.features[2][:, weakest[2]]
    np.testing.assert_allclose(
        catalog.grid(*weakest[1:], 0, run).values.ravel(), values, atol=0.005 * float(values.max())
    )
    live = explain(catalog, "7 + 1", run, live=True, subject=made.subject).at(0).parts[0]
    np.testing.assert_allclose(live.activation[live.layer == 2], made.features[2][12 * 7 + 1], atol=1e-4)
    bag = save_bag(catalog, "steered", compose.of_neurons(catalog, best(made, 2)[:3], run))
    assert steer(catalog, bag, 3, sample=4, **made.given)[0]["n"] == 4
    for name in ("neuron-circuit", "heuristic-knockout", "sources"):
        assert study(catalog, name, sample=4, **made.given)[0].tables["study_results"]


def test_features_are_compared_with_neurons_on_their_layers(made):
    catalog, run = made.catalog, made.run
    [neurons] = ingest(made.folder / "model", catalog, name="neurons", device="cpu", **SETTINGS)
    assert any("replay neurons with" in note for note in compare(catalog, [run.run, "neurons"]).notes)
    ours = replay(catalog, labels=2, sample=8, **made.given)
    replay(catalog, run=neurons, layers=[0, 2], labels=2, sample=8, progress=QUIET)
    first, second = compare(catalog, [run.run, "neurons"], place=0).rows
    assert (first["units"], second["units"]) == (len(best(made, 0) + best(made, 2)), 2 * 48)
    assert first["intact"] == second["intact"] == ours[0]["accuracy"]

    stack = catalog.grids(0, neurons)
    for row in compare(catalog, [run.run, "neurons"], "neurons", place=0).rows[:3]:
        feature = made.features[row["layer"]][:, row["neuron"]]
        alike = np.corrcoef(feature, stack.values)[0, 1:] * (stack.layer != 1)
        assert row["correlation"] == pytest.approx(alike[np.abs(alike).argmax()], abs=0.01)
    with pytest.raises(NeuroncatError, match=r"is of the features of .*, and run neurons of MLP neurons"):
        ablate(
            catalog,
            save_bag(catalog, "one", compose.of_neurons(catalog, best(made, 2)[:1], run)),
            run=neurons,
        )


def test_a_run_knows_its_dictionary_wherever_that_is(made, tmp_path):
    catalog, run, folder = made.catalog, made.run, made.folder
    in_memory = {"blocks.0.hook_resid_post": made.own[0], "layers.2.mlp": made.own[2]}
    assert ingest(folder / "model", catalog, dictionary=in_memory, device="cpu", **SETTINGS) == [run]

    def load(**given):
        with Subject(catalog, run, **given).running() as runner:
            return runner.network.units.counts

    with pytest.raises(NeuroncatError, match="is not the one that run"):
        load(dictionary=f"{folder / 'mine'}:layers.*")
    moved = shutil.move(folder / "mine", tmp_path / "moved")
    try:
        with pytest.raises(NeuroncatError, match="is no longer in"):
            load()
        assert load(model=moved) == load(dictionary=in_memory) == {0: 40, 2: 96}
    finally:
        shutil.move(moved, folder / "mine")


def test_replay_puts_the_features_of_the_chosen_layers_at_their_means(made):
    means = torch.as_tensor(made.catalog.neuron_values(made.run, "fitting_mean", 0)[2])
    digits = tiny.tokenizer().encode("0123456789")
    right = [
        digits[logits_with(made, 2, row, slice(None), means)[digits].argmax()] == row["answer_ids"][-1]
        for row in made.rows
        if row["held_out"]
    ]
    rows = replay(made.catalog, place=0, layers=[2], labels=1, **made.given)
    assert (rows[1]["arm"], rows[1]["accuracy"]) == ("means", np.mean(right))
    with pytest.raises(NeuroncatError, match="must be among those of run model-mine-add: 0, 2"):
        replay(made.catalog, layers=[1], **made.given)


def test_the_pages_speak_of_features(made, tmp_path):
    catalog = Catalog(shutil.copy(made.catalog.path, tmp_path))
    with catalog.session(write=True) as connection:  # so that there are right prompts and wrong ones
        connection.exec_driver_sql("UPDATE predictions SET predicted_id = if(a < 5, 0, answer_id)")
    [errors] = study(catalog, "errors", made.run, sample=4, progress=QUIET)
    assert "Which features stray" in errors.describe() and "neuron" not in errors.describe()
    for title in ("Overview", "Neurons", "Neuron", "Heuristics", "Prompt", "Errors"):
        page = visiting.visit(catalog, title, run=made.run.run)
        text = visiting.words(page).replace(str(made.catalog.path.parent), "").lower()
        assert visiting.errors(page) == [] and "feature" in text and " neuron" not in text, title
