import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
import tiny
import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Regex, pre_tokenizers

from neuroncat import Catalog, NeuroncatError
from neuroncat.catalog.heuristics import Range, families
from neuroncat.catalog.store import file
from neuroncat.catalog.store.schema import tables_with
from neuroncat.catalog.summary import summary
from neuroncat.catalog.writer import write_run
from neuroncat.ingest import ingest
from neuroncat.ingest.model.loading import Source
from neuroncat.ingest.progress import QUIET, Progress

SMALL = {"operands": "0-5", "template": "bare", "top": 3, "progress": QUIET}
SHARED = {"operands": "0-19", "template": "spaced", "top": 12, "device": "cpu"}
NEURONS = (
    "SELECT mean_activation, direct_logit, effect FROM neurons WHERE run = $run ORDER BY place, layer, neuron"
)


class Heard(Progress, list):
    def say(self, message):
        self.append(message)


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(Source, "load", lambda _: pytest.fail("the model was loaded"))


def test_a_finished_run_is_skipped(catalog, model_folder, no_loading):
    heard = Heard()
    assert ingest(model_folder, catalog.path, **SHARED, progress=heard) == catalog.runs()
    assert heard == ["Skipped: run tiny already has these weights and settings."]


def test_another_method_or_other_families_make_a_new_run(tmp_path, model_folder, monkeypatch):
    def made():
        return ingest(model_folder, tmp_path / "c.duckdb", **SMALL)[0]

    with monkeypatch.context() as earlier:
        earlier.setattr("neuroncat.ingest.run.settings.METHOD", 1)
        old = made()
    new = made()
    families.family("mine")(lambda _: [Range("a - b", 1, 2)])
    try:
        extended = made()
    finally:
        families.FAMILIES.pop()
    assert old.method == 1 < new.method
    assert len({old.run, new.run, extended.run}) == 3
    assert made() == new


def test_the_same_command_gives_the_same_catalog(catalog, shared_catalog, model_folder):
    [again] = ingest(model_folder, catalog.path, **SHARED, overwrite=True, progress=QUIET)
    assert again.created > shared_catalog.run().created
    with catalog.session(), shared_catalog.session():
        for table in set(tables_with("run")) - {"runs"}:
            assert catalog.sql(f"FROM {table} ORDER BY ALL") == shared_catalog.sql(
                f"FROM {table} ORDER BY ALL"
            )


def test_retrained_weights_are_a_new_run(tmp_path):
    db, folder = tmp_path / "c.duckdb", tmp_path / "model"
    names = [ingest(tiny.save(folder, tiny.model(seed=seed)), db, **SMALL)[0].run for seed in (0, 1, 0)]
    assert names == ["model-add", "model-add-2", "model-add"]


def test_a_model_in_memory_is_left_as_it_was_and_known_by_its_weights(tmp_path):
    model, db = tiny.model("gpt2").train(), tmp_path / "c.duckdb"
    modules = list(model.modules())
    [first], [second] = (ingest(model, db, tokenizer=tiny.tokenizer(), **SMALL) for _ in range(2))
    assert first == second
    assert list(model.modules()) == modules
    assert all(
        module.training and not module._forward_hooks and not module._forward_pre_hooks for module in modules
    )
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert model.config._attn_implementation == "sdpa"
    model.transformer.h[1].mlp.c_fc.weight.data[3, 4] += 1e-3
    assert ingest(model, db, tokenizer=tiny.tokenizer(), **SMALL)[0].weights != first.weights


def test_a_lora_adapter_is_the_same_from_a_folder_in_memory_and_merged(tmp_path, model_folder):
    lora = LoraConfig(r=2, target_modules=["down_proj", "q_proj"], init_lora_weights=False)
    adapted, catalog = get_peft_model(tiny.model(), lora), Catalog(tmp_path / "c.duckdb")
    adapted.save_pretrained(tmp_path / "lora")
    runs = [
        *ingest(model_folder, catalog.path, device="cpu", **SMALL),
        *ingest(model_folder, catalog.path, adapter=tmp_path / "lora", device="cpu", **SMALL),
        *ingest(adapted, catalog.path, tokenizer=tiny.tokenizer(), **SMALL),
        *ingest(adapted.merge_and_unload(), catalog.path, tokenizer=tiny.tokenizer(), **SMALL),
    ]
    base, *others, merged = (catalog.frame(NEURONS, run=run.run).to_numpy() for run in runs)
    assert len(catalog.runs()) == 4
    assert base != pytest.approx(merged, abs=1e-2)
    assert all(other == pytest.approx(merged, abs=1e-3) for other in others)


