import numpy as np
import pytest
from naive import MATCHING, examples_of, without

from neuroncat.ingest.studies import (
    neuron_knockouts,
)


@pytest.mark.parametrize("mode", ["zero", "mean"])
def test_knockout_by_heuristic(context, adder, shared_adding, mode):
    study = context("heuristic-knockout", top=3, mode=mode)
    pooled, _, *rows = neuron_knockouts.by_heuristic(study)["study_results"]
    order = study.problems(held_out=True)
    assert len(rows) == 6 and min(row["value"] for row in rows) < 1
    for row in rows:
        neurons = shared_adding.sql(
            "SELECT place, layer, neuron, fitting_mean * $mean AS value FROM neuron_labels JOIN neurons USING"
            " (place, layer, neuron, rank) WHERE active_when = $text AND place = $place AND layer >= 1 AND rank <= 24"
            " AND NOT is_echo",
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


def test_knockout_by_prompt_and_its_control_of_equal_size(context, adder, shared_adding):
    study = context("prompt-knockout", sample=16, mode="zero")
    row = neuron_knockouts.by_prompt(study)["study_results"][0]
    problems, found = study.problems(held_out=True).take(slice(16)), []
    for a, b, x in zip(problems.a.tolist(), problems.b.tolist(), examples_of(study, problems), strict=True):
        labelled, arms = shared_adding.sql(MATCHING, a=a, b=b), ([], [])
        for cell in {(label["place"], label["layer"]) for label in labelled}:
            here = [label for label in labelled if (label["place"], label["layer"]) == cell]
            sides = [[label for label in here if label["matches"] == side] for side in (True, False)]
            for arm, side in zip(arms, sides, strict=True):
                arm += side[: min(5, *map(len, sides))]
        found.append([x.correct(without(adder, x, arm)) for arm in arms])
    assert [row["size"], row["value"], row["control"]] == pytest.approx([5, *np.mean(found, axis=0)])
    assert row["value"] != row["control"]
