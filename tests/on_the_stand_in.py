"""Everything that runs a model, on the stand-in GPUs of `fake_device`, against the CPU's results.

The stand-in cannot be taken out of a process again, so `test_stand_in.py` runs this file in a process of its
own. To work on it, name it: `pytest tests/on_the_stand_in.py`.
"""

import gc
import logging
from functools import cache

import accelerate
import fake_device
import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from neuroncat import Catalog, NeuroncatError
from neuroncat.catalog.bags import save_bag
from neuroncat.catalog.compose import of_neurons
from neuroncat.ingest import Subject, ablate, explain, ingest, record, replay, steer, trace
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.studies import study

LAYERS, NEURONS = 2, 16
SETTINGS = {"operands": "0-9", "template": "spaced", "top": 6, "name": "run", "progress": QUIET}
BAG = [(0, layer, neuron) for layer in range(LAYERS) for neuron in (1, 2)]
EVERY_NEURON = [(0, layer, neuron) for layer in range(LAYERS) for neuron in range(NEURONS)]

# Each gets the catalog and the keywords that supply the model. What it returns and what it stores are compared.
ACTIONS = {
    "ablate": lambda catalog, **model: ablate(catalog, "bag", on="a < b", sample=8, progress=QUIET, **model),
    "steer": lambda catalog, **model: steer(catalog, "bag", to=3, sample=8, progress=QUIET, **model),
    "replay": lambda catalog, **model: replay(catalog, labels=3, sample=8, progress=QUIET, **model),
    "explain": lambda catalog, **model: explain(catalog, "17 + 8", live=True, **model).rows(catalog, 5),
    "trace": lambda catalog, **model: trace(catalog, "7 + 8", nodes=4, **model).edges,
    "record": lambda catalog, **model: record(catalog, EVERY_NEURON, progress=QUIET, **model),
    "studies": lambda catalog, **model: len(study(catalog, "all", sample=3, progress=QUIET, **model)),
}
PLACEMENTS = {
    "one": "Running on fake:1 in",
    "split": "Running on fake:0 and fake:1 in",
    "offloaded": "of weights offloaded",
}
OFFLOADED = {
    "model.embed_tokens": 0,
    "model.rotary_emb": 0,
    "model.layers": "cpu",
    "model.norm": "cpu",
    "lm_head": "cpu",
}
PROVENANCE = ["created", "device", "experiment", "identity", "model", "origin", "weights"]


@pytest.fixture
def same_rounding(monkeypatch):
    """One batch size and one attention kernel. In half precision, another rounding would choose other neurons."""
    monkeypatch.setattr("neuroncat.ingest.model.devices.batch_tokens", lambda _: 2048)
    with sdpa_kernel(SDPBackend.MATH):
        yield


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Gives all that one placement and precision return and store."""
    folder = tmp_path_factory.mktemp("stand-in")
    saved = tiny.save(folder / "model", tiny.model(num_hidden_layers=LAYERS, intermediate_size=NEURONS))

    @cache
    def outcome(placement, dtype):
        catalog = Catalog(folder / f"{placement}-{dtype}.duckdb")
        if placement in ("cpu", "offloaded"):
            model = {"model": in_memory(saved, dtype, placement), "tokenizer": tiny.tokenizer()}
            [run] = ingest(db=catalog, **model, **SETTINGS)
        else:
            model = {"device": {"one": "fake:1", "split": "auto"}[placement]}
            [run] = ingest(saved, catalog, dtype=dtype, **model, **SETTINGS)
        with catalog.session(write=True):  # connecting would take most of the time
            save_bag(catalog, "bag", of_neurons(catalog, BAG))
            subject = Subject(catalog, run, **model)
            returned = {name: action(catalog, subject=subject) for name, action in ACTIONS.items()}
        return returned | stored(catalog)

    return outcome


def in_memory(folder, dtype, placement):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    for weight in model.parameters():
        weight.data = (
            weight.data.clone()
        )  # in the file it is not aligned, and so its products round differently
    return accelerate.dispatch_model(model, OFFLOADED) if placement == "offloaded" else model


def stored(catalog):
    """Each table's rows, without the columns that say where and when they were made."""
    with catalog.session():
        tables = catalog.sql("SELECT table_name FROM duckdb_tables() WHERE estimated_size > 0")
        return {
            f"table {name}": catalog.sql(
                f"SELECT COLUMNS(name -> name NOT IN {PROVENANCE}) FROM {name} ORDER BY rowid"
            )
            for name in (row["table_name"] for row in tables)
        }


