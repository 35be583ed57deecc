import numpy as np
import pytest
import tiny
import torch
from naive import answer_logits

from neuroncat import NeuroncatError, make_task
from neuroncat.catalog import compose
from neuroncat.catalog.bags import save_bag
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest import Subject, steer
from neuroncat.ingest.interventions.steered_variable import SteeredVariable
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.prompts.tokens import tokenize


@pytest.mark.parametrize(
    ("with_grids", "mode", "scale"), [(True, "clamp", 1), (False, "clamp", 1.5), (False, "shift", 1)]
)
def test_steering_matches_plain_hooks(adder, trained, with_grids, mode, scale):
    chosen = trained.sql(
        f"SELECT place, layer, neuron FROM neurons WHERE place = 0 AND layer = 1 AND (has_grid OR {not with_grids})"
    )
    bag = save_bag(trained, "units", compose.of_neurons(trained, [tuple(row.values()) for row in chosen]))
    summary = steer(trained, bag, [3, 8], mode=mode, scale=scale, progress=QUIET)
    fitting = trained.sql("FROM prompts WHERE NOT held_out")
    activations = torch.stack(
        [tiny.plain_pass(adder[0], row["token_ids"] + row["answer_ids"])[1][1, -2] for row in fitting]
    )
    means = {
        digit: activations[[row["result"] % 10 == digit for row in fitting]].mean(0) for digit in range(10)
    }
    rows = trained.sql("FROM steering_results JOIN prompts USING (run, a, b)")
    agree = []
    for row in rows:
        start = means[row["result"] % 10]
        gap = scale * (means[row["chosen"]] - start)
        changes = {
            neuron: lambda x, start=start[neuron.neuron], by=gap[neuron.neuron]: (
                (x if mode == "shift" else start) + by
            )
            for neuron in bag.neurons
        }
        logits = answer_logits(adder[0], row, changes)
        agree.append(
            row["said"] == (str(row["result"])[:-1] + tiny.tokenizer().decode(logits[-2].argmax())).strip(" ")
        )
        assert row["held_out"] and row["result"] % 10 != row["chosen"]
        assert row["followed"] == (row["said"].isdigit() and int(row["said"]) % 10 == row["chosen"])
    assert np.mean(agree) >= (0.95 if with_grids else 1)  # stored grids are rounded
    assert (
        summary[0]["followed"]
        == np.mean([row["followed"] for row in rows if row["chosen"] == 3])
        > summary[0]["before"]
    )
    with pytest.raises(NeuroncatError, match="no training prompt has result % 10 = 11"):
        steer(trained, bag, 11)
    with pytest.raises(NeuroncatError, match=r"places \(1\) can change"):
        steer(trained, save_bag(trained, "tens", compose.of_neurons(trained, [(1, 1, 1)])), np.int64(3))
    with pytest.raises(NeuroncatError, match="not saved"):
        steer(trained, bag.narrowed(None, 3), 3)
    with pytest.raises(NeuroncatError, match="not an expression of a, b and result"):
        steer(trained, bag, 1, "c % 10")


@pytest.mark.parametrize(
    ("variable", "place", "to", "expected"),
    [
        ("a % 10", 0, 3, lambda a, b: (3 + b) % 10),
        ("a % 10 + b % 10 >= 10", 1, 0, lambda a, b: a // 10 + b // 10),
        ("a % 10 + b % 10 >= 10", 1, 1, lambda a, b: a // 10 + b // 10 + 1),
    ],
)
def test_an_operand_or_the_carry_is_followed_if_the_digit_is_what_it_would_be(
    variable, place, to, expected, shared_catalog
):
    every = Subject(shared_catalog, "tiny").prompts(shared_catalog.problems(place=place)[0])
    steered, words = SteeredVariable(shared_catalog, variable, every, [place]), tiny.tokenizer()
    picked = np.array([at for at in range(len(every)) if steered.can_follow(at, to)])
    problems = every.problems.take(picked)
    assert len(picked) > 30
    for digit in range(10):
        predicted = np.full((len(picked), 3), words.encode(str(digit))[0])
        followed = steered.followed(picked, np.full(len(picked), to), predicted, [])
        assert followed.tolist() == (expected(problems.a, problems.b) == digit).tolist()


def test_steering_an_operand_stores_what_it_set(trained):
    bag = save_bag(trained, "all", compose.where(trained, "place = 0"))
    [row] = steer(trained, bag, 3, "a", progress=QUIET)
    stored = trained.sql("FROM steering_results")
    assert row["n"] == len(stored) and row["before"] == 0
    assert all(each["followed"] == (each["said"] == str(3 + each["b"])) for each in stored)


def test_on_a_sampled_range_a_counterfactual_differs_only_by_the_carry(shared_catalog):
    problems, words = make_task("add", operands="100-999", sample=2000).problems(), tiny.tokenizer()
    prompts = tokenize(words, Template("{a}+{b}="), problems)
    carry = SteeredVariable(shared_catalog, "a % 10 + b % 10 >= 10", prompts, [1])
    picked = np.array([at for at in range(0, len(problems), 5) if carry.can_follow(at, 0)])
    without = np.zeros((len(picked), prompts.places), dtype=int)
    without[:, 1] = [words.encode(str((result // 10 - 1) % 10))[0] for result in problems.result[picked]]
    assert len(picked) > 20 and carry.followed(picked, 0 * picked, without, []).all()
