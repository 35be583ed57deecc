"""Ablation, steering, explanation and the exported scripts, against plain hooks on one prompt at a time."""

import runpy

import numpy as np
import pytest
import tiny
import torch

from neuroncat import Catalog, NeuroncatError
from neuroncat.catalog import compose
from neuroncat.catalog.bags import delete_bag, save_bag
from neuroncat.catalog.export import SCRIPTS, export
from neuroncat.catalog.merge import merge
from neuroncat.catalog.similar import similar
from neuroncat.catalog.store.schema import tables_with
from neuroncat.ingest import Subject, ablate, explain, ingest, record, steer
from neuroncat.ingest.progress import QUIET


@pytest.fixture(scope="module")
def adder(tmp_path_factory):
    """A tiny model trained just enough to add, so that there is accuracy to lose; and its catalog's bytes."""
    folder, model = tmp_path_factory.mktemp("adder"), tiny.trained(operands=10, steps=250, batch=100)
    [run] = ingest(
        tiny.save(folder, model),
        folder / "c.duckdb",
        operands="0-9",
        template="bare",
        top=40,
        device="cpu",
        progress=QUIET,
    )
    assert run.accuracy > 0.9
    return model, (folder / "c.duckdb").read_bytes()


@pytest.fixture
def trained(adder, tmp_path):
    (tmp_path / "adder.duckdb").write_bytes(adder[1])
    return Catalog(tmp_path / "adder.duckdb")


def answer_logits(model, prompt, changes):
    """Logits from the end of the prompt on. `changes` maps (place, layer, neuron) to a function of the activation."""

    def edit(layer, neurons):
        for (place, own_layer, neuron), change in changes.items():
            if own_layer == layer and place < len(prompt["answer_ids"]):
                neurons[-2 - place, neuron] = change(neurons[-2 - place, neuron])

    return tiny.plain_pass(model, prompt["token_ids"] + prompt["answer_ids"], edit)[0][
        len(prompt["token_ids"]) - 1 :
    ]


def assert_results_match_plain_hooks(catalog, model, run):
    rows = catalog.sql("FROM ablation_results JOIN prompts USING (run, a, b) WHERE run = $run", run=run)
    neurons = catalog.sql(
        "FROM ablation_neurons JOIN neurons USING (run, place, layer, neuron) WHERE run = $run", run=run
    )
    assert rows
    for row in rows:
        changes = {
            (n["place"], n["layer"], n["neuron"]): lambda _, n=n, row=row: (
                n["mean_activation"] * (row["mode"] == "mean")
            )
            for n in neurons
            if n["arm"] == row["arm"] and n["priority"] <= row["size"]
        }
        before, after = answer_logits(model, row, {}), answer_logits(model, row, changes)
        *said, following = after.argmax(1).tolist()
        assert len(changes) == row["size"]
        assert row["correct"] == (
            said == row["answer_ids"] and not tiny.tokenizer().decode(following).isdigit()
        )
        assert row["logit_change"] == pytest.approx(
            float((after - before)[range(len(said)), row["answer_ids"]].sum()), abs=1e-3
        )
    return rows


@pytest.mark.parametrize("mode", ["mean", "zero"])
def test_ablation_matches_plain_hooks(adder, trained, mode):
    save_bag(
        trained,
        "top",
        compose.of_neurons(
            trained,
            [
                tuple(row.values())
                for row in trained.sql(
                    "SELECT place, layer, neuron FROM neurons WHERE rank <= 12 ORDER BY rank, place, layer"
                )
            ],
        ),
    )
    for _ in range(2):
        summary = ablate(trained, "top", on="a > 4", mode=mode, sizes=[3, 40], sample=12, progress=QUIET)
    rows = assert_results_match_plain_hooks(trained, adder[0], trained.run().run)
    assert len(rows) == sum(row["n"] for row in summary)  # the repeat stored nothing twice
    [worst] = (row for row in summary if (row["prompts"], row["arm"], row["size"]) == ("matching", "bag", 40))
    own = [row["correct"] for row in rows if row["a"] > 4 and (row["arm"], row["size"]) == ("bag", 40)]
    assert worst["low"] <= worst["after"] == np.mean(own) < worst["high"] < worst["before"]
    delete_bag(trained, "top")
    assert not trained.sql("FROM ablation_results")


