import numpy as np
import pytest
import tiny
import torch
from scipy.stats import spearmanr

from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.halves import split
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest.interventions.gradients import lead_gradients
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Network, Site
from neuroncat.ingest.prompts.tokens import tokenize
from neuroncat.ingest.run.ranking import attribute

ADD = make_task("add")


@pytest.mark.parametrize("shape", tiny.SHAPES)
def test_direct_attributions_add_up_to_the_real_logit(shape):
    """Neurons and heads, plus the embedding and the biases, which the test adds by itself."""
    network = Network(tiny.model(shape), tiny.tokenizer())
    ids = torch.tensor([[0, 5, 8, 66, 7, 11, 70]])
    with network.borrowed():
        readout, seen = Runner(network).readout, {}
        hooks = {site: lambda x, site=site: seen.__setitem__(site, x) for site in network.sites()}
        logits = network.forward({"input_ids": ids}, torch.arange(7), hooks).logits
        tokens = torch.tensor([3, 9, 40])
        directions = readout.directions(tokens)
        total = seen[Site("residual", 0)] @ directions.T
        for at, layer in enumerate(network.anatomy.layers):
            for kind, projection in (("neurons", layer.down), ("heads", layer.out)):
                own_scale = torch.as_tensor(readout.own_scale(seen, kind, at)).reshape(-1, 1)
                total += seen[Site(kind, at)] @ readout.weights(kind, at, directions).T / own_scale
                if projection.bias is not None:
                    total += directions @ projection.bias
        constant = network.anatomy.unembed(network.anatomy.final_norm(torch.zeros(1, 32)))[0, tokens]
        assert total / readout.scale(seen)[:, None] + constant == pytest.approx(
            logits[:, tokens].numpy(), abs=2e-3
        )
        by_neuron = readout.vocabulary_weights(1, torch.tensor([4, 7]))[:, tokens]
        assert (
            pytest.approx(readout.weights("neurons", 1, directions)[:, [4, 7]].numpy(), abs=1e-4)
            == by_neuron.T
        )


def test_stored_direct_logits_add_up_to_the_mean_logit(shared_catalog):
    """At place 1 the sample of heads is not every prompt, so heads come from the test's own hooks."""
    model = tiny.model()
    attention_outputs = []
    for block in model.model.layers:
        block.self_attn.o_proj.register_forward_hook(
            lambda _, __, output: attention_outputs.append(output[0, -1])
        )
    rows = shared_catalog.sql("FROM prompts JOIN predictions USING (run, a, b) WHERE place = 0")
    others = []
    for row in rows:
        attention_outputs.clear()
        ids = row["token_ids"] + row["answer_ids"][:-1]
        tiny.plain_pass(model, ids)
        direction = (model.lm_head.weight[row["answer_id"]] * model.model.norm.weight).detach() / row[
            "norm_scale"
        ]
        parts = model.model.embed_tokens.weight[ids[-1]].detach(), sum(attention_outputs)
        others.append([float(part @ direction) for part in parts])
    embedding, heads = np.array(others).T
    [stored] = shared_catalog.sql(
        "SELECT (SELECT sum(direct_logit) FROM neurons WHERE place = 0) AS neurons,"
        " (SELECT sum(direct_logit) FROM heads WHERE place = 0) AS heads"
    )
    real = np.mean([row["answer_logit"] for row in rows])
    assert stored["neurons"] + heads.mean() + embedding.mean() == pytest.approx(real, abs=1e-4)
    assert stored["heads"] == pytest.approx(heads[[not row["held_out"] for row in rows]].mean(), abs=1e-4)


@pytest.mark.parametrize("place", [0, 1])
def test_effects_agree_in_rank_with_real_ablations(shared_catalog, place):
    model = tiny.model()
    rows = shared_catalog.sql("FROM prompts WHERE NOT held_out AND a >= 10 AND b < 10")
    ids = torch.tensor([row["token_ids"] + row["answer_ids"] for row in rows])
    answer_tokens = shared_catalog.arrays("SELECT token_id FROM tokens WHERE is_answer")["token_id"].tolist()

    @torch.no_grad()
    def lead():
        logits = model(ids).logits[:, -2 - place]
        return logits[range(len(ids)), ids[:, -1 - place]] - logits[:, answer_tokens].mean(1)

    before, real = lead(), []
    neurons = shared_catalog.sql("FROM neurons WHERE place = $place", place=place)
    for row in neurons:

        def to_mean(_, inputs, row=row):
            inputs[0][:, -2 - place, row["neuron"]] = row["mean_activation"]

        with model.model.layers[row["layer"]].mlp.down_proj.register_forward_pre_hook(to_mean):
            real.append(float((lead() - before).abs().mean()))
    assert spearmanr(real, [row["effect"] for row in neurons]).statistic > 0.85


def test_the_kept_gradients_are_those_of_each_halfs_reads():
    words = tiny.tokenizer()
    prompts = tokenize(words, Template.find("bare", ADD), make_task("add", operands=(0, 7)).problems())
    runner, held_out = Runner(Network(tiny.model(), words)), split(prompts.problems, 0)
    with runner.network.borrowed():
        halves = attribute(runner, prompts, held_out, 0).gradients
        for half, (prompt, place, values) in zip((~held_out, held_out), halves, strict=True):
            assert half[prompt].all() and len(prompt) == prompts.answer_lengths[half].sum()
            again = lead_gradients(runner, prompts, prompt[::-1], place[::-1])
            torch.testing.assert_close(again.values.flip(0), values, atol=1e-4, rtol=1e-4)
