"""Models from files: adapters, tokenizers, .bin weights, folders that move, and the scripts that load them."""

import json
import runpy
import shutil
from dataclasses import replace

import peft
import pytest
import tiny
import torch
import zoo
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from neuroncat import Catalog, NeuroncatError
from neuroncat.catalog import compose
from neuroncat.catalog.bags import save_bag
from neuroncat.catalog.export import export
from neuroncat.ingest import ingest
from neuroncat.ingest.model.loading import find_model, model_of
from neuroncat.ingest.progress import QUIET

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
SMALL = {"operands": "0-5", "template": "bare", "top": 3, "progress": QUIET}
IDS = torch.tensor([[0, 5, 66, 7, 70]])


def gives_the_logits_of(source, model):
    network = source.load()
    with network.borrowed():
        ours = network.forward({"input_ids": IDS, "use_cache": False}, torch.arange(5), {}).logits
        return torch.allclose(ours, model(input_ids=IDS).logits[0], atol=1e-4)


def lora(model, folder, targets=("down_proj", "q_proj"), **settings):
    config = peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(folder)
    return adapted


def pickled(folder, weights):
    (folder / "model.safetensors").unlink(missing_ok=True)
    torch.save(weights, folder / "pytorch_model.bin")
    return folder


def test_a_lora_on_a_tied_unembedding_leaves_the_embedding_alone(tmp_path):
    base = tiny.save(tmp_path / "base", model := tiny.model(tie_word_embeddings=True))
    adapted = lora(model, tmp_path / "lora", ["lm_head"])
    assert gives_the_logits_of(find_model(base, adapter=tmp_path / "lora"), adapted)


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}])
def test_a_lora_with_added_tokens_brings_its_embedding_and_tokenizer(tmp_path, model_folder, settings):
    model, words = find_model(model_folder, device="cpu").load().model, tiny.tokenizer()
    words.add_special_tokens({"pad_token": "<pad>"})
    model.resize_token_embeddings(len(words), pad_to_multiple_of=16, mean_resizing=False)
    adapted = lora(model, tmp_path, **settings)
    words.save_pretrained(tmp_path)
    assert gives_the_logits_of(source := find_model(tmp_path, device="cpu"), adapted)
    assert source.tokenizer.pad_token == "<pad>"


def test_a_lora_on_a_model_that_is_offloaded_to_disk(tmp_path, model_folder):
    adapted = lora(tiny.model(), tmp_path)
    source = find_model(model_folder, adapter=tmp_path, device="cpu", max_memory={"cpu": "60KB"})
    assert gives_the_logits_of(source, adapted)
    assert any(weight.untyped_storage().filename for weight in source.model.parameters())


@pytest.mark.parametrize(
    "damage",
    [
        lambda weights: {key.replace("layers", "blocks"): value for key, value in weights.items()},
        lambda weights: dict(list(weights.items())[1:]),
        lambda weights: weights | {key.replace("q_proj", "k_proj"): x.clone() for key, x in weights.items()},
    ],
)
def test_a_lora_that_does_not_fit_whole_is_refused(tmp_path, model_folder, damage):
    lora(tiny.model(), tmp_path)
    save_file(damage(load_file(path := tmp_path / "adapter_model.safetensors")), path)
    with pytest.raises(NeuroncatError, match=r"cannot load the adapter .* adapter keys"):
        find_model(model_folder, adapter=tmp_path).load()


def test_a_saved_soft_prompt_is_refused(tmp_path, model_folder):
    config = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    peft.get_peft_model(tiny.model(), config).save_pretrained(tmp_path)
    with pytest.raises(NeuroncatError, match="prompt tuning works on the whole prompt"):
        find_model(model_folder, adapter=tmp_path)


def test_a_checkpoint_without_a_tokenizer_is_given_one(tmp_path, model_folder, command):
    tiny.model("gpt2").save_pretrained(tmp_path / "step")
    tiny.tokenizer(whole_numbers=True).save_pretrained(tmp_path / "large")
    arguments = ("ingest", tmp_path / "step", "--operands", "0-12", "--db", tmp_path / "c.duckdb")
    assert "has no tokenizer: name one with --tokenizer" in command(*arguments)[2]
    assert "the tokenizer is not this model's" in command(*arguments, "--tokenizer", tmp_path / "large")[2]
    assert command(*arguments, "--tokenizer", model_folder, "--template", "bare")[0] == 0
    assert model_of(Catalog(tmp_path / "c.duckdb").run()).tokenizer.decode([3, 4]) == "12"


@pytest.mark.parametrize("name", ["Llava", "Emu3", "AudioFlamingo3"])
def test_a_language_model_inside_a_multimodal_one_is_loaded(tmp_path, name):
    model = zoo.model(f"{name}ForConditionalGeneration")
    lent = find_model(model, tiny.tokenizer())
    assert gives_the_logits_of(saved := find_model(tiny.save(tmp_path, model), device="cpu"), model)
    assert find_model(saved.model, saved.tokenizer).weights == lent.weights


