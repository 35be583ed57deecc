"""Echoes and polarity, from the ingest to everything that reads labels, on neurons whose behaviour is known."""

import planted
import pytest
import tiny

from neuroncat import Catalog
from neuroncat.catalog import compose, summary, survey
from neuroncat.catalog.bags import coverage
from neuroncat.catalog.browsing import breakdown, browse
from neuroncat.ingest import Subject, explain, ingest
from neuroncat.ingest.progress import QUIET

NEURONS = {
    "odd": lambda a, b, written: 3 * ((a + b) % 2),
    "even": lambda a, b, written: 3 * (1 - (a + b) % 2),
    "all but 3": lambda a, b, written: 3 * (a % 10 != 3),
    "downwards on 3": lambda a, b, written: -3 * (a % 10 == 3),
    "copies": lambda a, b, written: 4 * int(written or 0),
    "odd, but for one": lambda a, b, written: 9 * ((a + b) % 2 and (a, b) != (13, 14)),
}
INDEX = {name: at for at, name in enumerate(NEURONS)}
FIRING = [name for name in NEURONS if name not in ("copies", "odd, but for one")]


@pytest.fixture(scope="module")
def wired():
    return planted.model(list(NEURONS.values()))


@pytest.fixture(scope="module")
def known(wired, tmp_path_factory):
    path = tmp_path_factory.mktemp("planted") / "c.duckdb"
    ingest(wired, path, tokenizer=tiny.tokenizer(), operands="0-24", template="bare", top=48, progress=QUIET)
    return Catalog(path)


def member(name):
    return 0, planted.LAYER, INDEX[name]


@pytest.mark.parametrize("name", FIRING)
def test_a_neuron_is_active_exactly_where_it_fires(known, name):
    fires = [bool(NEURONS[name](a, b, "")) for a in range(25) for b in range(25)]
    [label] = known.sql(f"FROM neuron_labels WHERE (place, layer, neuron) = {member(name)}")
    assert known.matching(label["active_when"]).tolist() == fires
    assert coverage(known, compose.of_neurons(known, [member(name)])).values.ravel().tolist() == fires


@pytest.mark.parametrize(("a", "b"), [(13, 8), (4, 12)])
def test_a_prompt_matches_the_neurons_that_fire_on_it(known, a, b):
    def among(neurons):
        return {name for name in FIRING if member(name) in neurons}

    firing, prompt = {name for name in FIRING if NEURONS[name](a, b, "")}, f"{a} + {b}"
    assert among(compose.for_prompt(known, prompt, limit=1000).neurons) == firing
    found, _ = browse.find_neurons(known, browse.NeuronFilter(known.run(), search=prompt), limit=1000)
    assert among(browse.neurons_in(found)) == firing
    explanation = explain(known, prompt)
    grouped = breakdown.break_down(known, explanation)
    claimed = [not grouped.groups[group].startswith("no active") for group in grouped.member]
    assert among([(0, *divmod(at, 48)) for at in range(96) if claimed[at]]) == firing


def test_an_explanation_says_when_a_neuron_breaks_its_label(known, wired):
    subject = Subject(known, known.run(), wired, tiny.tokenizer())
    explanation = explain(known, "13 + 14", live=True, subject=subject)
    with known.session():
        fits = known.fits(known.run(), [member("odd"), member("odd, but for one")])
    activations = explanation.at(0).parts[0].activation[48:]
    assert [
        fit.broken(explanation.problem, activations[INDEX[name]])
        for fit, name in zip(fits, ("odd", "odd, but for one"), strict=True)
    ] == [False, True]
    [row] = (
        row
        for row in explanation.rows(known, 96)
        if (row["part"], row["place"], row["layer"], row["index"]) == ("neuron", *member("odd"))
    )
    assert (
        row["labels"] in ("high if result % 2 = 1", "high unless result % 2 = 0") and not row["breaks_label"]
    )
    assert "direct paths" in explanation.describe(known)


def test_an_echo_is_marked_and_leads_nothing(known):
    run, copier = known.run(), member("copies")
    [label] = known.sql(f"FROM neuron_labels WHERE (place, layer, neuron) = {copier}")
    [neuron] = known.sql(f"FROM neurons WHERE (place, layer, neuron) = {copier}")
    assert label["is_echo"] and not label["is_primary"] and neuron["explained"] is None
    assert neuron["forced_token_explained"] == pytest.approx(1, abs=1e-4)

    assert copier not in browse.neurons_in(summary.important_neurons(known, per_place=96))
    assert copier not in survey.best_examples(known, count=96)
    assert copier not in compose.where(known, "true").neurons
    assert copier in compose.where(known, "is_echo").neurons
    for row in browse.find_heuristics(known, browse.NeuronFilter(run)):
        mixed = f"SELECT result // 10 FROM prompts GROUP BY ALL HAVING count(DISTINCT {row['heuristic']}) = 2"
        assert known.sql(mixed), row
    assert label["heuristic"] in [
        row["heuristic"] for row in browse.find_heuristics(known, browse.NeuronFilter(run, echoes=True))
    ]
    real = known.sql("SELECT DISTINCT layer, neuron FROM neuron_labels WHERE place = 0 AND NOT is_echo")
    assert summary.coverage(known)[0]["top_labelled"] == len(real) / 96 < 1
