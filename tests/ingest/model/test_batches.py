"""Batches on a device that is short of memory."""

import numpy as np
import pytest
import tiny
import torch

from neuroncat import NeuroncatError
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Network
from neuroncat.ingest.model.packing import Sequences

PROMPTS = [tiny.tokenizer().encode(f"<s>{a}+{b}=") for a in range(15) for b in range(15)]


def runner_with_room_for(tokens):
    model = tiny.model()
    runner = Runner(Network(model, tiny.tokenizer()))

    def refuse(_, inputs):
        if inputs[0].numel() > tokens:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(refuse)
    return runner


@pytest.mark.parametrize("packed", [True, False])
def test_batches_shrink_to_less_than_a_row_and_lose_no_prompt(packed):
    runner, sequences = runner_with_room_for(40), Sequences.of(PROMPTS, 1)
    runner.packed, advanced = packed, []

    def last_logits(batch):
        slots = batch.slots(np.arange(len(batch.members)), sequences.lengths[batch.members] - 1)
        return batch.members, batch.run(slots)[0].logits

    with runner.network.borrowed():
        members, logits = zip(*runner.map(sequences, last_logits, advanced.append), strict=True)
    order = np.concatenate(members)
    assert sorted(order) == list(range(len(PROMPTS))) and sum(advanced) == len(PROMPTS)
    expected = [tiny.plain_pass(runner.network.model, PROMPTS[index])[0][-1] for index in order]
    torch.testing.assert_close(torch.cat(logits), torch.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("packed", [True, False])
def test_no_room_for_one_prompt_is_refused(packed):
    runner = runner_with_room_for(3)
    runner.packed = packed
    with pytest.raises(NeuroncatError, match="out of memory on cpu at the smallest batch"):
        list(runner.map(Sequences.of(PROMPTS), lambda batch: batch.run(torch.tensor([0]))))


def test_running_out_of_memory_is_not_taken_for_a_model_that_cannot_pack():
    with pytest.raises(NeuroncatError, match="out of memory"):
        runner_with_room_for(40).check_packing(Sequences.of(PROMPTS))