def test_a_quantised_checkpoint_names_the_library_that_it_lacks(tmp_path):
    config = json.loads((tiny.save(tmp_path, tiny.model()) / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(NeuroncatError, match=r"cannot load .*GPTQ"):
        find_model(tmp_path).load()


def test_bin_weights_are_read_and_tell_checkpoints_apart(tmp_path):
    tiny.save(tmp_path, tiny.model())
    seen = set()
    for model in (tiny.model(seed=1), tiny.model(seed=2)):
        source = find_model(pickled(tmp_path, model.state_dict()), device="cpu")
        assert gives_the_logits_of(source, model)
        seen.add(source.weights)
    assert len(seen) == 2


def test_a_bin_file_that_holds_more_than_weights_is_refused(tmp_path):
    weights = tiny.model().state_dict() | {"extra": Catalog}
    with pytest.raises(NeuroncatError, match="holds more than weights"):
        find_model(pickled(tiny.save(tmp_path, tiny.model()), weights)).load()


def test_bin_weights_are_not_fetched_on_a_catalogs_word(tmp_path, catalog, monkeypatch):
    commit, model = "a" * 40, tiny.model()
    snapshot = tiny.save(tmp_path / "models--lab--tiny" / "snapshots" / commit, model)
    (snapshot / "model.safetensors").unlink()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    run = replace(catalog.run(), model="lab/tiny", origin="hub", commit=commit, weights=commit)
    with pytest.raises(NeuroncatError, match="not downloaded just because a catalog names them"):
        model_of(run).load()
    with pytest.raises(NeuroncatError, match="cannot load lab/tiny"):  # it was asked for, but there is no hub
        model_of(run, "lab/tiny").load()
    pickled(snapshot, model.state_dict())
    assert gives_the_logits_of(model_of(run, device="cpu"), model)


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """A run with an adapter and a tokenizer of its own, whose three folders have moved together."""
    root = tmp_path_factory.mktemp("moved")
    old, catalog = root / "old", Catalog(root / "c.duckdb")
    tiny.model().save_pretrained(old / "model")
    tiny.tokenizer().save_pretrained(old / "words")
    lora(tiny.model(), old / "lora")
    options = SMALL | {
        "operands": "0-9",
        "adapter": old / "lora",
        "tokenizer": old / "words",
        "device": "cpu",
    }
    ingest(old / "model", catalog, **options)
    save_bag(catalog, "one", compose.of_neurons(catalog, [(0, 1, 3)]))
    return catalog, old.rename(root / "new")


@pytest.mark.parametrize(
    ("arguments", "folder"),
    [
        (["ablate", "one", "--on", "a < 5"], "model"),
        (["steer", "one", "--to", "3"], "lora"),
        (["explain", "3 + 4", "--live"], "words"),
        (["record", *(f"0:{neuron}" for neuron in range(48))], "model"),
        (["study", "patching", "--sample", "4"], "model"),
        (["export", "one", "--experiment"], "model"),
    ],
)
def test_a_command_is_told_where_the_model_has_moved(moved, tmp_path, command, arguments, folder):
    catalog, new = moved
    db = shutil.copy(catalog.path, tmp_path)
    assert "give its folder as --model" in command(*arguments, "--db", db)[2]
    code, _, err = command(*arguments, "--db", db, "--model", new / folder)
    assert code == 0, err


def test_another_model_is_not_taken_for_the_moved_one(moved):
    catalog, new = moved
    tiny.model(seed=1).save_pretrained(new / "other")
    with pytest.raises(NeuroncatError, match="does not have the weights"):
        model_of(catalog.run(), new / "other")


@pytest.mark.parametrize("form", ["hooks", "transformer-lens"])
def test_a_script_runs_the_very_model_or_stops(moved, tmp_path, form):
    catalog, new = moved
    (tmp_path / "script.py").write_text(export(catalog, "one", form), encoding="utf-8")
    script = runpy.run_path(str(tmp_path / "script.py"))
    base, adapter, words = (str(new / name) for name in ("model", "lora", "words"))
    logits = script["load"](base, adapter, words)[0](IDS)
    expected = lora(tiny.model(), tmp_path)(IDS).logits
    assert torch.allclose(getattr(logits, "logits", logits), expected, atol=1e-4)
    with pytest.raises(SystemExit, match="Usage"):
        script["load"]()
    script["BAG"]["run"] |= {"origin": "memory", "adapter": None}
    with pytest.raises(SystemExit, match="was in memory"):
        script["load"]()
    with pytest.raises(SystemExit, match="is not the model that this run measured"):
        script["load"](base, None, words)
