from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from neuroncat import NeuroncatError
from neuroncat.app.pages.view import remembered
from neuroncat.catalog import compose, survey, usage
from neuroncat.catalog.bags import bag_names, save_bag
from neuroncat.catalog.browsing import browse, carriers
from neuroncat.catalog.browsing.browse import NeuronFilter, find_neurons
from neuroncat.catalog.heuristics import OneOf, Range, Residues
from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.task import Problems

SEVEN_PLUS_FIFTEEN = Problems(make_task("add"), np.array([7]), np.array([15]))


def covers(term, number):
    return isinstance(term, Range | OneOf) and term.variable.isalpha() and term.holds(np.array([number]))[0]


FILTERS = [
    ({"families": ("range",)}, lambda label, rule: label["family"] == "range"),
    (
        {"variables": ("b",), "layers": (1, 1)},
        lambda label, rule: (label["variable"], label["layer"]) == ("b", 1),
    ),
    (
        {"strength": 0.25, "primary": True},
        lambda label, rule: label["explained"] >= 0.25 and label["turn"] == 1,
    ),
    ({"primary": True, "with_grid": True}, lambda label, rule: label["turn"] == 1 and label["rank"] <= 12),
    (
        {"search": " Mod  10"},
        lambda label, rule: any(isinstance(t, Residues) and t.modulus == 10 for t in rule.terms),
    ),
    ({"search": "15"}, lambda label, rule: any(covers(term, 15) for term in rule.terms)),
    (
        {"search": "7+15="},
        lambda label, rule: rule.mask(SEVEN_PLUS_FIFTEEN)[0] == label["active_inside"],
    ),
    ({"search": "The Result"}, lambda label, rule: "the result" in rule.english),
]


@pytest.mark.parametrize(("fields", "meets"), FILTERS)
def test_a_filter_lists_each_neuron_once_with_its_first_matching_label(shared_catalog, fields, meets):
    rules, first, carried = shared_catalog.heuristics(), {}, Counter()
    for label in shared_catalog.sql("FROM neuron_labels WHERE place = 0 AND NOT is_echo ORDER BY turn"):
        if meets(label, rules[label["heuristic"]]):
            first.setdefault(neuron := (label["layer"], label["neuron"]), label["heuristic"])
            carried[neuron] += label["contribution"]
    expected = {neuron: first[neuron] for neuron, _ in carried.most_common()}
    wanted = NeuronFilter(shared_catalog.run(), **fields)
    rows, total = find_neurons(shared_catalog, wanted, limit=1000)
    assert 0 < total == len(expected) < 96
    assert [((row["layer"], row["neuron"]), row["heuristic"]) for row in rows] == list(expected.items())
    bag = browse.bag_of(shared_catalog, wanted, 5)
    assert list(bag.neurons) == browse.neurons_in(rows[:5])
    members = browse.describe_members(shared_catalog, bag, list(bag.neurons))
    assert [row["heuristic"] for row in members] == [row["heuristic"] for row in rows[:5]]


@pytest.mark.parametrize("order", browse.ORDERS)
def test_pages_follow_one_another_in_order(shared_catalog, order):
    wanted = NeuronFilter(shared_catalog.run(), place=1)
    pages = [find_neurons(shared_catalog, wanted, order, 40, first) for first in (0, 40, 80, 120)]
    rows = [row for page, _ in pages for row in page]
    assert {total for _, total in pages} == {96} and len(set(browse.neurons_in(rows))) == 96
    keys = [
        -48 * row["layer"] - row["neuron"]
        if order == "position"
        else row[order.replace(" ", "_").replace("relevance", "contribution")]
        for row in rows
    ]
    assert keys == sorted(keys, key=lambda key: np.inf if key is None else -key)


@pytest.mark.parametrize(
    ("text", "count"), [("L1 N7", 1), ("1:7, 0:3", 2), ("l1", 48), ("N7", 2), ("L9 N1", 0), ("it's; --", 0)]
)
def test_searching_for_neurons(shared_catalog, text, count):
    assert find_neurons(shared_catalog, NeuronFilter(shared_catalog.run(), search=text))[1] == count


