"""The studies of heads against plain hooks."""

from collections import defaultdict
from functools import partial

import naive
import numpy as np
import pytest
import tiny
import torch

from neuroncat.catalog.tasks.arithmetic import OPERATORS, Problems
from neuroncat.ingest.studies import circuits, head_knockouts, patching, redirecting, sources, tasks
from neuroncat.ingest.studies.trials import FALL


def by(rows, *keys):
    return {tuple(row.get(key) for key in keys): row for row in rows}


def role(example, position):
    """Answer positions by their step. The others by their group, or the group before, and their distance to its end."""
    if position >= example.start - 1:
        return position - example.start
    group = example.group[: example.start - 1].tolist()
    latest = [max(group[: at + 1]) for at in range(len(group))]
    stretch = list(zip(group, latest, strict=True))
    return stretch[position], stretch[position:].count(stretch[position])


def mean_ablation(made, fitting, positions):
    """Gives logits(example, dropped), where dropped is [(kind, layer, head)]."""
    seen = defaultdict(list)
    for example in fitting:
        found = naive.run(made, example.ids)[1]
        for position in positions(example):
            for site, values in found.items():
                seen[site, role(example, position)].append(values[position])
                seen[site, None].append(values[position])
    means = {key: torch.stack(values).mean(0) for key, values in seen.items()}

    def logits(example, dropped):
        def edit(kind, layer, tensor):
            for head in (head for *site, head in dropped if site == [kind, layer]):
                for position in positions(example):
                    usual = means.get(((kind, layer), role(example, position)), means[(kind, layer), None])
                    tensor[position, naive.columns(head)] = usual[naive.columns(head)]

        return naive.run(made, example.ids, edit)[0]

    return logits


def as_heads(heads):
    return [("heads", int(layer), int(head)) for layer, head in heads]


def test_faithfulness_as_heads_are_added(lab, adder):
    study = lab("circuit")
    rows = by(circuits.head_circuit(study)["study_results"], "measure", "size")
    fitting, examples = map(naive.examples, study.halves)
    ranked, ranks = patching.ranked_heads(study), lab("circuit").random_ranks(len(examples))
    logits = mean_ablation(adder, fitting, lambda x: range(1, len(x.ids)))

    def normalised(dropped):
        return np.mean([x.normalised(logits(x, dropped(at))) for at, x in enumerate(examples)])

    everything = normalised(lambda _: [])
    nothing = normalised(lambda _: as_heads(ranked) + [("mlp", layer, None) for layer in range(3)])
    for size in (0, 4, 8):
        row = rows["faithfulness", size]
        own = normalised(lambda _, size=size: as_heads(ranked[size:]))
        control = normalised(lambda at, size=size: as_heads(np.argwhere(ranks[at] >= size)))
        assert row["value"] == pytest.approx((own - nothing) / (everything - nothing), abs=2e-3)
        assert row["control"] == pytest.approx((control - nothing) / (everything - nothing), abs=2e-3)


def test_heads_are_knocked_out_one_by_one_beside_other_heads(lab, adder):
    heads = [(2, 1), (0, 3), (1, 1)]
    study = lab("head-knockout", sample=12, heads=heads)
    rows = by(head_knockouts.head_knockout(study)["study_results"], "measure", "condition", "size")
    fitting, examples = map(naive.examples, study.halves)
    ranks = lab("head-knockout").random_ranks(len(examples), heads)
    assert ((ranks < 3).sum((1, 2)) == 3).all() and not (study.head_mask(heads) & (ranks < 9)).any()
    assert len({own.tobytes() for own in ranks}) == len(examples)
    logits = mean_ablation(adder, fitting, lambda x: x.predicting)
    for size in (1, 3):
        own = [logits(x, as_heads(heads[:size])) for x in examples]
        control = [logits(x, as_heads(np.argwhere(ranks[at] < size))) for at, x in enumerate(examples)]
        for measure, score in (("accuracy", naive.Example.correct), (FALL, partial(naive.fall, adder))):
            row = rows[measure, "the task", size]
            expected = [np.mean(list(map(score, examples, found))) for found in (own, control)]
            assert [row["value"], row["control"]] == pytest.approx(expected, abs=1e-3)
    assert rows["accuracy", "the task", 3]["value"] < rows["accuracy", "the task", 3]["intact"] == 1
    assert rows["accuracy", "unrelated text", 3]["prompts"] > 100


