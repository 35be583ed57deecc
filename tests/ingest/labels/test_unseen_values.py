"""Labels on sampled axes, where the held-out prompts have operand values that fitting never saw."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy.stats import ranksums

from neuroncat import NeuroncatError
from neuroncat.catalog.heuristics import Heuristic, Range, Residues
from neuroncat.catalog.heuristics.families import FAMILIES
from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.halves import split
from neuroncat.ingest import fit_labels
from neuroncat.ingest.labels import control, unseen_values
from neuroncat.ingest.labels.matrix import matrix_fitter
from neuroncat.ingest.labels.rules import Rulebook

LEVELS = {
    "normal": lambda random, shape: random.normal(size=shape),
    "heavy": lambda random, shape: random.lognormal(0, 2, shape),
    "sparse": lambda random, shape: random.random(shape) < 0.04,
}


@cache
def setting(task="add"):
    problems = make_task(task, operands="1000-9999", sample=4000).problems()
    book, every = Rulebook(problems), np.arange(len(problems))
    fitter = matrix_fitter(book, every, split(problems, 0), every[:, None] * 0, torch.device("cpu"))
    return problems, book, fitter


def fit(neurons, task="add"):
    fitter, grids = setting(task)[2], torch.tensor(neurons, dtype=torch.float32)
    return fitter.fit(fitter.groups.sums(grids), 1e-5, primary_only=True).rule[:, 0]


def by_value(values, kind, count, random):
    """[prompts, count]: a random level for each value."""
    return 1.0 * LEVELS[kind](random, (values.max() + 1, count))[values]


def test_the_halves_share_no_value_and_each_has_every_digit():
    problems = setting()[0]
    held = split(problems, 0)
    fitting, held_out = ({*problems.a[half], *problems.b[half]} for half in (~held, held))
    assert not fitting & held_out and len(fitting) == len(held_out)
    for values in (fitting, held_out):
        assert [len({str(value)[column] for value in values}) for column in range(4)] == [9, 10, 10, 10]


@pytest.mark.parametrize(("task", "kind"), [*(("add", kind) for kind in LEVELS), ("sub", "heavy")])
def test_random_functions_of_the_operands_get_no_label_even_before_calibration(task, kind):
    problems, random = setting(task)[0], np.random.default_rng(0)
    f, g = (by_value(values, kind, 300, random) for values in (problems.a, problems.b))
    rates = (fit(np.hstack([f, g, f + g, f * g]), task) >= 0).view(4, -1).float().mean(1)
    assert rates.max() <= 0.01


def test_without_the_rank_test_luck_gets_through_and_the_control_sees_it(monkeypatch):
    (problems, _, fitter), random = setting(), np.random.default_rng(0)
    monkeypatch.setattr(unseen_values, "DEVIATIONS", -np.inf)
    monkeypatch.setattr(fitter, "chance", 0.0)
    neurons = by_value(problems.a, "heavy", 600, random)
    assert (fit(neurons) >= 0).float().mean() > 0.01
    control.calibrate(fitter, torch.tensor(neurons, dtype=torch.float32), seed=0)
    assert fitter.chance > 0.1  # shuffled prompts reach about 0.003


def test_for_a_rule_on_one_operand_it_is_wilcoxons_test():
    (problems, _, fitter), random = setting(), np.random.default_rng(1)
    held, unseen = fitter.groups.held_out, fitter.unseen
    mask = problems.a % 10 < 3
    neurons = by_value(problems.a, "heavy", 200, random) + random.uniform(0, 4, 200) * mask[:, None]
    rules = np.tile(mask[:, None] - 0.3, 200)
    sums = (fitter.groups.sums(torch.tensor(each)) for each in (neurons, rules))
    by_values = [
        (each.groups[1] + each.centre * fitter.groups.counts[1, :, None])[unseen.values].T for each in sums
    ]
    score = torch.tensor((neurons * rules)[held].sum(0))
    confirmed = unseen.confirm(*by_values, score, 0 * score, 0 * score).numpy()

    first = np.flatnonzero(held)[np.unique(problems.a[held], return_index=True)[1]]
    expected = ranksums(neurons[first][mask[first]], neurons[first][~mask[first]]).statistic
    clear = np.abs(expected - unseen_values.DEVIATIONS) > 0.01
    assert 40 < confirmed.sum() < 160
    assert (confirmed == (expected > unseen_values.DEVIATIONS))[clear].all()


def test_planted_rules_in_every_column_come_back_beside_random_levels():
    (problems, book, _), random = setting(), np.random.default_rng(2)
    rules = [
        Residues("a", 10, (3, 4, 5)),
        Residues("b // 10", 10, (1, 2, 3, 4)),
        Range("a", 3000, 5999),
        Residues("result", 10, (7,)),
        Residues("result // 100", 10, (2, 3)),
        Residues("result // 1000", 10, (4, 5)),
        *(Range(f"a % {base} + b % {base}", base, None) for base in (10, 100, 1000)),
        Range("a // 100 % 10 + b // 100 % 10", 9, 9),
        Residues("a // 10", 10, (1, 2, 3)) & Residues("b // 10", 10, (6, 7, 8)),
    ]
    masks = np.array([Heuristic.of(rule).mask(problems) for rule in rules]).T
    levels = sum(by_value(values, "normal", len(rules), random) for values in (problems.a, problems.b))
    found = fit(masks / masks.std(0) + 0.3 * levels + 0.5 * random.normal(size=masks.shape))
    for rule, mask, index in zip(rules, masks.T, found.tolist(), strict=True):
        assert (
            index >= 0 and abs(np.corrcoef(mask, book.rules[index].heuristic.mask(problems))[0, 1]) > 0.85
        ), rule


def test_leading_digits_that_tell_the_fitting_values_apart_do_not_hide_the_last():
    problems = make_task("larger", operands="1000-9999", sample=10_000).problems()
    written, rule = problems.result[:, None] // [1000, 100, 10] % 10, Residues("result", 10, (3, 4, 5))
    [label] = fit_labels(Heuristic.of(rule).mask(problems), problems, [rule], written=written).labels
    assert label["coefficient"] == pytest.approx(1, abs=0.01)


def test_groups_follow_the_sample_and_not_the_range():
    book = Rulebook(
        make_task("add", operands=(10**8, 10**9 - 1), sample=2000).problems(),
        [each for each in FAMILIES if not each.fine],
    )
    assert sum(map(len, book.groupings[: book.coarse])) < 1500


def test_a_split_of_ones_own_must_keep_the_values_apart():
    problems = setting()[0]
    with pytest.raises(NeuroncatError, match="no value may be in both halves"):
        fit_labels(problems.a, problems, held_out=np.arange(len(problems)) % 2 == 0)
