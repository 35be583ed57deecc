"""The labeller on planted neurons, and its sums against least squares on the prompts themselves."""

from functools import cache

import numpy as np
import pytest
import torch

from neuroncat.catalog.heuristics import Heuristic, Range, Residues
from neuroncat.catalog.heuristics.families import FAMILIES
from neuroncat.catalog.tasks.built_in import OPERATORS
from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.halves import split
from neuroncat.ingest.labels.control import calibrate
from neuroncat.ingest.labels.echoes import Written
from neuroncat.ingest.labels.fitting import NEAR_COPY, Fitter, place_groups
from neuroncat.ingest.labels.periods import Sinusoids
from neuroncat.ingest.labels.regression import Moments
from neuroncat.ingest.labels.rules import Rulebook


@cache
def rulebook(operator, hi):
    return Rulebook(make_task(operator, operands=(0, hi)).problems())


@cache
def setting(operator="add", hi=99, tens_written=False):
    problems = make_task(operator, operands=(0, hi)).problems()
    book, every = rulebook(operator, hi), np.arange(len(problems))
    written = problems.result[:, None] // 10 * tens_written
    groups = place_groups(book, every, split(problems, 0), written, True, torch.device("cpu"))
    return problems, book, Fitter(book, Written(groups), fine=True)


def fit(neurons, operator="add", hi=99, tens_written=False):
    fitter, grids = (
        setting(operator, hi, tens_written)[2],
        torch.tensor(np.array(neurons).T, dtype=torch.float32),
    )
    false_label_rate = calibrate(fitter, grids, seed=0)
    return fitter.fit(fitter.groups.sums(grids), resolution=1e-5), false_label_rate


def texts(labels, neuron):
    return [setting()[1].rules[rule].heuristic.sql for rule in labels.rule[neuron] if rule >= 0]


@pytest.mark.parametrize("operator", OPERATORS)
def test_planted_rules_of_every_family_come_back(operator):
    """Each rule explains half of its neuron's variance; it is back if its prompts overlap by 0.9."""
    problems, book, _ = setting(operator)
    random, planted = np.random.default_rng(1), []
    for family in FAMILIES:
        rules = [Heuristic.of(rule) for rule in family.rules(problems)]
        masks = (rules[at].mask(problems) for at in random.permutation(len(rules))[:400])
        usable = [mask for mask in masks if 30 <= mask.sum() <= len(problems) - 30]
        planted += [(family.name, usable[at % len(usable)], (-1) ** at) for at in range(30 if usable else 0)]
    assert {name for name, _, _ in planted} >= {family.name for family in FAMILIES} - {
        "multi_result",
        "wave",
        "word_set",
    }
    neurons = [3 + sign * mask / mask.std() + random.normal(size=len(mask)) for _, mask, sign in planted]
    labels, false_label_rate = fit(neurons, operator)

    back = {}
    for (name, mask, sign), rule, polarity in zip(
        planted, labels.rule[:, 0], labels.polarity[:, 0], strict=True
    ):
        found = book.rules[rule].heuristic.mask(problems)
        found = (
            found if polarity == sign else ~found
        )  # the complement, in the other polarity, is the same rule
        overlap = min((x & y).sum() / (x | y).sum() for x, y in ((found, mask), (~found, ~mask)))
        back.setdefault(name, []).append(rule >= 0 and overlap >= 0.9)
    assert {name: rate for name, hits in back.items() if (rate := np.mean(hits)) < 0.95} == {}
    assert (labels.rule[:, 1] >= 0).float().mean() < 0.05
    assert false_label_rate <= 0.01


@pytest.mark.parametrize(("operator", "hi"), [("add", 99), ("div", 99), ("add", 19), ("sub", 19), ("mul", 9)])
def test_noise_constant_and_dead_neurons_get_no_label(operator, hi):
    problems, random = setting(operator, hi)[0], np.random.default_rng(2)
    shape = (300, len(problems))
    noise = [*random.normal(size=shape), *random.lognormal(0, 2, shape), *(random.random(shape) < 0.02)]
    still = [0 * problems.a, 0 * problems.a + 7.3, 1000 + 1e-4 * (problems.a > 5)]
    labels, false_label_rate = fit([*still, *noise], operator, hi, tens_written=operator != "div")
    assert (labels.rule[:3] < 0).all()
    assert (labels.rule[3:, 0] >= 0).float().mean() <= (0 if hi == 99 else 0.01)
    assert false_label_rate <= 0.01


