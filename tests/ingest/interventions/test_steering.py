import numpy as np
import pytest
import tiny
import torch
from naive import answer_logits

from neuroncat import NeuroncatError
from neuroncat.catalog import compose
from neuroncat.catalog.bags import save_bag
from neuroncat.ingest import steer
from neuroncat.ingest.progress import QUIET


@pytest.mark.parametrize("with_grids", [True, False])
def test_steering_matches_plain_hooks(adder, trained, with_grids):
    chosen = trained.sql(
        f"SELECT place, layer, neuron FROM neurons WHERE place = 0 AND layer = 1 AND (has_grid OR {not with_grids})"
    )
    bag = save_bag(trained, "units", compose.of_neurons(trained, [tuple(row.values()) for row in chosen]))
    summary = steer(trained, bag, [3, 8], progress=QUIET)
    fitting = trained.sql("FROM prompts WHERE NOT held_out")
    activations = torch.stack(
        [tiny.plain_pass(adder[0], row["token_ids"] + row["answer_ids"])[1][1, -2] for row in fitting]
    )
    means = {
        digit: activations[[row["result"] % 10 == digit for row in fitting]].mean(0) for digit in range(10)
    }
    rows = trained.sql("FROM steering_results JOIN prompts USING (run, a, b)")
    agree = []
    for row in rows:
        shift = means[row["chosen"]] - means[row["result"] % 10]
        logits = answer_logits(
            adder[0], row, {neuron: lambda x, by=shift[neuron.neuron]: x + by for neuron in bag.neurons}
        )
        agree.append(
            row["said"] == (str(row["result"])[:-1] + tiny.tokenizer().decode(logits[-2].argmax())).strip(" ")
        )
        assert row["held_out"] and row["result"] % 10 != row["chosen"]
        assert row["followed"] == (row["said"].isdigit() and int(row["said"]) % 10 == row["chosen"])
    assert np.mean(agree) >= (0.95 if with_grids else 1)  # stored grids are rounded
    assert (
        summary[0]["followed"]
        == np.mean([row["followed"] for row in rows if row["chosen"] == 3])
        > summary[0]["before"]
    )
    with pytest.raises(NeuroncatError, match="no fitting prompt has result % 10 = 11"):
        steer(trained, bag, 11)
    with pytest.raises(NeuroncatError, match=r"places \(1\) can change"):
        steer(trained, save_bag(trained, "tens", compose.of_neurons(trained, [(1, 1, 1)])), np.int64(3))
    with pytest.raises(NeuroncatError, match="not saved"):
        steer(trained, bag.narrowed(None, 3), 3)
    with pytest.raises(NeuroncatError, match="`result` alone"):
        steer(trained, bag, 1, "a % 10")
