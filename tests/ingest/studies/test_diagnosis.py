"""The study `errors` on a hand-wired adder whose carry neuron also fires when the units digits sum to 9."""

import numpy as np
import planted
import pytest
import tiny
import torch

from neuroncat import Catalog, NeuroncatError
from neuroncat.ingest import Subject, ingest
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.studies import study

CARRY, PARTNER, BYSTANDER = 0, 1, 2


def units(a, b):
    return a % 10 + b % 10


def misfires(a, b):
    """On about half of the prompts whose units sum to 9, in a pattern that no rule describes."""
    return units(a, b) == 9 and np.random.default_rng([a, b]).random() < 0.5


@pytest.fixture(scope="module")
def wired(tmp_path_factory):
    """A neuron for each digit writes the right one. At the tens, the carry neuron writes a louder 0 and
    lowers 1, and where there is a carry a partner cancels both: either alone makes the model err.

    A bystander misfires with the carry neuron, more loudly, and writes nothing.
    """

    def at_tens(rule, size):
        return lambda a, b, written: size * (rule(a, b) and not written)

    def fires(a, b):
        return units(a, b) >= 10 or misfires(a, b)

    carries = [at_tens(fires, 400), at_tens(lambda a, b: units(a, b) >= 10, -400), at_tens(fires, 800)]
    digits = [
        lambda a, b, written, digit=digit: 200 * str(a + b).startswith(written + digit)
        for digit in "0123456789"
    ]
    model, one_hot = planted.model(carries + digits), torch.eye(10, 32)
    # The first ten dimensions of the residual stream are the digits' logits.
    model.model.norm.weight.data[:] = 1
    model.lm_head.weight.data.zero_()[tiny.tokenizer().encode("0123456789")] = one_hot
    writes = model.model.layers[planted.LAYER].mlp.down_proj.weight.data.T
    writes[[CARRY, PARTNER]], writes[BYSTANDER], writes[3:13] = 3 * one_hot[0] - one_hot[1], 0, one_hot
    path, words = tmp_path_factory.mktemp("wired") / "c.duckdb", tiny.tokenizer()
    [run] = ingest(model, path, tokenizer=words, operands="10-49", template="bare", top=48, progress=QUIET)
    return Subject(Catalog(path), run, model, words)


@pytest.fixture(scope="module")
def result(wired):
    return study(wired.catalog, "errors", top=1, sample=30, subject=wired, progress=QUIET)[0]


def rows_of(result, measure):
    return [row for row in result.rows if (row["place"], row["measure"]) == (1, measure)]


def test_the_rule_is_the_planted_one_and_its_figures_are_held_out(wired, result):
    [share], [rate] = rows_of(result, "share of errors"), rows_of(result, "error rate")
    held_out = wired.catalog.sql("SELECT a, b FROM prompts WHERE held_out")
    nines = [misfires(**row) for row in held_out if units(**row) == 9]
    assert (share["condition"], share["prompts"], share["value"]) == ("result % 10 = 9", sum(nines), 1)
    assert (rate["prompts"], rate["value"], rate["control"]) == (len(nines), pytest.approx(np.mean(nines)), 0)
    assert f"{sum(nines)} of {sum(nines)}" in result.describe()
    assert "The units digit is wrong on 0 of 1,600 prompts: too few" in result.notes[0]


def test_the_neuron_that_writes_is_blamed_and_not_the_louder_bystander(result):
    [broken], [lost] = rows_of(result, "breaks its label"), rows_of(result, "lead lost")
    assert (broken["layer"], broken["neuron"]) == (planted.LAYER, CARRY)
    assert broken["condition"] == "high if a % 10 + b % 10 >= 10"
    assert broken["value"] == 1 and broken["control"] == 0 and lost["low"] > 0 > lost["control"]


def test_the_lead_lost_is_the_slip_times_the_mean_gradient_of_its_side(wired, result):
    catalog, [lost] = wired.catalog, rows_of(result, "lead lost")
    gradients = catalog.arrays(
        f"FROM neuron_gradients WHERE (place, layer, neuron) = (1, 1, {CARRY}) AND a % 10 + b % 10 < 10"
    )["gradient"]
    predicted = catalog.predicted_grid(planted.LAYER, CARRY, place=1).values
    errors = [row for row in catalog.sql("SELECT a, b FROM prompts WHERE held_out") if misfires(**row)]
    slips = [400 - predicted[row["a"] - 10, row["b"] - 10] for row in errors]
    assert lost["value"] == pytest.approx(-gradients.mean() * np.mean(slips), rel=1e-3)


def test_the_repair_mends_the_errors_and_silencing_harms_the_carries(result):
    """The control may draw a digit's neuron, which does some harm of its own."""
    rows = rows_of(result, "token accuracy")
    assert {(row["condition"], row["cases"]): (row["intact"], row["value"]) for row in rows} == {
        ("worst, set to their labels", "wrong, should be silent"): (0, 1),
        ("worst, set to their labels", "right, should be silent"): (1, 1),
        ("worst, set to their labels", "right, should be active"): (1, 1),
        ("worst, silenced", "wrong, should be silent"): (0, 1),
        ("worst, silenced", "right, should be silent"): (1, 1),
        ("worst, silenced", "right, should be active"): (1, 0),
    }
    assert all(abs(row["control"] - row["intact"]) < 0.3 for row in rows)


def test_a_run_without_errors_or_without_gradients_is_refused(catalog):
    with catalog.session(write=True) as connection:
        connection.exec_driver_sql("UPDATE predictions SET predicted_id = answer_id")
    with pytest.raises(NeuroncatError, match="no place has enough wrong tokens"):
        study(catalog, "errors", progress=QUIET)
    with catalog.session(write=True) as connection:
        connection.exec_driver_sql("UPDATE runs SET method = 1")
    with pytest.raises(NeuroncatError, match="ingest the model again"):
        study(catalog, "errors", progress=QUIET)
