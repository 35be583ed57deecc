from functools import partial

import naive
import numpy as np
import pytest
import tiny
from naive import as_heads, by, mean_ablation

from neuroncat.ingest.studies import datasets, head_knockouts, patching
from neuroncat.ingest.studies.estimates import FALL


def test_heads_are_knocked_out_one_by_one_beside_other_heads(context, adder):
    heads = [(2, 1), (0, 3), (1, 1)]
    study = context("head-knockout", sample=12, heads=heads)
    rows = by(head_knockouts.head_knockout(study)["study_results"], "measure", "condition", "size")
    fitting, examples = map(naive.examples, study.halves)
    ranks = context("head-knockout").random_ranks(len(examples), heads)
    assert ((ranks < 3).sum((1, 2)) == 3).all() and not (study.head_mask(heads) & (ranks < 9)).any()
    assert len({draw.tobytes() for draw in ranks}) == len(examples)
    logits = mean_ablation(adder, fitting, lambda x: x.predicting)
    for size in (1, 3):
        treated = [logits(x, as_heads(heads[:size])) for x in examples]
        control = [logits(x, as_heads(np.argwhere(ranks[at] < size))) for at, x in enumerate(examples)]
        for measure, score in (("accuracy", naive.Example.correct), (FALL, partial(naive.fall, adder))):
            row = rows[measure, "the task", size]
            expected = [np.mean(list(map(score, examples, found))) for found in (treated, control)]
            assert [row["value"], row["control"]] == pytest.approx(expected, abs=1e-3)
    assert rows["accuracy", "the task", 3]["value"] < rows["accuracy", "the task", 3]["intact"] == 1
    assert rows["accuracy", "unrelated text", 3]["prompts"] > 100


def test_key_heads_are_the_strongest_on_fitting_pairs(context):
    rows = patching.path_patching(context("path-patching"))["patching_effects"]
    expected = [(row["layer"], row["head"]) for row in sorted(rows, key=lambda row: -row["estimate"])[:3]]
    assert head_knockouts.chosen_heads(context("transfer", top=3)) == expected


def test_transfer_knocks_out_the_same_heads_on_each_task(context, adder, shared_adding):
    heads, words = [(0, 0), (1, 1), (2, 1)], tiny.tokenizer()
    rows = by(
        head_knockouts.transfer(context("transfer", sample=40, heads=heads))["study_results"],
        "condition",
        "cases",
    )
    base = next(datasets.related_datasets(context("transfer", sample=40)))
    examples = naive.unpaired(base.prompts)
    logits = mean_ablation(adder, naive.unpaired(base.fitting), lambda x: x.predicting)
    correct = np.array([x.correct(logits(x, as_heads(heads))) for x in examples])
    for cases, which in base.cases.items():
        assert rows["the run's own", cases]["value"] == pytest.approx(correct[which].mean())
    assert rows["the run's own", "all"]["value"] < rows["the run's own", "all"]["intact"]

    held_out = {row["text"] for row in shared_adding.sql("SELECT text FROM prompts WHERE held_out")}
    assert {words.decode(x.ids[1 : x.start]) for x in examples} <= held_out
    texts = {
        dataset.name: words.decode(naive.Example(dataset.prompts, 0).ids[1:])
        for dataset in datasets.related_datasets(context("transfer"))
    }
    assert {name for name, _ in rows} == set(texts) and len(texts) == 13
    a, _, b, _, result = texts["operator: mul"].split()
    assert int(a) * int(b) == int(result) and len(texts["operands: 4-digit"].split()[0]) == 4
    assert texts["number words"].startswith(
        "twenty-four plus twelve is thirty-six\nnine plus three is twelve\n"
    )