def test_key_heads_are_the_strongest_on_fitting_pairs(lab):
    rows = patching.path_patching(lab("path-patching"))["patching_effects"]
    expected = [(row["layer"], row["head"]) for row in sorted(rows, key=lambda row: -row["estimate"])[:3]]
    assert head_knockouts.chosen_heads(lab("transfer", top=3)) == expected


def test_transfer_knocks_out_the_same_heads_on_each_task(lab, adder, shared_adding):
    heads, words = [(0, 0), (1, 1), (2, 1)], tiny.tokenizer()
    rows = by(
        head_knockouts.transfer(lab("transfer", sample=40, heads=heads))["study_results"],
        "condition",
        "cases",
    )
    own = next(tasks.related_tasks(lab("transfer", sample=40)))
    examples = naive.unpaired(own.items)
    logits = mean_ablation(adder, naive.unpaired(own.fitting), lambda x: x.predicting)
    correct = np.array([x.correct(logits(x, as_heads(heads))) for x in examples])
    for cases, which in own.cases.items():
        assert rows["the run's own", cases]["value"] == pytest.approx(correct[which].mean())
    assert rows["the run's own", "all"]["value"] < rows["the run's own", "all"]["intact"]

    held_out = {row["text"] for row in shared_adding.sql("SELECT text FROM prompts WHERE held_out")}
    assert {words.decode(x.ids[1 : x.start]) for x in examples} <= held_out
    texts = {
        task.name: words.decode(naive.Example(task.items, 0).ids[1:])
        for task in tasks.related_tasks(lab("transfer"))
    }
    assert {name for name, _ in rows} == set(texts) and len(texts) == 13
    a, _, b, _, result = texts["operator: mul"].split()
    assert int(a) * int(b) == int(result) and len(texts["operands: 4-digit"].split()[0]) == 4
    assert texts["number words"].startswith(
        "twenty-four plus twelve is thirty-six\nnine plus three is twelve\n"
    )


def test_carries_and_number_words():
    a, b = np.array([15, 14, 150, 199, 203]), np.array([5, 4, 60, 100, 94])
    assert tasks.carries(Problems(OPERATORS["add"], a, b))["carry"].tolist() == [
        True,
        False,
        True,
        False,
        False,
    ]
    assert tasks.carries(Problems(OPERATORS["sub"], a, b))["borrow"].tolist() == [
        False,
        False,
        True,
        False,
        True,
    ]
    assert list(map(tasks.number_words, (0, 13, 40, 97, 100, 2401))) == [
        *("zero", "thirteen", "forty", "ninety-seven", "one hundred", "two thousand four hundred one")
    ]


def test_each_source_gives_what_its_values_alone_would(lab, adder):
    study = lab("sources")
    found, examples = sources.split(study.runner, study.halves[1].items), naive.examples(study.halves[1])
    for at, x in enumerate(examples):
        stream = []
        with adder.model.norm.register_forward_pre_hook(
            lambda _, inputs, stream=stream: stream.append(inputs[0][0])
        ):
            logits = naive.run(adder, x.ids)[0]
        scale = (stream[0].square().mean(-1, keepdim=True) + adder.config.rms_norm_eps).sqrt()

        def direct(written, x=x, scale=scale):
            return x.difference(adder.lm_head(adder.model.norm.weight * written / scale).detach())

        for layer, head, source in [(0, 3, 0), (1, 1, 2), (2, 1, 1), (2, 0, -1)]:

            def keep_source(kind, own, tensor, layer=layer, outside=x.group != source):
                if (kind, own) == ("values", layer):
                    tensor[outside] = 0

            output = naive.run(adder, x.ids, keep_source)[1]["heads", layer][:, naive.columns(head)]
            written = output @ adder.model.layers[layer].self_attn.o_proj.weight[:, naive.columns(head)].T
            assert found.direct[at, layer, head, source] == pytest.approx(direct(written), abs=1e-3)
        embedded = direct(adder.model.embed_tokens(torch.tensor(x.ids)))
        assert found.direct[at].sum() + found.mlps[at] + embedded == pytest.approx(
            x.difference(logits), abs=1e-3
        )
    np.testing.assert_allclose(found.attention.sum(-1), 1, atol=1e-4)


