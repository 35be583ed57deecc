"""A model in half precision gives logits that are not rounded to it."""

import peft
import pytest
import tiny
import torch
from accelerate import cpu_offload

from neuroncat.ingest.model import unembedding
from neuroncat.ingest.model.loading import find_model
from neuroncat.ingest.model.network import Site

CASES = {
    "plain": ("phi", {}, lambda logits: logits),
    "offloaded": ("phi", {}, lambda logits: logits),
    "adapted": ("llama", {}, lambda logits: logits),
    "capped": ("gemma2", {"final_logit_softcapping": 30.0}, lambda logits: 30 * (logits / 30).tanh()),
    "scaled": ("granite", {}, lambda logits: logits / 4),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", CASES)
def test_logits_are_exact_for_what_the_final_norm_gave_and_have_gradients(case, dtype, monkeypatch):
    monkeypatch.setattr(unembedding, "ROWS", 50)
    shape, settings, finish = CASES[case]
    model = tiny.model(shape, **settings).to(dtype)
    model.lm_head.weight.data *= 20
    weight, bias = model.lm_head.weight.detach().double(), model.lm_head.bias
    bias = 0 if bias is None else bias.detach().double()
    if case == "adapted":
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
        )
        weight = weight + model.lm_head.get_delta_weight("default").detach().double()
    if case == "offloaded":
        cpu_offload(model, torch.device("cpu"))

    network, streams = find_model(model, tiny.tokenizer()).load(), []

    def tap(stream):
        streams.append(stream.detach().requires_grad_())
        return streams[0].clone()

    with network.borrowed(), torch.enable_grad():
        output = network.forward(*network.probe(), {Site("final"): tap})
        exact = finish(output.unembedded.double() @ weight.T + bias)
        ours, theirs = (
            torch.autograd.grad(logits[:, 7].sum(), streams, retain_graph=True)[0].float()
            for logits in (output.logits, exact)
        )
    assert output.logits.dtype == torch.float32
    assert exact.abs().max() > 16
    assert (output.logits - exact).abs().max() < 1e-4
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("case", CASES)
def test_chosen_tokens_get_their_usual_logits_and_no_other_gets_a_number(case):
    shape, settings, _ = CASES[case]
    model = tiny.model(shape, **settings)
    if case == "adapted":
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
        )
    if case == "offloaded":
        cpu_offload(model, torch.device("cpu"))
    network, tokens = find_model(model, tiny.tokenizer()).load(), torch.tensor([9, 2, 40])
    with network.borrowed():
        every, some = (network.forward(*network.probe(), {}, chosen).logits for chosen in (None, tokens))
    assert torch.allclose(some[:, tokens], every[:, tokens], atol=1e-5)
    assert some.isfinite().sum(1).tolist() == [3] * 4
