"""Every architecture that TransformerLens lists either agrees with plain hooks or is refused for its true reason."""

import re
from collections import defaultdict
from contextlib import ExitStack
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers
import zoo
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES

from neuroncat import NeuroncatError
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Network, Site
from neuroncat.ingest.model.packing import Sequences

# The other names on the list are old spellings, or models whose code is in their own repository.
LISTED = [name for name in SUPPORTED_ARCHITECTURES if hasattr(transformers, name)]
REFUSED = {
    "mixture of experts": "Afmoe|FlexOlmo|Laguna|Deepseek|Moe(?!Hybrid)|GptOss|Jamba|Llama4|MiniMax|Mixtral|Olmoe"
    "|NemotronH|Qwen3Next",
    "an encoder and a decoder": "Bart|Blenderbot|Florence|LED|M2M100|Marian|Pegasus|Switch|T5|Whisper",
    "no language-model head": "^AST|BloomModel|DeiT|Hubert|ViT|Wav2Vec2",
    "not causal": "MaskedLM",
    "no attention heads": "Mamba|Rwkv|Zamba",
    "not one stack of blocks": "HrmText",
}
if not find_spec("torchvision"):
    REFUSED["needs the optional torchvision"] = "Glm4v|VLFor|Qwen3_5ForConditional"
NO_DIRECT_PATH = "Bert|OpenAIGPT"  # a norm on the stream itself, or a layer after the final norm
VARIANTS = [
    ("FalconForCausalLM", {"alibi": True, "parallel_attn": False, "multi_query": False, "bias": True}),
    ("FalconForCausalLM", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ("GPTNeoXForCausalLM", {"use_parallel_residual": False}),
    ("Gemma2ForCausalLM", {"final_logit_softcapping": 3.0}),
    ("LlamaForCausalLM", {"output_hidden_states": True, "mlp_bias": True}),
]
DOWN = r"\.(\d+)\.(.*\.)?(down_proj|dense_4h_to_h|fc_out|fc2|w2|mlp\.c_proj|mlp\.Wo|output_linear|(?<=\d\.)output\.dense)$"
OUT = r"\.(\d+)\.(?!linear_attn).*(o_proj|(att\w*|attention\.output)\.(out_proj|dense|c_proj|Wo))$"
PROMPTS = [[3, 5, 8, 66, 7, 11, 70], [3, 5, 9, 66, 7, 70], [3, 5, 8, 66, 12, 70]]
TOKENS = [4, 9, 40]


def called(model, ids):
    """The logits, and what each module took and gave on each call."""
    calls = defaultdict(list)

    def keep(module, inputs, output):
        if inputs and isinstance(inputs[0], torch.Tensor) and isinstance(output, torch.Tensor):
            calls[module].append((inputs[0].clone(), output.clone()))

    with torch.nn.modules.module.register_module_forward_hook(keep):
        return uncapped(model, ids), calls


def uncapped(model, ids):
    logits = model(input_ids=torch.tensor([ids]), use_cache=False)[0][0, -1].double()
    config = model.config.get_text_config()
    cap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
    return (logits / cap).atanh() * cap if cap else logits


def named(model, calls, pattern):
    found = ((re.search(pattern, name), module) for name, module in model.named_modules() if module in calls)
    return {int(match[1]): module for match, module in found if match}


def logits_without(model, ids, calls, target):
    """Zero what `target` reads, and hold every other matrix's output and every norm's scale as they were."""

    def spread(norm, x):
        centred = x - x.mean(-1, keepdim=True) if "LayerNorm" in type(norm).__name__ else x
        return (centred.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    def held_norm(norm, before):
        def hook(_, inputs, output):
            bias = norm.forward(torch.zeros_like(inputs[0]))
            return bias + (output - bias) * spread(norm, inputs[0]) / spread(norm, next(before)[0])

        return hook

    with ExitStack() as stack:
        stack.enter_context(target.register_forward_pre_hook(lambda _, inputs: inputs[0] * 0))
        for name, module in model.named_modules():
            before = iter(calls.get(module, ()))
            if module is target or module not in calls:
                continue
            if re.search(r"(Layer|RMS)Norm(1P)?$", type(module).__name__):
                stack.enter_context(module.register_forward_hook(held_norm(module, before)))
            elif re.search(r"\.\d+\.", name) and getattr(getattr(module, "weight", None), "ndim", 0) == 2:
                stack.enter_context(module.register_forward_hook(lambda *_, old=before: next(old)[1].clone()))
        return uncapped(model, ids)


def last_positions(runner, sites):
    """For each prompt: its logits and sites, as a sweep reads them."""
    sequences = Sequences.of(PROMPTS, first_hooked=2)
    runner.check_packing(sequences)

    def work(batch):
        slots = batch.slots(np.arange(len(PROMPTS)), sequences.lengths[batch.members] - 1)
        return np.argsort(batch.members), *batch.run(slots, sites)

    [(order, output, seen)] = runner.map(sequences, work)
    return output.logits[order], {site: values[order] for site, values in seen.items()}


@pytest.mark.parametrize(("name", "settings"), [*((name, {}) for name in LISTED), *VARIANTS], ids=str)
@torch.no_grad()
def test_an_architecture_agrees_with_plain_hooks_or_is_refused(name, settings):
    if "Gemma3n" in name:
        pytest.skip("it cannot be built without timm")
    model = zoo.model(name, **settings)
    if reason := next((reason for reason, names in REFUSED.items() if re.search(names, name)), None):
        with pytest.raises(NeuroncatError, match=reason):
            Network(model, None)
        return

    runner = Runner(Network(model, None))
    network = runner.network
    with network.borrowed():
        logits, seen = last_positions(runner, network.sites())
        readout, patterns = runner.readout, []
        directions = readout.directions(torch.tensor(TOKENS))
        with network.attention_implementation("eager"):
            hooks = {Site("pattern", layer): patterns.append for layer in network.attention_layers}
            eager = network.forward(
                {"input_ids": torch.tensor(PROMPTS[:1]), "use_cache": False}, torch.tensor([6]), hooks
            )
    assert eager.logits[0].numpy() == pytest.approx(logits[0].numpy(), abs=2e-3)
    assert torch.stack(patterns).sum(-1).numpy() == pytest.approx(np.ones((len(hooks), 1, 4, 7)), abs=1e-4)

    for at, ids in enumerate(PROMPTS[:2]):
        own = model(input_ids=torch.tensor([ids]), use_cache=False)[0][0, -1]
        assert logits[at].numpy() == pytest.approx(own.numpy(), abs=1e-3)
        intact, calls = called(model, ids)
        for kind, pattern, layers in (("neurons", DOWN, [0, 1]), ("heads", OUT, network.attention_layers)):
            modules = named(model, calls, pattern)
            assert list(modules) == layers
            for layer, module in modules.items():
                values = seen[Site(kind, layer)][at]
                assert values.numpy() == pytest.approx(
                    calls[module][0][0].flatten(0, -2)[-1].numpy(), abs=1e-3
                )
                scale = (readout.scale(seen) * readout.own_scale(seen, kind, layer))[at]
                direct = readout.weights(kind, layer, directions) @ values / scale
                if re.search(NO_DIRECT_PATH, name):
                    assert direct.isnan().all()
                else:
                    lost = (intact - logits_without(model, ids, calls, module))[TOKENS]
                    assert (direct - lost).norm() < 2e-3 * lost.norm(), (kind, layer)
