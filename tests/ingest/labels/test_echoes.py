"""Labels beside the tokens already written, on planted neurons. Answers are split into tokens as plain text."""

import re
from functools import cache

import numpy as np
import pytest
import torch

from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.ingest.labels.echoes import Written
from neuroncat.ingest.labels.fitting import Fitter, place_groups
from neuroncat.ingest.labels.periods import Sinusoids
from neuroncat.ingest.labels.regression import Moments
from neuroncat.ingest.labels.rules import Rulebook

# Operator, largest operand, digits a token and place. Products of 0-149 have too many beginnings to group by.
CASES = [("add", 99, 1, 0), ("add", 99, 1, 1), ("mul", 149, 1, 0), ("mul", 59, 3, 0), ("add", 99, 2, 0)]
rulebook = cache(lambda operator, hi: Rulebook(make_task(operator, operands=(0, hi)).problems()))


@cache
def setting(operator, hi, digits, place):
    book = rulebook(operator, hi)
    answers = [re.findall(rf"\d{{1,{digits}}}", str(result)) for result in book.problems.result]
    having = np.flatnonzero([len(tokens) > place for tokens in answers])
    written = [answers[at][: -1 - place] for at in having]
    width = max(map(len, written))
    ids = np.array([[-1] * (width - len(tokens)) + [int(token) for token in tokens] for tokens in written])
    held_out = np.random.default_rng(0).random(len(answers)) < 0.5
    groups = place_groups(book, having, held_out, ids, False, torch.device("cpu"))
    return book, book.problems.take(having), written, Fitter(book, Written(groups), fine=False)


def copiers(written):
    """Neurons that read one written token, counted from either end, or how many there are, or their size."""
    width, table = max(map(len, written)), np.random.default_rng(1).normal(size=1000)
    tokens = [
        [int(text[at]) if -len(text) <= at < len(text) else 0 for text in written]
        for at in range(-width, width)
    ]
    size = np.log1p([int("".join(text) or 0) for text in written])
    return np.array([*tokens, *table[tokens], [len(text) for text in written], size], dtype=float)


def fit(fitter, neurons):
    return fitter.fit(fitter.groups.sums(torch.tensor(neurons.T, dtype=torch.float32)), resolution=1e-5)


def test_a_perfect_rule_explains_all_and_no_more_where_the_written_groups_are_small():
    _, problems, _, fitter = setting("mul", 149, 1, 0)
    assert fit(fitter, np.array([problems.a % 10 == 3], dtype=float)).explained[0] == pytest.approx(
        1, abs=1e-3
    )


@pytest.mark.parametrize("case", CASES)
def test_a_neuron_that_copies_what_is_written_gets_only_an_echo(case):
    book, problems, written, fitter = setting(*case)
    labels = fit(fitter, copiers(written))
    assert labels.is_echo[:, 0].any() and (labels.is_echo == (labels.rule >= 0)).all()
    assert labels.explained.isnan().all()
    for rule in labels.rule[labels.is_echo]:
        sides = set(zip(map(tuple, written), book.rules[rule].heuristic.mask(problems), strict=True))
        assert len(sides) == len(set(map(tuple, written)))  # one side for each text


@pytest.mark.parametrize("case", CASES)
def test_a_rule_beside_a_larger_echo_is_the_primary_label(case):
    book, problems, written, fitter = setting(*case)
    echoes, rule = copiers(written), np.isin(problems.a % 10, (3, 4))
    labels = fit(fitter, 5 * echoes / echoes.std(1, keepdims=True) + rule / rule.std())
    assert {book.rules[rule].heuristic.sql for rule in labels.rule[:, 0]} == {"a % 10 IN (3, 4)"}
    assert labels.coefficient[:, 0] == pytest.approx(1 / rule.std(), rel=0.02)
    assert ((labels.rule >= 0) & ~labels.is_echo).sum() == len(echoes)


def test_a_range_of_results_keeps_only_what_is_not_written():
    book, problems, _, fitter = setting("add", 99, 1, 1)
    labels = fit(fitter, np.array([problems.result >= 80]))
    real, echo = (book.rules[rule].heuristic.mask(problems) for rule in labels.rule[0, :2])
    assert labels.is_echo[0].tolist() == [False, True, False, False, False]
    assert (real == (problems.result // 20 == 4)).all()
    assert len({*zip(echo, problems.result >= 100, strict=True)}) == 2


def test_the_written_tens_digit_gives_no_period():
    book, problems, _, fitter = setting("add", 99, 1, 0)
    neurons = torch.tensor(np.c_[problems.result // 10 % 2, problems.result % 10 < 5])
    moments = Moments(fitter.written, fitter.groups.sums(neurons))
    period = Sinusoids(book, fitter.groups, "result", problems.result).strongest(moments)[0]
    assert period[0].isnan() and period[1] == 10
