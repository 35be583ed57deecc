from collections import Counter

import pytest

from neuroncat import NeuroncatError, ingest
from neuroncat.catalog import survey
from neuroncat.catalog.browsing import breakdown
from neuroncat.catalog.explain import explain


def storable(catalog):
    """A prompt with two answer tokens, on each of which the catalog has weights for what the model says."""
    [row, *_] = catalog.sql(
        "SELECT a, b FROM predictions JOIN tokens ON token_id = predicted_id"
        " GROUP BY ALL HAVING count(weight_index) = 2 ORDER BY ALL"
    )
    return row["a"], row["b"]


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("place", [0, 1])
def test_each_neuron_counts_under_its_first_active_label(shared_catalog, place, live):
    a, b = storable(shared_catalog)
    explanation = ingest.explain(shared_catalog, f"{a}+{b}", live=live)
    token = explanation.at(place)
    labels = shared_catalog.sql(
        f"FROM neuron_labels WHERE place = {place} AND NOT is_echo ORDER BY turn DESC"
    )
    conditions = ", ".join(f"{row['active_when']} AS c{at}" for at, row in enumerate(labels))
    [active] = shared_catalog.sql(f"SELECT {conditions} FROM prompts WHERE (a, b) = ({a}, {b})")
    first = {
        (row["layer"], row["neuron"]): row["active_when"] for at, row in enumerate(labels) if active[f"c{at}"]
    }
    leads, sizes, neurons = Counter(), Counter(), token.parts[0]
    for layer, index, lead in zip(neurons.layer, neurons.index, neurons.lead, strict=True):
        leads[name := first.get((layer, index), "no active label")] += lead
        sizes[name] += 1
    steps = breakdown.break_down(shared_catalog, explanation, place, "heuristic", count=1000).steps()
    expected = {f"{name} ({sizes[name]})": lead for name, lead in leads.items()}
    assert token.place == place and len(expected) > 2
    assert {name: steps[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    few = breakdown.break_down(shared_catalog, explanation, place, count=1).steps()
    assert few["remainder"] == pytest.approx(steps["remainder"]) and len(few) <= 4 + live


def test_votes_are_activation_times_weight(shared_catalog):
    a, b = storable(shared_catalog)
    explanation = explain(shared_catalog, f"{a}+{b}")
    tokens, votes = breakdown.votes(
        shared_catalog, explanation, breakdown.break_down(shared_catalog, explanation, place=1)
    )
    expected = shared_catalog.arrays(
        "SELECT token, sum(value * weight / norm_scale) AS logit FROM activations JOIN predictions USING (place, a, b)"
        f" JOIN neuron_weights USING (layer, neuron) WHERE is_answer AND (place, a, b) = (1, {a}, {b})"
        " GROUP BY 1 ORDER BY 1"
    )
    assert tokens == expected["token"].tolist()
    assert votes.sum(0) == pytest.approx(expected["logit"] - expected["logit"].mean(), abs=1e-4)


def test_a_prompt_needs_a_run_of_its_operator(shared_catalog):
    run = shared_catalog.run()
    assert survey.run_for(shared_catalog, "3 + 4 =", run) == run
    with pytest.raises(NeuroncatError, match="no run of mul"):
        survey.run_for(shared_catalog, "6 × 7", run)