def test_several_rules_come_back_in_order_of_strength():
    problems, random = setting()[0], np.random.default_rng(3)
    rules = [Residues("result", 10, (2, 3, 4)), Range("a", 20, 49), Range("a % 10 + b % 10", 10, None)]
    neuron = sum(
        size * Heuristic.of(rule).mask(problems) for size, rule in zip((3, -2, 1), rules, strict=True)
    )
    labels, _ = fit([neuron + 0.3 * random.normal(size=len(problems))])
    assert texts(labels, 0) == [rule.sql for rule in rules]
    assert labels.coefficient[0, :3] == pytest.approx([3, -2, 1], abs=0.05)


def test_a_narrow_rule_passes_on_less_than_a_wide_one():
    problems, random = setting()[0], np.random.default_rng(4)
    masks = problems.a == problems.b, problems.a < 50
    labels, _ = fit([0.25 * mask / mask.std() + random.normal(size=len(mask)) for mask in masks])
    assert (texts(labels, 0), texts(labels, 1)) == (["a = b"], [])
    assert labels.alone[0, 0] < 0.1


def smooth_neurons(count=40):
    problems, random = setting()[0], np.random.default_rng(5)
    features = [
        np.cos(problems[name] * 2 * np.pi / period)
        for name in ("a", "b", "result")
        for period in (10, 37, 90)
    ]
    return np.maximum(random.normal(size=(count, 9)) ** 3 @ features, -0.2) + 0.1 * random.normal(
        size=(count, len(problems))
    )


