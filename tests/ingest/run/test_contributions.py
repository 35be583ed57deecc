"""Contributions, their exact measurement and replay, on a hand-wired model and against plain hooks."""

import numpy as np
import planted
import pytest
import tiny
import torch

from neuroncat import Catalog
from neuroncat.catalog import compose, usage
from neuroncat.catalog.bags import save_bag
from neuroncat.catalog.browsing import browse
from neuroncat.catalog.summary import summary
from neuroncat.ingest import Subject, ingest, replay
from neuroncat.ingest.labels.strata import Strata
from neuroncat.ingest.progress import QUIET

UNUSED, NARROW = 10, 11
DIGITS = tiny.tokenizer().encode("0123456789")


def at_units(rule):
    return lambda a, b, written: 40 * (rule(a, b) and written == str(a + b)[:-1])


@pytest.fixture(scope="module")
def wired(tmp_path_factory):
    """Ten neurons write the units digit. One follows `a % 2` as clearly and writes nothing; one fires only if a = b."""
    neurons = [at_units(lambda a, b, digit=digit: (a + b) % 10 == digit) for digit in range(10)]
    neurons += [at_units(lambda a, b: a % 2), at_units(lambda a, b: a == b)]
    model = planted.model(neurons, {**{digit: digit for digit in range(10)}, UNUSED: None, NARROW: 0})
    path, words = tmp_path_factory.mktemp("wired") / "c.duckdb", tiny.tokenizer()
    [run] = ingest(model, path, tokenizer=words, operands="0-39", template="bare", top=48, progress=QUIET)
    return Subject(Catalog(path), run, model, words)


def test_a_used_rule_leads_and_an_unused_one_carries_nothing(wired):
    catalog = wired.catalog
    labels = {
        row["neuron"]: row for row in catalog.sql("FROM neuron_labels WHERE (place, layer, turn) = (0, 1, 1)")
    }
    assert labels[UNUSED]["explained"] > 0.99 and labels[UNUSED]["contribution"] == 0
    used, ranking = {f"result % 10 = {digit}" for digit in range(10)}, usage.heuristics(catalog, place=0)
    assert {row["heuristic"] for row in ranking} == used
    assert all(row["low"] > 0 for row in ranking)
    # In so narrow a layer, a control can draw another of the ten planted neurons.
    assert np.median([row["control"] for row in ranking]) < min(row["measured"] for row in ranking)
    assert usage.heuristics(catalog, place=0, by="family")[0]["family"] == "modulo"

    leaders = {(0, 1, digit) for digit in range(10)}
    assert set(compose.where(catalog, "place = 0", limit=10).neurons) == leaders
    assert (
        set(browse.neurons_in(browse.find_neurons(catalog, browse.NeuronFilter(wired.run), limit=10)[0]))
        == leaders
    )
    assert {
        row["heuristic"] for row in browse.find_heuristics(catalog, browse.NeuronFilter(wired.run))[:10]
    } == used
    assert "carry the units digit" in summary(catalog)


def test_a_narrow_rule_gets_more_prompts(wired):
    [label] = wired.catalog.sql(f"FROM neuron_labels WHERE (place, layer, neuron) = (0, 1, {NARROW})")
    assert label["heuristic"] == "a = b"
    assert len(wired.catalog.sql("FROM stored_samples WHERE place = 0 AND a = b")) < label["sampled"] == 10


def test_replay_needs_the_used_labels_and_no_others(wired):
    catalog, options = wired.catalog, {"place": 0, "sample": 60, "subject": wired, "progress": QUIET}
    found = {
        (row["arm"], row["labels"]): row["accuracy"] for row in replay(catalog, labels=[5, 10], **options)
    }
    assert min(found["labels", 10], found["labels", None], found["other_prompt", None]) > 0.9
    assert max(found["means", None], found["operand_labels", None]) < 0.3 < found["labels", 5] < 0.75
    bag = save_bag(catalog, "unused", compose.of_neurons(catalog, [(0, 1, UNUSED)]))
    of_bag = {row["arm"]: row["accuracy"] for row in replay(catalog, bag, **options)}
    assert of_bag["labels"] == of_bag["means"] == found["means", None]
    assert len(usage.latest_replay(catalog, place=0)) == len(found)


def gradient(model, row, place):
    """Of the lead, [layers, neurons], by plain hooks."""
    seen, ids = [], row["token_ids"] + row["answer_ids"][: len(row["answer_ids"]) - place]
    handles = [
        block.mlp.down_proj.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
        for block in model.model.layers
    ]
    logits = model(torch.tensor([ids[:-1]])).logits[0, -1]
    for handle in handles:
        handle.remove()
    return torch.stack(torch.autograd.grad(logits[ids[-1]] - logits[DIGITS].mean(), seen))[:, 0, -1].numpy()


