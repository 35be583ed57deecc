"""The studies of neurons against plain hooks and plain SQL."""

import naive
import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeClassifier

from neuroncat.catalog.studies.results import OWN_POSITION
from neuroncat.ingest.studies import circuits, failures, neuron_knockouts, probes
from neuroncat.ingest.studies.items import Items

MATCHING = """
    SELECT place, layer, neuron, bool_or(heuristic IN (
        SELECT heuristic FROM prompt_heuristics WHERE a = $a AND b = $b)) AS matches
    FROM neuron_labels WHERE layer >= 1 AND rank <= 24 AND beyond_forced_token >= 0.01
    GROUP BY place, layer, neuron, effect ORDER BY effect DESC
"""


def examples_of(lab, problems):
    return naive.unpaired(Items.of(lab.tokenizer, lab.subject.prompts(problems)))


def without(made, example, neurons):
    """`neurons` are rows with a place, layer and neuron, and the value to set if it is not zero."""

    def edit(kind, layer, tensor):
        for row in neurons if kind == "neurons" else ():
            if row["layer"] == layer and row["place"] < len(example.answer):
                tensor[len(example.ids) - 2 - row["place"], row["neuron"]] = row.get("value", 0)

    return naive.run(made, example.ids, edit)[0]


def test_faithfulness_as_neurons_are_added(lab, adder, shared_adding):
    study = lab("neuron-circuit")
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


@pytest.mark.parametrize("mode", ["zero", "mean"])
def test_knockout_by_heuristic(lab, adder, shared_adding, mode):
    study = lab("heuristic-knockout", top=3, mode=mode)
    pooled, _, *rows = neuron_knockouts.by_heuristic(study)["study_results"]
    order = study.problems(held_out=True)
    assert len(rows) == 6 and min(row["value"] for row in rows) < 1
    for row in rows:
        neurons = shared_adding.sql(
            "SELECT place, layer, neuron, fitting_mean * $mean AS value FROM neuron_labels JOIN neurons USING"
            " (place, layer, neuron, rank) WHERE heuristic = $text AND place = $place AND layer >= 1 AND rank <= 24"
            " AND beyond_forced_token >= 0.01",
            text=row["condition"],
            place=row["place"],
            mean=int(mode == "mean"),
        )
        side = f"({row['condition']}) = {row['cases'] == 'matching'} AND len(answer_ids) > {row['place']}"
        chosen = order.take(shared_adding.matching(side)[order.a * 20 + order.b]).take(slice(8))
        expected = np.mean([x.correct(without(adder, x, neurons)) for x in examples_of(study, chosen)])
        assert (row["size"], row["prompts"], row["intact"]) == (len(neurons), len(chosen), 1)
        assert row["value"] == pytest.approx(expected)
    assert pooled["value"] == pytest.approx(np.mean([row["value"] for row in rows[::2]]))


def test_a_heuristics_control_is_other_neurons_of_its_layers(lab):
    neurons = np.array([[0, 1, index] for index in range(20)] + [[0, 2, 5]])
    drawn = neuron_knockouts._same_layers(lab("heuristic-knockout"), neurons)
    assert (drawn[:, :2] == neurons[:, :2]).all()
    assert len(np.unique(np.concatenate([drawn, neurons]), axis=0)) == 42


def test_knockout_by_prompt_and_its_control_of_equal_size(lab, adder, shared_adding):
    study = lab("prompt-knockout", sample=16)
    row = neuron_knockouts.by_prompt(study)["study_results"][0]
    problems, found = study.problems(held_out=True).take(slice(16)), []
    for a, b, x in zip(problems.a.tolist(), problems.b.tolist(), examples_of(study, problems), strict=True):
        labelled, arms = shared_adding.sql(MATCHING, a=a, b=b), ([], [])
        for cell in {(own["place"], own["layer"]) for own in labelled}:
            here = [own for own in labelled if (own["place"], own["layer"]) == cell]
            sides = [[own for own in here if own["matches"] == side] for side in (True, False)]
            for arm, side in zip(arms, sides, strict=True):
                arm += side[: min(5, *map(len, sides))]
        found.append([x.correct(without(adder, x, arm)) for arm in arms])
    assert [row["size"], row["value"], row["control"]] == pytest.approx([5, *np.mean(found, axis=0)])
    assert row["value"] != row["control"]


def test_failures_agree_with_the_catalogs_own_grids(lab, shared_adding):
    rows = failures.failures(lab("failures"))["study_results"]
    problems, found = failures._matched(lab("failures"), 0), []
    for a, b in zip(problems.a.tolist(), problems.b.tolist(), strict=True):
        found += shared_adding.sql(
            f"""
            SELECT count(*) AS count, sum(value * (weight - usual) / norm_scale) AS added,
                any_value(answer_id) AS token, any_value(answer_id = predicted_id) AS right
            FROM ({MATCHING}) JOIN activations USING (place, layer, neuron) JOIN predictions USING (place, a, b)
            JOIN (SELECT *, avg(weight) OVER (PARTITION BY layer, neuron) AS usual FROM neuron_weights WHERE is_answer)
                USING (layer, neuron)
            WHERE matches AND place = 0 AND a = $a AND b = $b AND token_id = answer_id
            """,
            a=a,
            b=b,
        )
    wrong, right = found[0::2], found[1::2]
    assert [(x["token"], x["right"]) for x in wrong] == [(x["token"], not x["right"]) for x in right]
    assert len(wrong) == 16 and not any(x["right"] for x in wrong)
    for row, column in zip(rows[:2], ("count", "added"), strict=True):
        expected = [np.mean([x[column] for x in side]) for side in (wrong, right)]
        assert [row["value"], row["control"]] == pytest.approx(expected, abs=0.02)


def test_probes_read_the_stream_after_each_layer_and_shuffled_labels_read_nothing(lab, adder):
    study = lab("probes", sample=25)
    rows = {
        (row["condition"], row["place"], row["layer"]): row for row in probes.probes(study)["study_results"]
    }
    fitting, held_out = (
        [x for x in examples_of(study, study.problems(half, right=False)) if len(x.answer) == 2]
        for half in (False, True)
    )
    with torch.no_grad():
        streams = {
            x: adder(torch.tensor([x.ids]), output_hidden_states=True).hidden_states[2][0]
            for x in fitting + held_out
        }
    for name, position in ((OWN_POSITION, lambda x: x.start - 1), ("end of b", lambda x: x.start - 4)):
        train, test = (np.array([streams[x][position(x)] for x in half]) for half in (fitting, held_out))
        centre, spread = train.mean(0), train.std(0)
        probe = RidgeClassifier(alpha=3.2).fit((train - centre) / spread, [x.answer[0] for x in fitting])
        expected = probe.score((test - centre) / spread, [x.answer[0] for x in held_out])
        assert rows[name, 1, 1]["value"] == pytest.approx(expected)
    assert rows[OWN_POSITION, 1, 2]["low"] > 0.7 > rows[OWN_POSITION, 1, 2]["control_high"]