def test_a_bag_of_every_listed_neuron_keeps_the_unlabelled(catalog):
    with catalog.session(write=True) as connection:
        connection.exec_driver_sql("DELETE FROM stored_labels WHERE neuron = 7")
    bag = browse.bag_of(catalog, NeuronFilter(catalog.run(), search="L1"), 100)
    assert len(bag) == 48 and bag.neurons[0, 1, 7] == ()


def test_a_prompt_of_another_operator_is_refused(shared_catalog):
    with pytest.raises(NeuroncatError, match="is of add, not of mul"):
        find_neurons(shared_catalog, NeuronFilter(shared_catalog.run(), search="6 x 7"))


def test_the_heuristics_are_the_lines_of_the_ranking_and_a_filter_cuts_them(shared_catalog):
    wanted, ranking = (
        NeuronFilter(shared_catalog.run(), place=1),
        usage.heuristics(shared_catalog, place=1, count=999),
    )
    lines = {row["heuristic"]: row for row in browse.find_heuristics(shared_catalog, wanted)}
    assert list(lines) == [row["heuristic"] for row in ranking]
    for row in ranking:
        for name in ("rules", "labels", "contribution", "measured", "control"):
            assert lines[row["heuristic"]][name] == pytest.approx(row[name])
        assert len(carriers.nearly_equal(shared_catalog, wanted.run, 1, row["heuristic"])) == row["rules"] - 1

    leader = next(row["heuristic"] for row in ranking if row["rules"] > 1 and row["measured"] is not None)
    for text in (leader, carriers.nearly_equal(shared_catalog, wanted.run, 1, leader)[0]["heuristic"]):
        [line] = browse.find_heuristics(shared_catalog, alone := replace(wanted, heuristic=text))
        assert (line["heuristic"], line["rules"], line["measured"]) == (text, 1, None)
        assert line["labels"] == find_neurons(shared_catalog, alone)[1]


def test_a_carrier_shows_its_prompts_and_the_top_neuron_that_it_carries_most_in(shared_catalog):
    found = [each for each in carriers.leading(shared_catalog, shared_catalog.run(), 0) if each.neuron]
    assert found
    for carrier in found:
        text = carrier.row["heuristic"]
        labels = shared_catalog.sql(
            "FROM neuron_labels WHERE place = 0 AND is_top AND heuristic = $text", text=text
        )
        best = max(labels, key=lambda row: row["contribution"])
        assert np.array_equal(carrier.grid.values, shared_catalog.grid(best["layer"], best["neuron"]).values)
        assert np.array_equal(carrier.prompts.values, survey.reach(shared_catalog, text).grid.values)


def test_a_heuristic_has_its_prompts(shared_catalog):
    for row in browse.find_heuristics(shared_catalog, NeuronFilter(shared_catalog.run()))[:3]:
        reach = survey.reach(shared_catalog, row["heuristic"])
        prompts = shared_catalog.arrays(f"FROM prompts WHERE {row['heuristic']} ORDER BY a, b")
        assert (
            reach.grid.values[prompts["a"], prompts["b"]].all() and reach.grid.values.sum() == row["prompts"]
        )
        assert reach.correct.tolist() == prompts["correct"].tolist()


def test_the_survey_counts_what_sql_counts(shared_catalog):
    counts = survey.families_by_layer(shared_catalog, place=1)
    assert sum(counts.values()).tolist() == [12, 12]
    top = "neuron_labels WHERE place = 1 AND is_primary AND rank <= 12"
    query = f"SELECT family, layer, count(*) AS n FROM {top} GROUP BY ALL"
    assert all(counts[row["family"]][row["layer"]] == row["n"] for row in shared_catalog.sql(query))
    maps = survey.head_maps(shared_catalog, place=1)
    for row in shared_catalog.sql("FROM heads WHERE place = 1"):
        assert [maps[name][row["layer"], row["head"]] for name in maps] == [
            row[name] for name in survey.HEAD_MEASURES
        ]
    best = browse.describe(shared_catalog, shared_catalog.run(), survey.best_examples(shared_catalog))
    assert best and all(row["has_grid"] and not row["is_echo"] for row in best)


def test_an_answer_is_remembered_only_until_the_file_changes(catalog):
    assert remembered(bag_names, catalog) is remembered(bag_names, catalog)
    save_bag(catalog, "new", compose.of_neurons(catalog, [(0, 0, 0)]))
    assert remembered(bag_names, catalog) == ["new"]