@pytest.mark.parametrize("place", [0, 1])
def test_a_contribution_is_the_mean_of_gradient_times_swing(shared_catalog, place):
    """This grid is so small that the sample is all of each half."""
    model, rules = tiny.model(), shared_catalog.heuristics()
    problems, held_out = shared_catalog.problems(place=place)
    rows = shared_catalog.sql("FROM prompts WHERE len(answer_ids) > $place ORDER BY a, b", place=place)
    slopes = np.array([gradient(model, row, place) for row in rows])
    labels, totals = (
        shared_catalog.sql("FROM neuron_labels WHERE place = $place", place=place),
        np.zeros((2, 48)),
    )
    for label in labels:
        mask, slope = rules[label["heuristic"]].mask(problems), slopes[:, label["layer"], label["neuron"]]
        expected = [
            np.mean(slope[half] * label["coefficient"] * (mask[half] - mask[half].mean()))
            for half in (~held_out, held_out)
        ]
        assert [label["contribution"], label["held_out_contribution"]] == pytest.approx(expected, abs=1e-5)
        totals[label["layer"], label["neuron"]] += expected[0] * (not label["is_echo"])
    stored = shared_catalog.arrays(f"FROM neurons WHERE place = {place} ORDER BY layer, neuron")[
        "contribution"
    ]
    assert np.ma.filled(stored, 0) == pytest.approx(totals.ravel(), abs=1e-5)
    for view in ("heuristic_contributions", "family_contributions"):
        [summed] = shared_catalog.arrays(f"SELECT sum(contribution) AS x FROM {view} WHERE place = {place}")[
            "x"
        ]
        assert summed == pytest.approx(totals.sum(), abs=1e-4)
    kept = shared_catalog.arrays(
        f"FROM neuron_gradients WHERE place = {place} AND layer = 1 ORDER BY a, b, neuron"
    )
    assert kept["gradient"].reshape(-1, 12) == pytest.approx(
        slopes[~held_out, 1][:, kept["neuron"][:12]], abs=1e-4
    )


def test_nearly_equal_rules_stand_under_the_one_that_carries_most(shared_catalog):
    problems, held_out = shared_catalog.problems(place=1)
    masks = {text: rule.mask(problems)[~held_out] for text, rule in shared_catalog.heuristics().items()}
    query = (
        "SELECT heuristic, sum(contribution) FROM neuron_labels WHERE place = 1 AND NOT is_echo GROUP BY ALL"
    )
    carried = dict(tuple(row.values()) for row in shared_catalog.sql(query))
    led = shared_catalog.sql("FROM heuristic_leaders WHERE place = 1")
    assert led
    for row in led:
        assert abs(np.corrcoef(masks[row["heuristic"]], masks[row["leader"]])[0, 1]) > 0.799
        assert carried[row["leader"]] >= carried[row["heuristic"]]
    lines = [masks[row["heuristic"]] for row in usage.heuristics(shared_catalog, place=1, count=1000)]
    assert np.abs(np.triu(np.corrcoef(lines), 1)).max() < 0.801


def test_a_measurement_sets_neurons_to_their_intact_values_less_their_swings(
    model_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("neuroncat.ingest.run.contributions.MEASURING_PROMPTS", 1000)
    catalog, model = Catalog(tmp_path / "c.duckdb"), tiny.model()
    ingest(model_folder, catalog, operands="0-11", template="spaced", top=4, device="cpu", progress=QUIET)
    (problems, held_out), rules = catalog.problems(), catalog.heuristics()
    rows, problems = catalog.sql("FROM prompts WHERE held_out ORDER BY a, b"), problems.take(held_out)
    for line in usage.heuristics(catalog, place=0, count=2):
        swings = np.zeros((len(rows), 2, 48), np.float32)
        for label in catalog.sql(
            "FROM neuron_labels LEFT JOIN heuristic_leaders USING (place, heuristic)"
            " WHERE place = 0 AND NOT is_echo AND coalesce(leader, heuristic) = $line",
            line=line["heuristic"],
        ):
            mask = rules[label["heuristic"]].mask(problems)
            swings[:, label["layer"], label["neuron"]] += label["coefficient"] * (mask - mask.mean())
        falls = []
        for row, swing in zip(rows, torch.as_tensor(swings), strict=True):
            ids = row["token_ids"] + row["answer_ids"]
            before, intact = tiny.plain_pass(model, ids)

            def edit(layer, neurons, target=intact[:, -2] - swing, moved=swing != 0):
                neurons[-2, moved[layer]] = target[layer, moved[layer]]

            change = (before - tiny.plain_pass(model, ids, edit)[0])[-2]
            falls.append(float(change[ids[-1]] - change[DIGITS].mean()))
        assert line["measured"] == pytest.approx(np.mean(falls), abs=1e-4)


def test_topping_up_keeps_a_mean_unbiased_and_its_interval_honest():
    random, inside = np.random.default_rng(0), np.arange(2000) < 30
    values, found = 50.0 * inside + random.normal(size=2000), []
    for _ in range(300):
        order = random.permutation(2000)
        strata = Strata.of(inside[None, order], 48)
        strata.top_up(np.arange(1), 48)
        found.append(strata.interval(values[None, order[strata.prompts]])[:, 0])
    mean, low, high = np.array(found).T
    assert mean.mean() == pytest.approx(values.mean(), abs=0.03) and mean.std() < 0.2
    assert 0.92 < np.mean((low < values.mean()) & (values.mean() < high)) < 1
