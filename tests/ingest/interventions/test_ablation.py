"""Ablation and the exported scripts, against plain hooks on one prompt at a time."""

import runpy

import numpy as np
import pytest
import tiny
from naive import answer_logits

from neuroncat import Catalog, NeuroncatError
from neuroncat.catalog import compose
from neuroncat.catalog.bags import coverage, delete_bag, save_bag
from neuroncat.catalog.export import SCRIPTS, export
from neuroncat.catalog.merge import merge
from neuroncat.catalog.store.schema import tables_with
from neuroncat.ingest import Subject, ablate, ingest, record, shrink
from neuroncat.ingest.progress import QUIET


def assert_results_match_plain_hooks(catalog, model, run):
    rows = catalog.sql("FROM ablation_results JOIN prompts USING (run, a, b) WHERE run = $run", run=run)
    neurons = catalog.sql(
        "FROM ablation_neurons JOIN neurons USING (run, place, layer, neuron) WHERE run = $run", run=run
    )
    assert rows
    for row in rows:
        changes = {
            (n["place"], n["layer"], n["neuron"]): lambda x, n=n, row=row: {
                "mean": n["fitting_mean"],
                "zero": 0,
                "clamp": -2.5,
                "scale": -2.5 * x,
            }[row["mode"]]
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


@pytest.mark.parametrize("mode", ["mean", "zero", "clamp", "scale"])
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
    value = None if mode in ("mean", "zero") else -2.5
    for _ in range(2):
        summary = ablate(
            trained, "top", on="a > 4", mode=mode, value=value, sizes=[3, 40], sample=12, progress=QUIET
        )
    rows = assert_results_match_plain_hooks(trained, adder[0], trained.run().run)
    assert len(rows) == sum(row["n"] for row in summary)  # the repeat stored nothing twice
    [worst] = (row for row in summary if (row["prompts"], row["arm"], row["size"]) == ("matching", "bag", 40))
    outcomes = [row["correct"] for row in rows if row["a"] > 4 and (row["arm"], row["size"]) == ("bag", 40)]
    assert worst["low"] <= worst["after"] == np.mean(outcomes) < worst["high"] < worst["before"]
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
    ablate(catalog, "base", run=run, sample=4, model=tiny.save(tmp_path / "saved", other), progress=QUIET)
    assert_results_match_plain_hooks(catalog, other, run.run)
    with pytest.raises(NeuroncatError, match="does not have the weights"):
        ablate(
            catalog, "base", run=run, model=tiny.save(tmp_path / "else", tiny.model(seed=2)), progress=QUIET
        )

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


@pytest.mark.parametrize(
    ("form", "how"), list(zip(SCRIPTS, [{}, {"mode": "zero"}, {"mode": "scale", "value": 3}], strict=True))
)
def test_each_script_reproduces_our_ablation(trained, tmp_path, form, how, monkeypatch, capsys):
    name = '"""\'); raise SystemExit #'
    bag = save_bag(
        trained,
        name,
        compose.of_neurons(
            trained, [(place, layer, n) for n in range(9) for layer in (1, 0) for place in (0, 1)]
        ),
    )
    summary = ablate(trained, bag, on="b > 3", sample=6, **how, progress=QUIET)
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


def test_a_scripts_own_prompts_match_the_bags_heuristics(shared_catalog, tmp_path):
    [rule] = shared_catalog.sql("SELECT active_when FROM neuron_labels WHERE is_primary ORDER BY ALL LIMIT 1")
    bag = compose.where(shared_catalog, f"active_when = $${rule['active_when']}$$")
    (tmp_path / "script.py").write_text(export(shared_catalog, bag, "hooks"))
    prompts = runpy.run_path(tmp_path / "script.py")["BAG"]["experiment"]["prompts"]
    holds = shared_catalog.matching(rule["active_when"])
    assert prompts[0]["matches"]
    assert all(prompt["matches"] == holds[20 * prompt["a"] + prompt["b"]] for prompt in prompts)


def test_merging_brings_runs_bags_and_results_once(catalog, trained, tmp_path):
    for source in (catalog, trained):
        save_bag(source, "mine", compose.of_neurons(source, [(0, 1, 2), (0, 1, 3)]))
        ablate(source, "mine", on="a > 2", sample=3, progress=QUIET)
    joined = Catalog(tmp_path / "joined.duckdb")
    assert [
        row["stored_as"] for row in merge(joined, catalog.path, trained.path) if row["kind"] == "bag"
    ] == ["mine", "mine-2"]
    [last] = catalog.sql(
        "SELECT place, layer, neuron FROM neurons WHERE place = 0 AND layer = 0 AND rank = 48"
    )
    record(catalog, [tuple(last.values())], progress=QUIET)
    assert not any(row["added"] for row in merge(joined, catalog.path, trained.path))
    columns = "COLUMNS(name -> name NOT IN ('bag', 'created', 'experiment'))"
    for source in (catalog, trained):
        with joined.session(), source.session():
            run = source.run().run
            for table in tables_with("run"):
                query = f"SELECT {columns} FROM {table} WHERE run = $run ORDER BY ALL"
                assert joined.sql(query, run=run) == source.sql(query, run=run)
    assert joined.sql("SELECT DISTINCT bag FROM ablation_results WHERE run != 'tiny'") == [{"bag": "mine-2"}]


def test_the_smallest_bag_reaches_the_fall_and_one_neuron_fewer_does_not(adder, trained, command):
    bag = save_bag(trained, "large", compose.for_prompts(trained, "a < 6", limit=40))
    rows, means = (
        trained.sql("FROM prompts WHERE a < 6 AND NOT held_out"),
        trained.neuron_values(bag.run, "fitting_mean"),
    )

    def right(size):
        changes = {
            neuron: lambda _, neuron=neuron: float(means[neuron]) for neuron in list(bag.neurons)[:size]
        }
        said = [answer_logits(adder[0], row, changes).argmax(1).tolist() for row in rows]
        return sum(
            ids[:-1] == row["answer_ids"] and not tiny.tokenizer().decode(ids[-1]).isdigit()
            for ids, row in zip(said, rows, strict=True)
        )

    code, out, err = command("bag", "shrink", "large", "small", "--fall", 0.25, "--db", trained.path)
    assert code == 0, err
    size = len(trained.sql("FROM bag_neurons WHERE bag = 'small'"))
    assert "others" in out and right(size) <= 0.75 * right(0) < right(size - 1)
    with pytest.raises(NeuroncatError, match="the whole bag loses only"):
        shrink(trained, bag.narrowed(None, 1), 1, progress=QUIET)


def test_a_bag_whose_labels_cover_every_prompt_still_has_others(trained):
    bag = save_bag(trained, "wide", compose.where(trained, "place = 0"))
    assert coverage(trained, bag).values.min() > 0
    assert {row["prompts"] for row in ablate(trained, bag, sample=5, progress=QUIET)} == {
        "matching",
        "others",
    }


def test_the_objects_of_a_replaced_run_are_refused(catalog, tmp_path):
    old, bag = catalog.run(), compose.of_neurons(catalog, [(0, 1, 2)])
    subject = Subject(catalog, old)
    options = {"operands": "0-5", "template": "bare", "top": 2, "progress": QUIET}
    ingest(tiny.model(seed=3), catalog, tokenizer=tiny.tokenizer(), name="tiny", overwrite=True, **options)
    for use in (
        lambda: record(catalog, [(0, 1, 40)], old, subject=subject),
        lambda: save_bag(catalog, "stale", bag),
        lambda: catalog.grids(run=old),
    ):
        with pytest.raises(NeuroncatError, match="has been replaced"):
            use()