def test_a_bag_applies_to_another_checkpoint_with_its_means(catalog, tmp_path):
    other = tiny.model(seed=1)
    [run] = ingest(other, catalog.path, tokenizer=tiny.tokenizer(), like="tiny", progress=QUIET)
    save_bag(catalog, "base", compose.for_prompts(catalog, "a < 9", "tiny", limit=5))
    with pytest.raises(NeuroncatError, match="model in memory"):
        ablate(catalog, "base", run=run, progress=QUIET)
    with pytest.raises(NeuroncatError, match="does not have the weights"):
        ablate(
            catalog,
            "base",
            run=run,
            subject=Subject(catalog, run, tiny.model(seed=2), tiny.tokenizer()),
            progress=QUIET,
        )
    ablate(
        catalog,
        "base",
        run=run,
        sample=4,
        subject=Subject(catalog, run, other, tiny.tokenizer()),
        progress=QUIET,
    )
    assert_results_match_plain_hooks(catalog, other, run.run)

    ingest(
        tiny.model(intermediate_size=40),
        catalog.path,
        tokenizer=tiny.tokenizer(),
        like="tiny",
        name="narrow",
        progress=QUIET,
    )
    with pytest.raises(NeuroncatError, match="run narrow has 2 of 40"):
        ablate(catalog, "base", run="narrow")


@pytest.mark.parametrize("form", SCRIPTS)
def test_each_script_reproduces_our_ablation(trained, tmp_path, form, monkeypatch, capsys):
    name = '"""\'); raise SystemExit #'
    bag = save_bag(
        trained,
        name,
        compose.of_neurons(
            trained, [(place, layer, n) for n in range(9) for layer in (1, 0) for place in (0, 1)]
        ),
    )
    summary = ablate(trained, bag, on="b > 3", sample=6, progress=QUIET)
    text = export(trained, bag, form, experiment=True)
    assert "import neuroncat" not in text
    (tmp_path / "script.py").write_text(text)
    script = runpy.run_path(tmp_path / "script.py")
    model, _ = script["load"]()
    ours = {
        (row["a"], row["b"]): row["logit_change"]
        for row in trained.sql("FROM ablation_results WHERE arm = 'bag'")
    }
    for prompt in script["BAG"]["experiment"]["prompts"]:
        before, after = (
            script["ablated_logits"](model, prompt, neurons) for neurons in ([], script["BAG"]["neurons"])
        )
        change = (after - before)[prompt["positions"][::-1], prompt["answer_ids"]].sum()
        assert float(change) == pytest.approx(ours[prompt["a"], prompt["b"]], abs=1e-3)

    monkeypatch.setattr("sys.argv", ["script.py"])
    script["main"]()
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if "expected" in line]
    assert (
        [line[5] for line in lines]
        == [line[-1][:-1] for line in lines]
        == [f"{row['after']:.3f}" for row in summary]
    )