def test_classes_come_from_fitting_pairs_and_their_direct_path_is_removed_alone(lab, adder):
    study = lab("sources", sample=16)
    tables, examples = sources.sources(study), naive.examples(study.halves[1])
    strength, classes = (
        np.abs(sources.split(study.runner, study.halves[0].items).direct.mean(0)),
        defaultdict(set),
    )
    for row in tables["head_sources"]:
        own = dict(zip(("a", "operator", "b", "rest"), strength[row["layer"], row["head"]], strict=True))
        leaders = [name for name in own if all(own[name] >= 3 * own[other] for other in own if other != name)]
        assert [row["class"]] == (leaders or ["mixed"])
        classes[row["class"]].add((row["layer"], row["head"]))
    assert len(classes) > 1

    rows, whole = by(tables["study_results"], "measure", "condition"), []
    lost = defaultdict(list)
    for x in examples:
        logits, seen = naive.run(adder, x.ids)
        whole.append(x.difference(logits))
        for name, members in classes.items():
            written = sum(
                seen["heads", layer][:, naive.columns(head)]
                @ adder.model.layers[layer].self_attn.o_proj.weight[:, naive.columns(head)].T
                for layer, head in members
            )
            with adder.model.norm.register_forward_pre_hook(lambda _, inputs, gone=written: inputs[0] - gone):
                lost[name].append(whole[-1] - x.difference(naive.run(adder, x.ids)[0]))
    for name in classes:
        row = rows["share lost without its direct path", f"heads: {name}"]
        assert row["value"] == pytest.approx(np.mean(lost[name]) / np.mean(whole), abs=1e-3)
        direct = sum(own["direct_logit"] for own in tables["head_sources"] if own["class"] == name)
        assert rows["attributed share", f"heads: {name}"]["value"] == pytest.approx(
            direct / np.mean(whole), abs=1e-3
        )
    for source in ("a", "b", "rest"):
        direct = sum(own["direct_logit"] for own in tables["head_sources"] if own["source"] == source)
        row = rows["share by source", f"all heads, from {source}"]
        assert row["value"] == pytest.approx(direct / np.mean(whole), abs=1e-3)


@pytest.mark.parametrize("packed", [True, False])
def test_blocking_and_forcing_match_an_attention_mask(lab, adder, packed, monkeypatch):
    heads = [(0, 0), (1, 1), (2, 1)]
    study = lab("attention", heads=heads)
    monkeypatch.setattr(study.runner, "packed", packed)
    rows = by(redirecting.redirect(study)["study_results"], "measure", "condition")
    for condition, group in (("block a", 0), ("block b", 2), ("force operator", 1), ("force b", 2)):
        found = []
        for x in naive.examples(study.halves[1]):
            hidden = torch.zeros(3, naive.HEADS, len(x.ids), len(x.ids), dtype=torch.bool)
            for layer, head in heads:
                hidden[layer, head, x.predicting] = torch.as_tensor(
                    (x.group == group) == ("block" in condition)
                )
            logits = naive.run(adder, x.ids, hidden=hidden.__getitem__)[0]
            found.append([naive.fall(adder, x, logits), x.correct(logits)])
        stored = [rows[measure, condition]["value"] for measure in (FALL, "accuracy")]
        assert stored == pytest.approx(np.mean(found, axis=0).tolist(), abs=1e-3)
        assert abs(stored[0]) > 0.01
