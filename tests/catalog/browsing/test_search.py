import numpy as np
import pytest

from neuroncat import NeuroncatError
from neuroncat.app.captions import label_words
from neuroncat.catalog.browsing import browse, search
from neuroncat.catalog.browsing.browse import NeuronFilter, find_neurons
from neuroncat.catalog.heuristics import Range, Residues
from neuroncat.catalog.writer import insert, remove

ENDINGS = [(7,), (6, 7), (2, 6, 7), (0, 1, 2, 3, 4, 5, 6, 8, 9), (1, 3, 5, 7, 9), (3,)]
RULES = [*(Residues("result", 10, each) for each in ENDINGS), Residues("a", 10, (7,)), Range("result", 7, 17)]


@pytest.fixture
def planted(catalog):
    """At place 0, neuron n of layer 0 has only the label RULES[n]. The later ones are stronger."""
    [label] = catalog.sql("FROM stored_labels WHERE place = 0 AND turn = 1 AND NOT is_echo LIMIT 1")
    with catalog.session(write=True) as connection:
        for name in ("stored_labels", "heuristics", "stored_terms"):
            remove(connection, name, run="tiny")
        for neuron, rule in enumerate(RULES):
            named = {"run": "tiny", "heuristic": rule.sql}
            sign = {"polarity": -1 if neuron == 3 else 1, "active_inside": neuron != 3}
            insert(
                connection,
                "stored_labels",
                [
                    label
                    | named
                    | sign
                    | {"layer": 0, "neuron": neuron, "contribution": neuron, "explained": neuron / 10}
                ],
            )
            insert(connection, "stored_terms", [rule.row | named | {"term": 0}])
            about = {"family": "some", "variable": rule.variable, "description": rule.english, "prompts": 1}
            insert(connection, "heuristics", [named | about])
    return catalog


def found(catalog, text):
    return [row["neuron"] for row in find_neurons(catalog, NeuronFilter(catalog.run(), search=text))[0]]


def test_a_condition_finds_the_rules_that_cover_its_prompts_best_first(planted):
    for text in ("ends in 7", "High when the result ends in 7", "result%10=7", "result mod 10 = 7"):
        assert found(planted, text) == [3, 0, 1, 2], text
    assert found(planted, "Low when the result ends in 7") == []
    assert found(planted, "a ends in 7") == [6] and len(found(planted, "ends in")) == 7
    wanted = NeuronFilter(planted.run(), search="ends in 7")
    assert [row["heuristic"] for row in browse.find_heuristics(planted, wanted)] == [
        RULES[at].sql for at in (3, 0, 1, 2)
    ]
    bag = browse.bag_of(planted, wanted, 2)
    assert list(bag.neurons.values()) == [(RULES[3].sql,), (RULES[0].sql,)] and "ends in 7" in bag.recipe
    with pytest.raises(NeuroncatError, match="not a condition on prompts, such as 'ends in 3'"):
        found(planted, "result = = 7")


def test_a_match_is_a_correlation_and_a_cards_words_find_it(shared_catalog):
    run, rules, (problems, _) = (
        shared_catalog.run(),
        shared_catalog.heuristics(),
        shared_catalog.problems(place=1),
    )
    matches = search.rule_matches(shared_catalog, run, 1, wanted := problems.a >= 12)
    assert matches
    for text, match in matches.items():
        assert match == pytest.approx(np.corrcoef(rules[text].mask(problems), wanted)[0, 1], abs=1e-3)
    for card in find_neurons(shared_catalog, NeuronFilter(run, 1), limit=3)[0]:
        rows, _ = find_neurons(shared_catalog, NeuronFilter(run, 1, search=label_words(card)), limit=96)
        assert (card["layer"], card["neuron"], card["heuristic"]) in [
            (row["layer"], row["neuron"], row["heuristic"]) for row in rows
        ]