def test_every_figure_matches_least_squares_on_the_prompts():
    (problems, book, fitter), neurons = setting(), smooth_neurons()
    labels, held = fit(neurons, tens_written=True)[0], fitter.groups.held_out
    by_tens = list(np.eye(20)[problems.result // 10].T)

    def explained(values, columns):
        design = np.array(columns, dtype=float).T
        theta = np.linalg.lstsq(design[~held], values[~held])[0]
        errors = values - design @ theta, values - values[~held].mean()
        return 1 - np.sum(errors[0][held] ** 2) / np.sum(errors[1][held] ** 2), theta

    real = (labels.rule >= 0) & ~labels.is_echo
    assert real[:, 3].sum() > 10 and labels.is_echo.sum() > 5
    for at, values in enumerate(neurons):
        masks = [book.rules[rule].heuristic.mask(problems) for rule in labels.rule[at, real[at]]]
        written, (together, theta) = explained(values, by_tens)[0], explained(values, by_tens + masks)
        whole = max(1, 1 - written)
        assert labels.explained[at].nan_to_num() == pytest.approx((together - written) / whole, abs=1e-4)
        assert labels.coefficient[at, real[at]] == pytest.approx(theta[20:], abs=1e-3)
        assert labels.added[at, real[at]].sum() == pytest.approx((together - written) / whole, abs=1e-4)
        for turn, mask in enumerate(masks):
            alone, slopes = explained(values, [*by_tens, mask])
            assert labels.alone[at, turn] == pytest.approx((alone - written) / whole, abs=1e-4)
            assert (labels.polarity[at, turn], labels.share[at, turn]) == (
                np.sign(slopes[-1]),
                pytest.approx(mask[~held].mean()),
            )
        for rule in labels.rule[at, labels.is_echo[at]]:
            rest = values - theta[20:] @ np.reshape(masks, (-1, len(values)))
            share, (_, slope) = explained(
                rest, [np.ones(len(rest)), book.rules[rule].heuristic.mask(problems)]
            )
            assert labels.coefficient[at, len(masks)] == pytest.approx(slope, abs=1e-3)
            assert labels.alone[at, len(masks)] == pytest.approx(
                share * rest[held].var() / values[held].var(), abs=2e-3
            )


def test_no_two_labels_of_a_neuron_are_near_copies():
    problems, book, _ = setting()
    for rules in fit(smooth_neurons())[0].rule:
        masks = [book.rules[rule].heuristic.mask(problems) for rule in rules if rule >= 0]
        assert len(masks) < 2 or np.abs(np.triu(np.corrcoef(masks), 1)).max() < NEAR_COPY + 0.02


def test_no_rule_has_a_bound_that_its_other_term_rules_out():
    for rule in setting()[1].rules:
        if rule.family == "either_order" and len(rule.heuristic.terms) == 2:
            smaller, larger = rule.heuristic.terms
            assert smaller.lo <= larger.lo and smaller.hi <= larger.hi, rule.heuristic.sql


def test_the_held_out_half_chooses_nothing():
    neurons, held = smooth_neurons(), setting()[2].groups.held_out
    disturbed = neurons + held * 0.3 * np.random.default_rng(6).normal(size=neurons.shape)
    before, after = fit(neurons)[0], fit(disturbed)[0]
    both = (before.rule >= 0) & (after.rule >= 0)
    assert both.sum() > 80
    assert (before.rule[both] == after.rule[both]).all()


@pytest.mark.parametrize("operator", OPERATORS)
def test_no_two_rules_have_equal_or_complementary_masks(operator):
    problems, book, _ = setting(operator, 19)
    masks = np.array([rule.heuristic.mask(problems) for rule in book.rules])
    assert len({(mask ^ mask[0]).tobytes() for mask in masks}) == len(masks)
    rows, grouping = book.rows(np.arange(len(masks)))
    assert (
        np.take_along_axis(rows, setting(operator, 19)[2].groups.index.T[grouping], axis=1) == masks
    ).all()


def test_groups_stay_bounded_on_a_large_multiplication_grid():
    book = Rulebook(make_task("mul", operands=(0, 299)).problems())
    assert sum(map(len, book.groupings[: book.coarse])) < 2500


def test_planted_periods_and_phases_come_back_and_a_ramp_has_none():
    problems, book, fitter = setting()
    waves = [(10, 3), (2.5, 1), (2, 1), (7, 6.5), (25, 20)]
    neurons = [
        *(np.cos(2 * np.pi * (problems.result - phase) / period) for period, phase in waves),
        problems.result,
    ]
    moments = Moments(fitter.written, fitter.groups.sums(torch.tensor(np.array(neurons).T)))
    period, phase, share = Sinusoids(book, fitter.groups, "result", problems.result).strongest(moments)
    assert torch.stack([period, phase], 1)[:-1] == pytest.approx(np.array(waves), abs=0.01)
    assert share[:-1] == pytest.approx(1, abs=1e-3)
    assert period[-1].isnan()
    assert Sinusoids(book, fitter.groups, "a", problems.a).strongest(moments)[0].isnan().all()


@pytest.mark.parametrize("operator", OPERATORS)
def test_bumps_steps_and_ramps_have_no_period(operator):
    problems, book, fitter = setting(operator)
    result, (low, middle, high) = problems.result, np.quantile(problems.result, [0.4, 0.5, 0.6])
    neurons = [
        problems.a < problems.b + 5,
        result >= 3,
        problems.a - problems.b,
        result > middle,
        np.log1p(result),
    ]
    neurons += [
        (result >= low) & (result <= high),
        result // 10 == 3,
        problems.a // 10 == 4,
        result == int(middle),
    ]
    moments = Moments(fitter.written, fitter.groups.sums(torch.tensor(np.array(neurons, dtype=float).T)))
    for variable in ("a", "b", "result"):
        assert Sinusoids(book, fitter.groups, variable, problems[variable]).strongest(moments).isnan().all()


def test_a_period_is_found_among_too_many_results_to_group_by_value():
    problems, book, fitter = setting("mul")
    moments = Moments(fitter.written, fitter.groups.sums(torch.tensor(problems.result[:, None] % 7 == 0)))
    assert Sinusoids(book, fitter.groups, "result", problems.result).strongest(moments)[0] == 7


def test_a_comb_has_its_own_period_rather_than_a_harmonic():
    problems, book, fitter = setting()
    combs = problems.result[:, None] % 10 == np.arange(10)
    moments = Moments(fitter.written, fitter.groups.sums(torch.tensor(combs)))
    period, phase, _ = Sinusoids(book, fitter.groups, "result", problems.result).strongest(moments)
    assert period.tolist() == [10] * 10
    assert (phase.round() % 10).tolist() == list(range(10))
