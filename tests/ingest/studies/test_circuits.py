import naive
import numpy as np
import pytest
from naive import as_heads, by, examples_of, mean_ablation, without

from neuroncat.ingest.studies import circuits, patching


def test_faithfulness_as_heads_are_added(context, adder):
    study = context("circuit")
    rows = by(circuits.head_circuit(study)["study_results"], "measure", "size")
    fitting, examples = map(naive.examples, study.halves)
    ranked, ranks = patching.ranked_heads(study), context("circuit").random_ranks(len(examples))
    logits = mean_ablation(adder, fitting, lambda x: range(1, len(x.ids)))

    def normalised(dropped):
        return np.mean([x.normalised(logits(x, dropped(at))) for at, x in enumerate(examples)])

    everything = normalised(lambda _: [])
    nothing = normalised(lambda _: as_heads(ranked) + [("mlp", layer, None) for layer in range(3)])
    for size in (0, 4, 8):
        row = rows["faithfulness", size]
        kept = normalised(lambda _, size=size: as_heads(ranked[size:]))
        control = normalised(lambda at, size=size: as_heads(np.argwhere(ranks[at] >= size)))
        assert row["value"] == pytest.approx((kept - nothing) / (everything - nothing), abs=2e-3)
        assert row["control"] == pytest.approx((control - nothing) / (everything - nothing), abs=2e-3)


def test_faithfulness_as_neurons_are_added(context, adder, shared_adding):
    study = context("neuron-circuit")
    rows = {(row["measure"], row["size"]): row for row in circuits.neuron_circuit(study)["study_results"]}
    examples = examples_of(study, study.problems(held_out=True).take(slice(8)))
    query = "SELECT *, fitting_mean AS value FROM neurons WHERE layer >= 1 AND rank > $size"
    nothing, some, everything = (
        np.mean([x.normalised(without(adder, x, dropped)) for x in examples])
        for dropped in (shared_adding.sql(query, size=size) for size in (0, 10, 48))
    )
    assert rows["faithfulness", 10]["value"] == pytest.approx(
        (some - nothing) / (everything - nothing), abs=1e-3
    )
    assert rows["faithfulness", 10]["value"] > rows["faithfulness", 10]["control"]
