"""Labels for a matrix of one's own, in the vocabulary of its task."""

import numpy as np
import pytest
import torch

from neuroncat import NeuroncatError
from neuroncat.catalog.heuristics import Range, Residues
from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.halves import split
from neuroncat.ingest import fit_labels


def primaries(fit, column="heuristic"):
    return {row["unit"]: row[column] for row in fit.labels if row["turn"] == 1}


def test_under_a_modulus_a_wave_is_a_label_and_a_period():
    problems, random = make_task("add-mod-113").problems(), np.random.default_rng(0)
    planted = [("a", 17), ("b", 34), ("result", 45), ("result", 2), ("a", 56), ("b", 28), ("a", 1)]
    waves = [np.cos(2 * np.pi * k * (problems[name] - 1.2) / 113).clip(min=0) for name, k in planted]
    neurons = np.array([*waves, problems.a / 113, abs(problems.result - 50) < 5]).T
    fit = fit_labels(neurons + 0.1 * random.normal(size=neurons.shape), problems)

    assert [(row["variable"], row["period"], row["phase"]) for row in fit.periods] == [
        (name, pytest.approx(113 / k), pytest.approx(1.2, abs=0.02 * 113 / k)) for name, k in planted
    ]  # so the ramp and the bump have none
    texts, words = primaries(fit), primaries(fit, "description")
    for unit, (name, k) in enumerate(planted[:-1]):
        assert texts[unit].startswith(f"({k} * {name}) % 113") and f"period 113/{k} " in words[unit]
    assert min(primaries(fit, "explained")[unit] for unit in range(len(planted))) > 0.7
    assert fit.false_label_rate <= 0.01


def test_weekdays_are_labelled_in_words():
    task = make_task("weekdays")
    problems = task.problems()
    wave = np.cos(2 * np.pi * 2 * problems.result / 7)
    fit = fit_labels(torch.tensor(np.array([problems.a < 2, np.isin(problems.result, (2, 6)), wave]).T), task)
    assert list(primaries(fit, "description").values())[:2] == [
        "a is Monday or Tuesday",
        "the result is Wednesday or Sunday",
    ]
    assert [(row["unit"], row["variable"], row["period"]) for row in fit.periods] == [(2, "result", 3.5)]


def test_a_tasks_own_variable_and_negative_values():
    task = make_task(
        result=lambda a, b: a - b, operands=(-15, 15), variables={"ones": lambda a, b: (a ^ b).bit_count()}
    )
    problems = task.problems()
    neurons = [
        problems["ones"] == 2,
        problems.result % 3 == 1,
        abs(problems.result) % 10 == 3,
        problems.result < 0,
    ]
    texts = primaries(fit_labels(np.array(neurons).T, task))
    assert texts[0] == "variables['ones'] = 2"
    assert texts[1] == "(result % 3 + 3) % 3 = 1"
    assert texts[2] == "abs(result) % 10 = 3"
    assert texts[3] == "a < b"


def test_the_figures_are_least_squares_on_the_halves_given():
    problems, random = make_task("add", operands="0-19").problems(), np.random.default_rng(1)
    rules, held = [Range("a", 0, 4), Residues("b", 3, (1,))], split(problems, seed=5)
    design = np.array([np.ones(len(problems)), problems.a <= 4, problems.b % 3 == 1]).T
    neuron = design @ [7, 3, -2] + random.normal(size=len(problems))
    first, second = fit_labels(neuron, problems, rules, held_out=held).labels
    theta = np.linalg.lstsq(design[~held], neuron[~held])[0]
    errors = neuron - design @ theta, neuron - neuron[~held].mean()
    assert [first["baseline"], first["coefficient"], second["coefficient"]] == pytest.approx(theta, abs=1e-4)
    assert second["explained_together"] == pytest.approx(
        1 - (errors[0][held] ** 2).sum() / (errors[1][held] ** 2).sum(), abs=1e-4
    )


def test_no_offset_or_scale_hides_a_rule():
    problems = make_task("add", operands="0-19").problems()
    step = 1.0 * (problems.a >= 10)
    found = fit_labels(np.c_[1e7 + step, 1e-20 * step, 0 * step, 0 * step + 0.1], problems).labels
    low, high = (
        [row["baseline"] + row["coefficient"] * (row["polarity"] == side) for row in found]
        for side in (-1, 1)
    )
    assert [row["unit"] for row in found] == [0, 1]
    assert [low[0] - 1e7, high[0] - 1e7, low[1] * 1e20, high[1] * 1e20] == pytest.approx(
        [0, 1, 0, 1], abs=1e-4
    )


def test_what_the_written_tokens_say_is_no_label():
    problems = make_task("add", operands="0-19").problems()
    tens, rules = problems.result // 10, [Range("result", 10, 19), Range("a", 0, 9)]
    assert primaries(fit_labels(tens == 1, problems, rules)) == {0: "result BETWEEN 10 AND 19"}
    assert not fit_labels(tens == 1, problems, rules, written=tens[:, None]).labels


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activations": np.zeros((3, 400))}, r"shape \[400 prompts, units\]"),
        ({"activations": np.r_[np.nan, np.arange(399.0)]}, "NaN"),
        ({"activations": ["many"] * 400}, "array or a tensor"),
        ({"task": "add"}, "not a task"),
        ({"rules": [Range("gap", 0, 1)]}, "no variable 'gap'"),
        ({"rules": ["a < 5"]}, "not a rule"),
        ({"rules": []}, "too few prompts"),
        ({"held_out": np.arange(400) < 5}, "30 prompts in each half"),
        ({"held_out": np.arange(400) % 2}, "True or False"),
        ({"written": np.zeros(400)}, "token ids"),
    ],
)
def test_bad_input_gets_one_line(change, message):
    given = {
        "activations": np.arange(400.0),
        "task": make_task("add", operands="0-19"),
        "rules": [Range("a", 0, 4)],
    }
    with pytest.raises(NeuroncatError, match=message):
        fit_labels(**given | change)
