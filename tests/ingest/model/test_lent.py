"""A model in memory is measured as it stands, however it is wrapped, hooked or configured, and left as it was."""

import copy
import json
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import peft
import pytest
import tiny
import torch
import xxhash
from transformer_lens.model_bridge.sources import build_bridge_from_module

from neuroncat import Catalog, NeuroncatError
from neuroncat.catalog import compose
from neuroncat.catalog.bags import save_bag
from neuroncat.ingest import ablate, ingest
from neuroncat.ingest.interventions.subject import Subject
from neuroncat.ingest.model.loading import find_model, model_of
from neuroncat.ingest.model.network import Site
from neuroncat.ingest.model.readout import Readout
from neuroncat.ingest.progress import QUIET

SMALL = {"operands": "0-5", "template": "bare", "top": 3, "progress": QUIET}
NEURONS = "SELECT mean_activation, direct_logit, effect FROM neurons ORDER BY place, layer, neuron"
IDS = torch.tensor([[0, 5, 66, 7, 70]])
WORDS = tiny.tokenizer()


def measured(model, db):
    ingest(model, db, tokenizer=WORDS, **SMALL)
    return Catalog(db).frame(NEURONS).to_numpy()


@pytest.fixture(scope="module")
def plainly(tmp_path_factory):
    return measured(tiny.model(), tmp_path_factory.mktemp("plain") / "c.duckdb")


def bridged(model):
    return build_bridge_from_module(model, type(model).__name__, hf_config=model.config)


def read(model):
    """Logits, neurons of layer 0, and what each of those adds directly to three logits."""
    network, seen = find_model(model, WORDS).load(), {}
    with network.borrowed():
        readout = Readout(network)
        hooks = {site: lambda x, site=site: seen.__setitem__(site, x.clone()) for site in network.sites()}
        logits = network.forward({"input_ids": IDS, "use_cache": False}, torch.arange(5), hooks).logits
        weights = readout.weights("neurons", 0, readout.directions(torch.tensor([3, 9, 40])))
        neurons = seen[Site("neurons", 0)]
        return logits, neurons, weights * neurons[-1] / readout.scale(seen)[-1]


def alike(ours, theirs):
    return all(torch.allclose(one, other, atol=1e-4) for one, other in zip(ours, theirs, strict=True))


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        torch.no_grad,
        lambda: torch.autocast("cpu"),
        lambda: default_dtype(torch.bfloat16),
    ],
)
def test_torchs_mode_changes_nothing(tmp_path, plainly, mode):
    model = tiny.model()
    with mode():
        assert measured(model, tmp_path / "c.duckdb") == pytest.approx(plainly, abs=1e-4)


def test_a_model_that_was_made_in_inference_mode(tmp_path, plainly):
    with torch.inference_mode():
        model = tiny.model()
    assert measured(model, tmp_path / "c.duckdb") == pytest.approx(plainly, abs=1e-4)
    assert all(weight.is_inference() for weight in model.parameters())


def test_a_model_in_training_with_checkpoints_and_flash_attention(tmp_path, plainly):
    model = tiny.model(attention_dropout=0.5).train()
    model.enable_input_require_grads()
    model._set_gradient_checkpointing()
    model.config._attn_implementation = "flash_attention_2"  # not installed, so any use of it fails
    assert measured(model, tmp_path / "c.duckdb") == pytest.approx(plainly, abs=1e-4)
    assert model.config._attn_implementation == "flash_attention_2"
    assert model.is_gradient_checkpointing
    assert all(module.training for module in model.modules())


def compiled_blocks(model):
    for block in model.model.layers:
        block.compile(backend=lambda *_: pytest.fail("it was compiled"))
    return model


@pytest.mark.parametrize(
    "wrap",
    [torch.compile, torch.nn.DataParallel, compiled_blocks, lambda model: torch.compile(bridged(model))],
)
def test_a_wrapper_is_seen_through(wrap):
    assert alike(read(wrap(tiny.model())), read(tiny.model()))


