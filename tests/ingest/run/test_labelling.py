"""Stored labels, and what hangs on them, against the model's own activations and weights."""

import numpy as np
import pytest
import tiny
import torch

from neuroncat.ingest import ingest
from neuroncat.ingest.progress import QUIET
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


def explained(values, columns, held):
    """Held-out variance, by least squares on the prompts."""
    design = np.array(columns, dtype=float).T
    error = values - design @ np.linalg.lstsq(design[~held], values[~held])[0]
    return 1 - np.sum(error[held] ** 2) / np.sum((values - values[~held].mean())[held] ** 2)


def test_explained_overlap_and_directness(shared_catalog, truth):
    (problems, held), rules = shared_catalog.problems(), shared_catalog.heuristics()
    labels, tens = (
        shared_catalog.sql("FROM neuron_labels WHERE place = 0"),
        list(np.eye(4)[problems.result // 10].T),
    )
    assert {label["is_top"] for label in labels} == {label["is_echo"] for label in labels} == {True, False}
    for label in labels:
        values, weights = (array[label["layer"], label["neuron"]] for array in truth[:2])
        mask = rules[label["heuristic"]].mask(problems)
        written = explained(values, tens, held)
        beyond = (explained(values, [*tens, mask], held) - written) / max(1, 1 - written)
        assert label["beyond_forced_token"] == (0 if label["is_echo"] else pytest.approx(beyond, abs=1e-3))
        assert label["is_echo"] or label["explained"] == label["beyond_forced_token"] >= 0.01
        if label["is_top"]:
            strongest = np.argsort(-label["polarity"] * values)[: mask.sum()]
            assert label["overlap"] == pytest.approx(mask[strongest].mean(), abs=1e-4)
            score = label["polarity"] * np.corrcoef(mask[~held], weights[~held])[0, 1]
            assert label["direct_score"] == pytest.approx(score, abs=1e-3)


def test_a_neurons_row_and_its_predicted_grid(shared_catalog, truth):
    problems, held = shared_catalog.problems()
    tens = list(np.eye(4)[problems.result // 10].T)
    rows = shared_catalog.sql("FROM neurons WHERE place = 0 AND explained > 0 AND rank % 4 = 1")
    assert rows
    for row in rows:
        values = truth[0][row["layer"], row["neuron"]]
        predicted = shared_catalog.predicted_grid(row["layer"], row["neuron"]).values.ravel()
        written = explained(values, tens, held)
        [real] = shared_catalog.arrays(
            f"SELECT string_agg(format('{{}} * ({{}})::INT', coefficient, heuristic), ' + ') FROM neuron_labels"
            f" WHERE (place, layer, neuron) = (0, {row['layer']}, {row['neuron']}) AND NOT is_echo"
        ).popitem()[1]
        real = shared_catalog.arrays(f"SELECT ({real})::DOUBLE AS x FROM prompts ORDER BY a, b")["x"]
        assert row["forced_token_explained"] == pytest.approx(written, abs=1e-3)
        beyond = (explained(values, [*tens, real], held) - written) / max(1, 1 - written)
        assert row["explained"] == pytest.approx(beyond, abs=1e-3)
        design = np.array([*tens, predicted]).T[~held]
        assert np.linalg.lstsq(design, values[~held])[0][-1] == pytest.approx(1, abs=1e-2)
        assert predicted[~held].mean() == pytest.approx(values[~held].mean(), abs=1e-4)


def test_labels_in_bfloat16_are_those_in_float32(catalog, model_folder):
    [half] = ingest(model_folder, catalog, like="tiny", dtype="bfloat16", device="cpu", progress=QUIET)
    query = (
        "SELECT place, layer, neuron, heuristic, explained FROM neuron_labels WHERE run = $run AND is_primary"
    )
    rows = catalog.sql(
        f"SELECT ours.heuristic = theirs.heuristic AS same, abs(ours.explained - theirs.explained) AS gap"
        f" FROM ({query.replace('$run', '$full')}) AS ours LEFT JOIN ({query}) AS theirs USING (place, layer, neuron)",
        run=half.run,
        full="tiny",
    )
    assert len(rows) > 100 and np.mean([bool(row["same"]) for row in rows]) > 0.8
    assert np.median([row["gap"] for row in rows if row["same"]]) < 0.01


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