@pytest.mark.parametrize("with_grids", [True, False])
def test_steering_matches_plain_hooks(adder, trained, with_grids):
    chosen = trained.sql(
        f"SELECT place, layer, neuron FROM neurons WHERE place = 0 AND layer = 1 AND (has_grid OR {not with_grids})"
    )
    bag = save_bag(trained, "units", compose.of_neurons(trained, [tuple(row.values()) for row in chosen]))
    summary = steer(trained, bag, [3, 8], progress=QUIET)
    fitting = trained.sql("FROM prompts WHERE NOT held_out")
    activations = torch.stack(
        [tiny.plain_pass(adder[0], row["token_ids"] + row["answer_ids"])[1][1, -2] for row in fitting]
    )
    means = {
        digit: activations[[row["result"] % 10 == digit for row in fitting]].mean(0) for digit in range(10)
    }
    rows = trained.sql("FROM steering_results JOIN prompts USING (run, a, b)")
    agree = []
    for row in rows:
        shift = means[row["chosen"]] - means[row["result"] % 10]
        logits = answer_logits(
            adder[0], row, {neuron: lambda x, by=shift[neuron.neuron]: x + by for neuron in bag.neurons}
        )
        agree.append(
            row["said"] == (str(row["result"])[:-1] + tiny.tokenizer().decode(logits[-2].argmax())).strip(" ")
        )
        assert row["held_out"] and row["result"] % 10 != row["chosen"]
        assert row["followed"] == (row["said"].isdigit() and int(row["said"]) % 10 == row["chosen"])
    assert np.mean(agree) >= (0.95 if with_grids else 1)  # stored grids are rounded
    assert (
        summary[0]["followed"]
        == np.mean([row["followed"] for row in rows if row["chosen"] == 3])
        > summary[0]["before"]
    )
    with pytest.raises(NeuroncatError, match="no fitting prompt has result % 10 = 11"):
        steer(trained, bag, 11)
    with pytest.raises(NeuroncatError, match=r"places \(1\) can change"):
        steer(trained, save_bag(trained, "tens", compose.of_neurons(trained, [(1, 1, 1)])), np.int64(3))
    with pytest.raises(NeuroncatError, match="not saved"):
        steer(trained, bag.narrowed(None, 3), 3)
    with pytest.raises(NeuroncatError, match="`result` alone"):
        steer(trained, bag, 1, "a % 10")


def test_a_stored_explanation_agrees_with_the_model_and_adds_up(trained):
    stored, live = (explain(trained, "7+8", live=live) for live in (False, True))
    assert (stored.live, live.live, stored.answer, live.answer) == (False, True, "15", "15")
    for ours, true in zip(stored.tokens, live.tokens, strict=True):
        assert (ours.logit, ours.lead) == pytest.approx((true.logit, true.lead), abs=1e-3)
        [grids], (every, heads) = ours.parts, true.parts
        assert (len(every.lead), len(heads.lead)) == (96, 8)
        for field in ("direct_logit", "lead"):
            assert getattr(grids, field) == pytest.approx(
                getattr(every, field)[grids.layer * 48 + grids.index], abs=0.02, rel=0.02
            )
        for explanation in (stored, live):
            assert sum(
                row["direct_logit"] for row in explanation.rows(trained) if row["place"] == ours.place
            ) == pytest.approx(ours.logit, abs=1e-3)


def test_an_explanation_shows_each_neurons_labels_and_whether_they_hold(shared_catalog):
    holding = {
        row["heuristic"] for row in shared_catalog.sql("FROM prompt_heuristics WHERE a = 9 AND b = 14")
    }
    expected = {}
    for row in shared_catalog.sql("FROM neuron_labels ORDER BY turn"):
        text = f"{'high' if row['polarity'] > 0 else 'low'} if {row['heuristic']}"
        expected.setdefault((row["place"], row["layer"], row["neuron"]), []).append(
            text if row["heuristic"] in holding else f"[{text}]"
        )
    rows = [row for row in explain(shared_catalog, "9 + 14").rows(shared_catalog) if row["part"] == "neuron"]
    assert {row["place"] for row in rows if row["labels"]} == {0, 1}
    assert all(
        row["labels"] == "; ".join(expected.get((row["place"], row["layer"], row["index"]), []))
        for row in rows
    )


def test_a_wrong_answer_is_explained_against_the_right_token(adder, trained):
    explanation, words = explain(trained, "23 + 45"), tiny.tokenizer()
    ids = words.encode("<s>23+45=")
    written = words.decode(
        adder[0].generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)[0, len(ids) :]
    )
    assert (explanation.live, explanation.correct) == (True, False)
    assert written.startswith(explanation.answer.removesuffix("..."))
    logits, first = tiny.plain_pass(adder[0], ids)[0][-1], explanation.tokens[0]
    assert first.lead == pytest.approx(float(logits.max() - logits[words.encode("6")[0]]), abs=1e-3)
    assert first.lead > 0
    assert "over the right token, '6'" in explanation.describe(trained)