@pytest.mark.parametrize("shape", ["llama", "gpt2"])
def test_a_bridge_gives_what_its_model_gives(tmp_path, shape):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    model, catalog = tiny.model(shape), Catalog(tmp_path / "c.duckdb")
    bridge = build_bridge_from_module(model, type(model).__name__, hf_config=model.config)
    runs = [
        ingest(each, catalog.path, tokenizer=tiny.tokenizer(), **SMALL)[0]
        for each in (bridge, tiny.model(shape))
    ]
    bridged, plain = (catalog.frame(NEURONS, run=run.run).to_numpy() for run in runs)
    assert bridged == pytest.approx(plain, abs=1e-3)
    heads = (
        "SELECT direct_logit, effect, attention_to_a FROM heads WHERE run = $run ORDER BY place, layer, head"
    )
    bridged, plain = (catalog.frame(heads, run=run.run).to_numpy() for run in runs)
    assert bridged == pytest.approx(plain, abs=1e-3)


def test_like_takes_prompts_split_and_grid_neurons(catalog, tmp_path):
    other = tiny.save(tmp_path / "other", tiny.model(seed=1))
    ingest(other, catalog.path, like="tiny", seed=5, name="other", progress=QUIET)
    for query in ("SELECT text, held_out FROM prompts", "SELECT place, layer, neuron FROM grids"):
        mine, theirs = (
            catalog.sql(f"{query} WHERE run = $run ORDER BY ALL", run=run) for run in ("other", "tiny")
        )
        assert mine == theirs


def test_a_model_that_cannot_add_gets_the_shortest_template_and_says_so(tmp_path):
    model, heard, db = tiny.model(), Heard(), tmp_path / "c.duckdb"
    model.lm_head.weight.data[2:12] = 0  # no digit is ever the top prediction
    for _ in range(2):
        [run] = ingest(model, db, tokenizer=tiny.tokenizer(), operands="0-5", top=3, progress=heard)
    assert (run.template_name, run.accuracy, run.false_label_rate) == ("bare", 0, None)
    assert any(message.startswith("Using the bare template") for message in heard)
    assert heard[-1].startswith("Skipped")
    assert "This model cannot do this task" in summary(Catalog(db))
    assert "too few prompts" in summary(Catalog(db))


def test_bfloat16_stays_close_to_float32(tmp_path, model_folder):
    catalog = Catalog(tmp_path / "c.duckdb")
    runs = [ingest(model_folder, catalog.path, dtype=dtype, **SMALL)[0] for dtype in ("bf16", "float32")]
    half, full = (catalog.frame(NEURONS, run=run.run).to_numpy() for run in runs)
    assert [run.dtype for run in runs] == ["bfloat16", "float32"]
    assert 0 < abs(half - full).mean() < 0.05 * abs(full).mean()


@pytest.mark.parametrize(
    ("shape", "settings", "reason"),
    [
        ("mixtral", {}, "mixture of experts"),
        ("qwen2_moe", {}, "mixture of experts"),
        ("mamba", {"state_size": 4}, "no attention heads"),
    ],
)
def test_a_model_without_readable_neurons_is_refused(tmp_path, shape, settings, reason):
    with pytest.raises(NeuroncatError, match=reason):
        ingest(tiny.model(shape, **settings), tmp_path / "c.duckdb", tokenizer=tiny.tokenizer(), **SMALL)


def test_a_non_finite_activation_is_an_error(tmp_path):
    model = tiny.model()
    model.model.layers[1].mlp.up_proj.weight.data[5] = torch.inf
    with pytest.raises(NeuroncatError, match="not finite"):
        ingest(model, tmp_path / "c.duckdb", tokenizer=tiny.tokenizer(), **SMALL)
    assert not (tmp_path / "c.duckdb").exists()


