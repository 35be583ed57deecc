import numpy as np
import pytest
import tiny
import torch

from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest.interventions.activations import sites
from neuroncat.ingest.interventions.gradients import Objective, gradients, lead_gradients
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Network, Site
from neuroncat.ingest.prompts.spans import with_groups
from neuroncat.ingest.prompts.tokens import tokenize

ADD = make_task("add")


@pytest.mark.parametrize("shape", ["llama", "gpt2", "gptj", "gpt_neox", "bloom", "opt"])
def test_packed_gradients_and_attention_match_a_plain_pass(shape):
    model, words = tiny.model(shape), tiny.tokenizer()
    prompts = tokenize(
        words, Template.find("1+1=2 {a}+{b}=", ADD), make_task("add", operands=(8, 11)).problems()
    )
    prompt, place = np.tile(np.arange(16), 3), np.repeat([0, 1, 0], 16)  # a read may come twice
    runner = Runner(Network(model, words))
    with runner.network.borrowed():
        runner.check_packing(prompts.sequences())
        slopes = lead_gradients(runner, prompts, prompt, place).values
        reads, pattern_site = with_groups(words, prompts.take(prompt)), Site("pattern", 1)
        at, neurons = reads.at_place(place), sites(runner.network, "neurons")
        _, recorded = gradients(runner, reads, at, neurons, Objective.lead(reads, at), record=[pattern_site])

    model.set_attn_implementation("eager")
    seen = []
    model.get_submodule(tiny.SHAPES[shape][1].format(0)).register_forward_pre_hook(
        lambda _, x: seen.append(x[0])
    )
    for read in (3, 14, 19, 30, 35):
        ids = prompts.tokens[prompt[read], : prompts.lengths[prompt[read]] - place[read]].tolist()
        output = model(torch.tensor([ids[:-1]]), output_attentions=True)
        logits = output.logits[0, -1]
        [gradient] = torch.autograd.grad(logits[ids[-1]] - logits[prompts.answer_tokens()].mean(), seen[-1])
        assert slopes[read, 0] == pytest.approx(gradient.flatten(0, -2)[-1].numpy(), abs=1e-4)
        a, b = (len(str(operand[prompt[read]])) for operand in (prompts.problems.a, prompts.problems.b))
        pattern = output.attentions[1][0, :, -1].detach()
        groups = [pattern[:, 7 : 7 + a].sum(1), pattern[:, 7 + a], pattern[:, 8 + a : 8 + a + b].sum(1)]
        assert recorded[pattern_site][read] == pytest.approx(torch.stack(groups, 1).numpy(), abs=1e-4)