def test_a_recorded_grid_is_the_models(catalog):
    [row] = catalog.sql(
        "SELECT place, layer, neuron FROM neurons WHERE place = 1 AND layer = 1 AND rank = 48"
    )
    neuron = tuple(row.values())
    assert (record(catalog, [neuron], progress=QUIET), record(catalog, [neuron])) == ([neuron], [])
    grid = catalog.grid(**row)
    for prompt in catalog.sql("FROM prompts WHERE a = 12"):
        true = tiny.plain_pass(tiny.model(), prompt["token_ids"] + prompt["answer_ids"])[1][
            1, -3, row["neuron"]
        ]
        assert grid.values[12, prompt["b"]] == pytest.approx(
            float(true), abs=float(np.ptp(grid.values[~grid.missing])) / 500 + 1e-5
        )
    assert (
        len(catalog.sql("FROM neuron_outputs WHERE layer = 1 AND neuron = $neuron", neuron=row["neuron"]))
        == 1
    )
    assert len(similar(catalog, **row)) == 8


def test_merging_brings_runs_bags_and_results_once(catalog, trained, tmp_path):
    for own in (catalog, trained):
        save_bag(own, "mine", compose.of_neurons(own, [(0, 1, 2), (0, 1, 3)]))
        ablate(own, "mine", on="a > 2", sample=3, progress=QUIET)
    joined = Catalog(tmp_path / "joined.duckdb")
    assert [
        row["stored_as"] for row in merge(joined, catalog.path, trained.path) if row["kind"] == "bag"
    ] == ["mine", "mine-2"]
    [last] = catalog.sql(
        "SELECT place, layer, neuron FROM neurons WHERE place = 0 AND layer = 0 AND rank = 48"
    )
    record(catalog, [tuple(last.values())], progress=QUIET)
    assert not any(row["added"] for row in merge(joined, catalog.path, trained.path))
    for table in tables_with("run"):
        query = f"SELECT COLUMNS(name -> name NOT IN ('bag', 'created')) FROM {table} WHERE run = $run ORDER BY ALL"
        for own in (catalog, trained):
            assert joined.sql(query, run=own.run().run) == own.sql(query, run=own.run().run)
    assert joined.sql("SELECT DISTINCT bag FROM ablation_results WHERE run != 'tiny'") == [{"bag": "mine-2"}]


def test_a_merge_takes_no_grid_whose_weights_are_on_other_tokens(catalog, shared_catalog, tmp_path):
    [last] = catalog.sql(
        "SELECT place, layer, neuron FROM neurons WHERE place = 0 AND layer = 0 AND rank = 48"
    )
    record(catalog, [tuple(last.values())], progress=QUIET)
    with catalog.session(write=True) as connection:
        connection.exec_driver_sql("UPDATE tokens SET weight_index = NULL WHERE weight_index = 10")
    joined = Catalog(tmp_path / "joined.duckdb")
    merge(joined, shared_catalog.path, catalog.path)
    assert joined.sql("FROM grids ORDER BY ALL") == shared_catalog.sql("FROM grids ORDER BY ALL")


def test_a_scripts_own_prompts_match_the_bags_heuristics(shared_catalog, tmp_path):
    [rule] = shared_catalog.sql(
        "SELECT heuristic FROM neuron_labels WHERE variable = 'result' ORDER BY ALL LIMIT 1"
    )
    bag = compose.where(shared_catalog, f"heuristic = '{rule['heuristic']}'")
    (tmp_path / "script.py").write_text(export(shared_catalog, bag, "hooks"))
    prompts = runpy.run_path(tmp_path / "script.py")["BAG"]["experiment"]["prompts"]
    holds = shared_catalog.matching(rule["heuristic"])
    assert prompts[0]["matches"]
    assert all(prompt["matches"] == holds[20 * prompt["a"] + prompt["b"]] for prompt in prompts)
