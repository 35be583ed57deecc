"""The sites inside attention, on each architecture."""

import numpy as np
import pytest
import tiny
import torch

from neuroncat.ingest.interventions.edits import Edit, intervene
from neuroncat.ingest.model import attention
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Network, Site, UnservedError
from neuroncat.ingest.model.packing import Sequences

LISTS = [[0, 9, 4, 5, 6, 7], [0, 9, 4, 8, 3, 2], [0, 9, 11, 12, 13, 14]]
EVERY = np.repeat(np.arange(3), 6), np.tile(np.arange(6), 3)
CLOSED = ("gptj", "bloom")


def runner_for(shape, **settings):
    runner = Runner(Network(tiny.model(shape, **settings), tiny.tokenizer()))
    runner.check_packing(Sequences.of(LISTS, 2))
    return runner


@pytest.mark.parametrize("shape", [shape for shape in tiny.SHAPES if shape not in CLOSED])
@torch.no_grad()
def test_scores_and_values_make_the_models_own_heads(shape):
    runner, wanted = runner_for(shape), [Site(kind, 1) for kind in ("scores", "values", "heads")]
    model = runner.network.model
    before = model.config._attn_implementation
    [(_, output, seen)] = intervene(runner, Sequences.of(LISTS), (), *EVERY, wanted)
    assert model.config._attn_implementation == before
    model.set_attn_implementation("eager")
    plain = model(torch.tensor(LISTS), output_attentions=True)
    scores, values, heads = (seen[site].view(3, 6, 4, -1) for site in wanted)
    torch.testing.assert_close(output.logits.view(plain.logits.shape), plain.logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(scores.softmax(-1).transpose(1, 2), plain.attentions[1], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(torch.einsum("iqhk,ikhd->iqhd", scores.softmax(-1), values), heads)


@pytest.mark.parametrize("kind", ["queries", "keys", "values"])
@torch.no_grad()
def test_an_edit_reaches_one_head_although_keys_and_values_are_grouped(kind):
    runner, heads = runner_for("llama"), Site("heads", 0)
    edit = Edit(
        Site(kind, 0),
        np.array([0]),
        np.array([5]),
        slice(None),
        torch.ones(1, 32),
        where=np.eye(4, dtype=bool)[[1]],
    )
    intact, edited = (
        next(intervene(runner, Sequences.of(LISTS), edits, np.arange(3), np.full(3, 5), [heads]))[2][heads]
        for edits in ([], [edit])
    )
    changed = (edited - intact).view(3, 4, -1).abs().amax(-1) > 1e-4
    assert changed.nonzero().tolist() == [[0, 1]]


@pytest.mark.parametrize("shape", CLOSED)
def test_a_model_with_its_own_attention_is_refused_with_the_reason(shape):
    with pytest.raises(UnservedError, match="attention interface"):
        next(intervene(runner_for(shape), Sequences.of(LISTS), (), *EVERY, [Site("keys", 0)]))


def test_a_model_that_our_attention_would_change_is_refused(monkeypatch):
    def without_cap(*arguments, softcap, **options):
        return attention.attend(*arguments, **options)

    monkeypatch.setitem(attention.AttentionInterface._global_mapping, attention.NAME, without_cap)
    with pytest.raises(UnservedError, match="more than a softmax"):
        next(
            intervene(
                runner_for("gemma2", attn_logit_softcapping=0.01),
                Sequences.of(LISTS),
                (),
                *EVERY,
                [Site("keys", 0)],
            )
        )
