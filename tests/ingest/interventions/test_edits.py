"""Treatments and their scores, against plain hooks on one prompt at a time."""

import numpy as np
import pytest
import tiny
import torch
from naive import DIGITS, answer_logits

from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest.interventions import edits
from neuroncat.ingest.interventions.activations import sites
from neuroncat.ingest.interventions.edits import neuron_edits, swap, treat
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Network
from neuroncat.ingest.prompts.tokens import tokenize

ADD = make_task("add")


@pytest.fixture
def prompts():
    """A sample with answers of one and of two digits, which lack some of the grid's answer tokens."""
    grid = tokenize(
        tiny.tokenizer(), Template.find("bare", ADD), make_task("add", operands=(0, 9)).problems()
    )
    return grid.take(np.array([12, 34, 78, 99]))


@pytest.fixture
def runner(prompts):
    runner = Runner(Network(tiny.model(), tiny.tokenizer()))
    with runner.network.borrowed():
        assert runner.check_packing(prompts.sequences())
        yield runner


def assert_matches_plain_hooks(runner, answers, turn, index, changes):
    prompts = answers.prompts
    ids, start = prompts.tokens[index, : prompts.lengths[index]].tolist(), prompts.starts[index]
    logits = answer_logits(
        runner.network.model, {"token_ids": ids[:start], "answer_ids": ids[start:]}, changes
    )
    for place in range(prompts.answer_lengths[index]):
        found = logits[-2 - place]
        lead = float(found[ids[-1 - place]] - found[DIGITS].mean())
        assert answers.predicted[turn, index, place] == found.argmax()
        assert answers.lead[turn, index, place] == pytest.approx(lead, abs=1e-4)


@pytest.mark.parametrize(
    ("operation", "change"),
    [
        ("set", lambda _, value: value),
        ("add", lambda x, value: x + value),
        ("scale", lambda x, value: x * value),
    ],
)
def test_neurons_are_set_added_to_or_scaled(runner, prompts, operation, change):
    neurons = [(0, 0, 3), (0, 1, 7), (1, 0, 5)]
    values = 3 * torch.randn(len(prompts), len(neurons))
    answers = treat(runner, prompts, [neuron_edits(prompts, np.array(neurons), values, operation)])
    for index, row in enumerate(values):
        changes = {n: lambda x, value=value: change(x, value) for n, value in zip(neurons, row, strict=True)}
        assert_matches_plain_hooks(runner, answers, 0, index, {})
        assert_matches_plain_hooks(runner, answers, 1, index, changes)


@pytest.mark.parametrize("held_bytes", [1, edits.HELD_BYTES])
def test_every_neuron_of_a_place_takes_each_prompts_own_values(runner, prompts, held_bytes, monkeypatch):
    monkeypatch.setattr(edits, "HELD_BYTES", held_bytes)
    having, neurons = prompts.having(1), sites(runner.network, "neurons")
    arms = torch.randn(3, len(having), 2, 48)
    treatments = (swap({site: arm[:, site.layer] for site in neurons}, prompts.at_place(1)) for arm in arms)
    answers = treat(runner, prompts, treatments)
    assert np.isnan(answers.lead[:, :2, 1]).all()
    for turn, arm in enumerate(arms, start=1):
        for index, values in zip(having, arm, strict=True):
            changes = {(1, *at): lambda _, value=values[at]: value for at in np.ndindex(2, 48)}
            assert_matches_plain_hooks(runner, answers, turn, index, changes)
