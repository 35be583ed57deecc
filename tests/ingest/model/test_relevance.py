import numpy as np
import pytest
import tiny
import torch

from neuroncat import make_task
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest.interventions.gradients import Objective, gradients
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Network, Site
from neuroncat.ingest.prompts.tokens import tokenize


@pytest.mark.parametrize("shape", ["llama", "gpt2", "gpt_neox", "opt", "olmo2", "gemma2"])
@pytest.mark.parametrize("patterns", [False, True], ids=["fused attention", "eager attention"])
def test_without_biases_the_embeddings_relevance_adds_up_to_the_lead(shape, patterns):
    """The stand-in is linear, so this holds only if every nonlinear step is held constant, and no path counts twice."""
    model, words, task = tiny.model(shape), tiny.tokenizer(), make_task("add", operands="10-11")
    for name, weight in model.named_parameters():
        weight.data *= not name.endswith("bias")
    prompts = tokenize(words, Template.find("bare", task), task.problems()).cut_after(0)
    runner, embedding, last = Runner(Network(model, words)), Site("residual", 0), Site("neurons", 1)
    record, objective = (
        [embedding, last, *[Site("pattern", 0)] * patterns],
        Objective.lead(prompts, prompts.at_place(0)),
    )
    with runner.network.borrowed():
        (slopes, seen), (plain, intact) = (
            gradients(runner, prompts, prompts.fed, [embedding], objective, record=record, rule=rule)
            for rule in ("relevance", "plain")
        )
        logits = model(torch.tensor(prompts.tokens[:, :-1]).long()).logits[:, -1]
    lead = logits[range(4), prompts.tokens[:, -1]] - logits[:, prompts.answer_tokens()].mean(1)
    relevance, first_order = (
        (each[embedding] * seen[embedding]).view(4, -1).sum(1) for each in (slopes, plain)
    )
    assert relevance.numpy() == pytest.approx(lead.numpy(), abs=1e-3)
    assert not np.allclose(first_order, lead, atol=0.05)
    assert torch.equal(seen[last], intact[last])