@pytest.mark.parametrize("shape", ["llama", "gpt2", "gpt_neox", "phi3", "gemma2"])
def test_a_bridge_in_compatibility_mode_gives_what_its_own_cache_holds(shape):
    bridge = bridged(tiny.model(shape))
    bridge.enable_compatibility_mode(disable_warnings=True, center_unembed=False)
    with torch.no_grad():
        logits, cache = bridge.run_with_cache(IDS)
    assert alike(read(bridge), (logits[0], cache["blocks.0.mlp.hook_post"][0], read(tiny.model(shape))[2]))


@pytest.mark.parametrize(
    "settings",
    [
        {"act_fn": "solu_ln"},
        {"act_fn": "relu", "normalization_type": None},
        {
            "act_fn": "silu",
            "gated_mlp": True,
            "normalization_type": "RMS",
            "positional_embedding_type": "rotary",
        },
    ],
)
def test_a_model_built_in_transformer_lens_gives_what_its_own_cache_holds(settings):
    bridge = tiny.native(**settings)
    with torch.no_grad():
        logits, cache = bridge.run_with_cache(IDS)
    neurons, final = cache["blocks.0.mlp.out.hook_in"][0], cache["blocks.1.hook_resid_post"][0, -1]
    written = neurons[-1, :, None] * bridge.W_out[0]
    if settings.get("normalization_type", "LN") == "LN":
        written, final = written - written.mean(1, keepdim=True), final - final.mean()
    if settings.get("normalization_type", "LN"):
        written = written / final.square().mean().sqrt() * bridge.ln_final.weight
    assert alike(read(bridge), (logits[0], neurons, (written @ bridge.W_U[:, [3, 9, 40]]).T))


def test_a_model_built_in_transformer_lens_is_ingested_and_ablated(tmp_path):
    bridge, catalog = tiny.native(act_fn="gelu"), Catalog(tmp_path / "c.duckdb")
    ids = torch.tensor([WORDS.encode(f"<s>{a}+{b}={a + b}") for a in range(5) for b in range(5)])
    optimiser = torch.optim.Adam(bridge.parameters(), 0.01)
    for _ in range(120):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(bridge(ids)[:, -2], ids[:, -1]).backward()
        torch.nn.functional.cross_entropy(bridge(ids)[:, -1], ids[:, 0]).backward()
        optimiser.step()
    [run] = ingest(bridge, catalog, tokenizer=WORDS, **SMALL | {"operands": "0-4"})
    assert run.accuracy == 1
    every = compose.of_neurons(catalog, [(0, layer, neuron) for layer in (0, 1) for neuron in range(48)])
    subject = Subject(catalog, run, bridge, WORDS)
    ablate(catalog, save_bag(catalog, "all", every), on="a < 9", mode="zero", subject=subject, progress=QUIET)

    def zero(neurons, hook):
        return neurons.index_fill(1, torch.tensor([4]), 0)

    said = bridge.run_with_hooks(ids, fwd_hooks=[(f"blocks.{at}.mlp.hook_post", zero) for at in (0, 1)])
    right = (said[:, -2].argmax(-1) == ids[:, -1]).view(5, 5)
    rows = catalog.sql("SELECT a, b, correct FROM ablation_results WHERE arm = 'bag' AND size = 96")
    assert not all(row["correct"] for row in rows)
    assert [row["correct"] for row in rows] == [right[row["a"], row["b"]] for row in rows]


def test_the_users_hooks_count_once_as_if_they_were_in_the_weights():
    hooked, edited, doubled = tiny.model(), tiny.model(), 1 + (torch.arange(48) == 7)
    mlp = hooked.model.layers[0].mlp
    mlp.down_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(doubled))
    mlp.register_forward_hook(lambda _, __, output: output / 4)
    edited.model.layers[0].mlp.up_proj.weight.data[7] *= 2
    bridge = bridged(copy.deepcopy(edited))
    bridge.add_hook("blocks.0.hook_mlp_out", lambda output, hook: output / 4)
    edited.model.layers[0].mlp.down_proj.weight.data /= 4
    assert alike(read(hooked), read(edited))
    assert alike(read(bridge), read(edited))