def test_missing_weights_are_not_filled_at_random(tmp_path):
    model = tiny.model()
    del model.model.layers[1].mlp.up_proj
    with pytest.raises(NeuroncatError, match="lacks 1 of its weights"):
        ingest(tiny.save(tmp_path / "model", model), tmp_path / "c.duckdb", **SMALL)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--operands", "99-0"], "reversed"),
        (["--operands", "0-99999999"], "too large"),
        (["--operands", "1000-9999"], "draw some with --sample"),
        (["--result", "a + b", "--ops", "add"], "give --ops or --result, not both"),
        (["--task", "missing.toml"], "cannot read missing.toml"),
        (["--operands", "0-0", "--ops", "div"], "fewer than two"),
        (["--ops", "add,pow"], "unknown operator or task 'pow'"),
        (["--template", "{a}+1="], "has no {b}"),
        (["--template", "{a}+{b}"], "ends in a number"),
        (["--template", "{a}+{b}=", "--ops", "mul"], "says add but the run is mul"),
        (["--template", "{a}+{b}=", "--ops", "add,sub"], "needs {op}"),
        (["--template", "{b}-{a}=", "--ops", "sub"], "must put {a} first"),
        (["--template", "{b} {word} {a} is ", "--ops", "add,div"], "must put {a} first"),
        (["--template", "{a}+{b}={result}"], "remove {result}"),
        (["--template", "x" * 200 + "{a}+{b}="], "context holds 128"),
        (["--template", "é{a}+{b}="], "no tokens for part of"),
        (["--device", "cuda:99"], "cannot be used"),
        (["--dtype", "int3"], "unknown dtype"),
        (["--top", "0"], "at least 1"),
        (["--chat"], "no chat template"),
        (["--chat", "--no-start-token"], "decides on the start token"),
        (["--tokenizer", "."], "has no tokenizer_config.json"),
        (["--revision", "v2"], "is a folder"),
        (["--adapter", "."], "has no adapter_config.json"),
        (["--name", "tiny"], "another run is named 'tiny'"),
        (["--like", "nothing"], "no run named 'nothing'; it has: tiny"),
        (["--like", "tiny", "--ops", "sub"], "--like sets"),
        (["--db", "no/such/folder/c.duckdb"], "does not exist"),
    ],
)
def test_bad_input_gets_one_line_before_the_model_loads(
    command, catalog, model_folder, no_loading, arguments, cause
):
    code, out, err = command("ingest", model_folder, "--db", catalog.path, *arguments)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert cause in err


def test_overwrite_replaces_no_more_than_one_run(catalog, model_folder, no_loading):
    write_run(catalog, replace(catalog.run(), run="other", identity="other", seed=1), {})
    with pytest.raises(NeuroncatError, match="other by its name and tiny by its settings"):
        ingest(model_folder, catalog, **SHARED | {"name": "other"}, overwrite=True)


def test_a_run_that_cannot_fit_is_refused_at_once(catalog, model_folder, no_loading, monkeypatch):
    monkeypatch.setattr("neuroncat.ingest.model.devices.free_bytes", lambda _: 10_000_000)
    with pytest.raises(NeuroncatError, match=r"needs \d+ MB of memory on .*, and 10 MB is free"):
        ingest(model_folder, catalog.path, operands="0-299")


def test_a_run_is_kept_when_another_program_holds_the_catalog(command, catalog, model_folder, monkeypatch):
    monkeypatch.setattr(file, "PATIENCE_SECONDS", 0.1)
    script = (
        "import duckdb, sys; held = duckdb.connect(sys.argv[1], read_only=True); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script, catalog.path], stdin=-1, stdout=-1) as notebook:
        notebook.stdout.readline()
        with pytest.raises(NeuroncatError, match=r"held open .* The run is kept") as refusal:
            ingest(model_folder, catalog.path, name="late", **SMALL)
        notebook.communicate(b"\n")
    assert command(*shlex.split(str(refusal.value).split("`")[1])[1:])[0] == 0
    assert [run.run for run in catalog.runs()] == ["tiny", "late"]


def test_another_tokenizer_is_another_run_and_uneven_answers_are_pointed_out(tmp_path):
    words, db = tiny.tokenizer(whole_numbers=True), tmp_path / "c.duckdb"
    model = tiny.model(words=words)
    pairs = tiny.tokenizer(whole_numbers=True)
    pairs.backend_tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,2}|[\s\S]"), "isolated")
    runs = [ingest(model, db, tokenizer=each, **SMALL | {"operands": "48-52"})[0] for each in (words, pairs)]
    assert [run.places for run in runs] == [1, 2]
    assert ["a place is a token and not a digit" in summary(Catalog(db), run) for run in runs] == [
        False,
        True,
    ]


def test_a_tokenizer_without_offsets_leaves_attention_unknown(tmp_path):
    words, db = transformers.ByT5Tokenizer(), tmp_path / "c.duckdb"
    ingest(tiny.model(words=words), db, tokenizer=words, **SMALL)
    assert Catalog(db).sql(
        "SELECT DISTINCT attention_to_a, effect > 0 AS moves FROM heads WHERE place = 0"
    ) == [{"attention_to_a": None, "moves": True}]