def differences(found, expected, where=""):
    if isinstance(expected, dict) and found.keys() == expected.keys():
        for key in expected:
            yield from differences(found[key], expected[key], f"{where} {key}")
    elif isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            yield from differences(*pair, f"{where} {index}")
    elif found != (pytest.approx(expected, 1e-4, 1e-5, nan_ok=True) if type(expected) is float else expected):
        yield f"{where}: {found!r:.100} for {expected!r:.100}"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_every_result_is_the_cpus(outcomes, same_rounding, placement, dtype, caplog):
    expected = outcomes("cpu", dtype)
    assert all(expected.values()) and {"table stored_labels", "table patching_effects"} < expected.keys()
    caplog.clear()
    with caplog.at_level(logging.INFO, "neuroncat"):
        found = outcomes(placement, dtype)
    said = [entry.message for entry in caplog.records if entry.name.startswith("neuroncat")]
    assert [PLACEMENTS[placement] in line and dtype in line for line in said] == [True, True], said
    wrong = list(differences(found, expected))
    assert not wrong, "\n".join(wrong[:20])


class OwnDictionary:
    def __init__(self, device):
        self.W_dec = torch.randn(24, 32, generator=torch.Generator().manual_seed(0)).to(device)

    def encode(self, inputs):
        return (inputs @ self.W_dec.T - 1).relu()


def test_features_on_a_split_model_are_the_cpus(same_rounding, tmp_path):
    saved = tiny.save(tmp_path / "model", tiny.model(intermediate_size=NEURONS))
    found = []
    for device, held_on in (("cpu", "cpu"), ("auto", "fake:0")):
        catalog = Catalog(tmp_path / f"{device}.duckdb")
        dictionary = dict.fromkeys(("layers.0", "layers.1.mlp"), OwnDictionary(held_on))
        ingest(saved, catalog, dictionary=dictionary, device=device, **SETTINGS)
        found.append(stored(catalog))
    assert not list(differences(*found))


@pytest.fixture
def small_gpu(monkeypatch):
    """Leaves one GPU, of 48 MB."""
    gc.collect()
    memory = fake_device.MEMORY[0]
    monkeypatch.setattr(fake_device, "COUNT", 1)
    monkeypatch.setattr(memory, "limit", 48_000_000)
    memory.peak = memory.used
    return memory


def test_a_model_three_times_the_gpus_memory_is_ingested_and_studied(small_gpu, tmp_path):
    model = tiny.model(hidden_size=1024, num_hidden_layers=9, num_key_value_heads=4, intermediate_size=16)
    for weight in model.parameters():
        weight.data /= (
            6 if weight.ndim == 2 else 1
        )  # or its attention is all or nothing, and rounding decides
    size = sum(weight.nbytes for weight in model.parameters())
    assert size > 3 * small_gpu.limit
    saved, options = tiny.save(tmp_path / "model", model), SETTINGS | {"operands": "0-7", "template": "bare"}
    with pytest.raises(NeuroncatError, match=r"needs \d+ MB of memory on fake:0.*`device=` to auto"):
        ingest(saved, tmp_path / "whole.duckdb", **options)

    def results(device):
        catalog = Catalog(tmp_path / f"{device}.duckdb")
        [run] = ingest(saved, catalog, device=device, **options)
        study(catalog, "patching", sample=2, top=1, device=device, progress=QUIET)
        figures = (
            "SELECT effect FROM neurons ORDER BY place, layer, neuron",
            "SELECT estimate FROM patching_effects ORDER BY layer, head, position",
            "SELECT effect FROM patching_effects ORDER BY layer, head, position",
        )
        return run.device, [catalog.arrays(query).popitem()[1] for query in figures]

    (device, found), (_, expected) = results("auto"), results("cpu")
    assert device == "fake:0"
    for ours, theirs in zip(found, expected, strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)
    print(f"A model of {size:,} bytes took {small_gpu.peak:,} of the GPU.")


@pytest.mark.parametrize("room", [{0: "60KB", "cpu": "1GB"}, {"cpu": "60KB"}], ids=["host", "disk"])
def test_an_adapter_on_an_offloaded_model(model_folder, tmp_path, monkeypatch, caplog, room):
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(tiny.model(), lora).save_pretrained(tmp_path / "lora")
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    caplog.set_level(logging.INFO, "neuroncat")

    def effects(name, **where):
        catalog, options = Catalog(tmp_path / name), SETTINGS | {"operands": "0-3"}
        ingest(model_folder, catalog, adapter=tmp_path / "lora", **where, **options)
        return catalog.arrays("SELECT effect FROM neurons ORDER BY place, layer, neuron")["effect"]

    np.testing.assert_allclose(effects("offloaded", max_memory=room), effects("whole", device="cpu"), 1e-3)
    assert f"on {'fake:0' if 0 in room else 'cpu'} in float32" in caplog.text
    assert not list(here.iterdir()), "PEFT left to itself copies the model into the current folder"


def test_the_check_passes_on_a_sound_gpu(command):
    code, out, err = command("check-device", "--dtype", "bf16")
    assert code == 0 and "False" not in out and "fake:0 multiplies matrices at" in out
    assert "Running on fake:0 in bfloat16." in err


def test_the_check_fails_on_a_gpu_that_rounds_its_products(command, monkeypatch):
    monkeypatch.setattr(fake_device, "TF32", True)
    code, _, err = command("check-device", "--device", "fake:1")
    assert code == 1 and "fake:1 in float32 differs from the CPU in: sweep: answer logits" in err