def test_a_hook_that_turns_the_stream_leaves_no_direct_path():
    model = tiny.model()
    model.model.layers[0].register_forward_hook(lambda _, __, stream: stream.roll(1, -1))
    assert read(model)[2].isnan().all()


def changes():
    yield lambda model: model.model.layers[1].mlp.down_proj.register_forward_pre_hook(
        lambda _, inputs: inputs[0] * (torch.arange(48) != 3)
    )
    yield lambda model: model.model.rotary_emb.inv_freq.mul_(2)
    yield lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0)
    yield lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.ReLU())
    yield lambda model: setattr(model.model.layers[0].mlp.act_fn, "forward", torch.tanh)


def test_a_model_is_known_by_what_it_computes(catalog):
    watched = tiny.model().train()
    watched.model.layers[0].register_forward_hook(lambda *_: None)
    run = replace(catalog.run(), origin="memory", weights=find_model(tiny.model(), WORDS).weights)
    assert model_of(run, watched, WORDS).model is watched
    for change in changes():
        change(model := tiny.model())
        with pytest.raises(NeuroncatError, match="other hooks, buffers or modules"):
            model_of(run, model, WORDS)


def test_a_run_of_the_first_release_still_knows_its_model(catalog):
    model, digest = tiny.model(), xxhash.xxh3_128()
    settings = {key: value for key, value in model.config.to_dict().items() if key[0] != "_"}
    digest.update(repr(sorted((settings | {"transformers_version": None}).items())).encode())
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            bits = np.atleast_2d(weight.detach().numpy().view(np.int32))
            digest.update(np.r_[bits.sum(0), bits.sum(1)].astype(np.int32).tobytes())
    sample = WORDS([f"What is {number} + {number * 7}= {number}" for number in range(1100)])["input_ids"]
    old = xxhash.xxh3_128_hexdigest(f"['{digest.hexdigest()}', 0, {json.dumps(sample)}]".encode())
    run = replace(catalog.run(), origin="memory", weights=old, method=1)
    assert model_of(run, model, WORDS).model is model


def hooked(wrapper):
    wrapper.register_forward_hook(lambda *_: None)
    return wrapper


def steered_at_the_end(model):
    model.model.layers[0].register_forward_hook(lambda _, __, x: torch.cat([x[:, :-1], x[:, -1:] + 1], 1))
    return model


def tuned(kind, **settings):
    return lambda model: peft.get_peft_model(model, kind(task_type="CAUSAL_LM", **settings))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (tuned(peft.PromptTuningConfig, num_virtual_tokens=2), "prompt tuning works on the whole prompt"),
        (tuned(peft.PrefixTuningConfig, num_virtual_tokens=2), "prefix tuning works on the whole prompt"),
        (tuned(peft.LoraConfig, alora_invocation_tokens=[70]), "activated LoRA works on the whole prompt"),
        (lambda model: torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}), "is quantised"),
        (lambda model: hooked(torch.nn.DataParallel(model)), "hooks on this DataParallel itself"),
        (steered_at_the_end, "counts positions from the end"),
        (torch.nn.Sequential, "a Sequential is not a transformers model"),
        (lambda model: model.double(), "is in float64"),
        (lambda model: model.to("meta"), "cannot load"),
        (lambda _: tiny.native(attn_only=True), "no MLP"),
        (lambda _: tiny.native(attention_dir="bidirectional"), "not causal"),
    ],
)
def test_what_cannot_be_measured_as_it_stands_is_refused(change, reason):
    with pytest.raises(NeuroncatError, match=reason):
        read(change(tiny.model()))
