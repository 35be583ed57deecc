"""Stored labels, and what hangs on them, against the model's own activations and weights."""

import numpy as np
import pytest
import tiny
import torch

from neuroncat.ingest.run.top_neurons import NEIGHBOURS


@pytest.fixture(scope="module")
def truth(shared_catalog):
    """At place 0: activations and weights on the answer [layers, neurons, prompts], and weights on every token."""
    model, rows = tiny.model(), shared_catalog.sql("FROM prompts ORDER BY a, b")
    neurons = torch.stack(
        [tiny.plain_pass(model, row["token_ids"] + row["answer_ids"])[1][:, -2] for row in rows], -1
    )
    unembed = model.lm_head.weight * model.model.norm.weight
    weights = (
        torch.stack([(unembed @ block.mlp.down_proj.weight).T for block in model.model.layers])
        .detach()
        .numpy()
    )
    return neurons.numpy(), weights[..., [row["answer_ids"][-1] for row in rows]], weights


def test_explained_overlap_and_directness(shared_catalog, truth):
    (problems, held), rules = shared_catalog.problems(), shared_catalog.heuristics()
    labels = shared_catalog.sql("FROM neuron_labels WHERE place = 0")
    assert {label["overlap"] is None for label in labels} == {True, False}
    for label in labels:
        values, weights = (array[label["layer"], label["neuron"]] for array in truth[:2])
        mask = rules[label["heuristic"]].mask(problems)
        predicted = np.where(mask, values[mask & ~held].mean(), values[~mask & ~held].mean())
        assert label["explained"] == pytest.approx(
            1 - np.mean((values - predicted)[held] ** 2) / values[held].var(), abs=1e-3
        )
        if label["overlap"] is not None:
            strongest = np.argsort(-label["polarity"] * values)[: mask.sum()]
            assert label["overlap"] == pytest.approx(mask[strongest].mean(), abs=1e-4)
            score = label["polarity"] * np.corrcoef(mask[~held], weights[~held])[0, 1]
            assert label["direct_score"] == pytest.approx(score, abs=1e-3)


def test_the_predicted_grid_explains_what_the_neuron_row_says(shared_catalog, truth):
    problems, held = shared_catalog.problems()
    for row in shared_catalog.sql("FROM neurons WHERE place = 0 AND explained > 0 AND rank % 8 = 1"):
        values = truth[0][row["layer"], row["neuron"]]
        predicted = shared_catalog.predicted_grid(row["layer"], row["neuron"]).values.ravel()
        assert row["explained"] == pytest.approx(
            1 - np.mean((values - predicted)[held] ** 2) / values[held].var(), abs=1e-3
        )
        tens = problems.result // 10
        by_token = np.array([values[(tens == digit) & ~held].mean() for digit in range(4)])[tens]
        expected = 1 - np.mean((values - by_token)[held] ** 2) / values[held].var()
        assert row["forced_token_explained"] == pytest.approx(expected, abs=1e-3)


def test_output_weights_and_extreme_tokens(shared_catalog, truth):
    rows = shared_catalog.sql("FROM neuron_weights")
    assert [row["weight"] for row in rows] == pytest.approx(
        [truth[2][r["layer"], r["neuron"], r["token_id"]] for r in rows], abs=1e-4
    )
    assert {row["token"] for row in rows if row["is_answer"]} == set("0123456789")
    for row in shared_catalog.sql("FROM neuron_outputs"):
        order = tiny.tokenizer().convert_ids_to_tokens(
            np.argsort(truth[2][row["layer"], row["neuron"]]).tolist()
        )
        assert (row["promoted"], row["suppressed"]) == (order[::-1][:10], order[:10])


def test_what_a_neuron_writes_describes_its_weights(shared_catalog, truth):
    problems, rules = shared_catalog.problems()[0], shared_catalog.heuristics()
    rows = shared_catalog.sql("FROM neuron_writes WHERE place = 0")
    assert len(rows) == 24
    for row in rows:
        mask, weights = rules[row["heuristic"]].mask(problems), truth[1][row["layer"], row["neuron"]]
        assert row["polarity"] * np.corrcoef(mask, weights)[0, 1] == pytest.approx(
            row["explained"] ** 0.5, abs=0.1
        )


def test_similar_neurons_are_the_most_correlated(shared_catalog):
    stack = shared_catalog.grids(1)
    for layer, neuron, row in zip(stack.layer, stack.neuron, np.corrcoef(stack.values), strict=True):
        stored = shared_catalog.arrays(
            "FROM similar_neurons WHERE place = 1 AND layer = $layer AND neuron = $neuron ORDER BY -abs(correlation)",
            layer=int(layer),
            neuron=int(neuron),
        )
        best = np.argsort(-np.abs(row))[1 : NEIGHBOURS + 1]
        assert stored["correlation"] == pytest.approx(row[best], abs=1e-4)
        assert stored["other_neuron"].tolist() == stack.neuron[best].tolist()
