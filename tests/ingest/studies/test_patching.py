"""Patching against plain hooks, and its gradient screen against small exact patches."""

import naive
import numpy as np
import pytest

from neuroncat.ingest.interventions import edits
from neuroncat.ingest.interventions.activations import sites
from neuroncat.ingest.studies import patching
from neuroncat.ingest.studies.patching import Patcher


def site_of(row):
    return ("mlp" if row["head"] is None else "heads"), row["layer"]


def patched(made, example, row):
    theirs = naive.run(made, example.other.ids)[1][site_of(row)]
    before = np.arange(len(example.ids)) < example.start - 1
    groups = {"a": 0, "operator": 1, "b": 2, "rest": -1}
    at = ~before if row["position"] == "answer" else before & (example.group == groups[row["position"]])

    def edit(kind, layer, tensor):
        if (kind, layer) == site_of(row):
            tensor[at, naive.columns(row["head"])] = theirs[at, naive.columns(row["head"])]

    return naive.run(made, example.ids, edit)[0]


def path_patched(made, example, row, to, receivers):
    intact, theirs = naive.run(made, example.ids)[1], naive.run(made, example.other.ids)[1][site_of(row)]
    columns = naive.columns(row["head"])

    def only_this_path(kind, layer, tensor):
        if kind == "heads":
            tensor[:] = intact[kind, layer]
        if (kind, layer) == site_of(row):
            # Positions count from the start of the answer, which is all that prompts of two lengths share.
            first = -1 if to == "logits" else -example.start
            for step in range(first, min(len(example.answer), len(example.other.answer))):
                tensor[example.start + step, columns] = theirs[example.other.start + step, columns]

    logits, arriving = naive.run(made, example.ids, only_this_path)

    def receive(kind, layer, tensor):
        for head in (head for at, head in receivers if (kind, layer) == (to, at)):
            tensor[:, naive.columns(head)] = arriving[kind, layer][:, naive.columns(head)]

    return logits if to == "logits" else naive.run(made, example.ids, receive)[0]


def falls(made, examples, patch):
    return [naive.fall(made, x, patch(x)) for x in examples]


def test_activation_patching_matches_plain_hooks(context, adder):
    study = context("patching", top=10)
    rows = patching.activation_patching(study)["patching_effects"]
    examples, exact = naive.examples(study.halves[1]), [row for row in rows if row["arm"] != "estimated"]
    assert len(rows) == 3 * 5 * 5 and [row["arm"] for row in exact].count("top") == 10
    assert max(len(x.answer) for x in examples) == 2 and len({row["position"] for row in exact}) > 2
    gap = np.mean(
        [
            x.difference(naive.run(adder, x.ids)[0]) - x.difference(naive.run(adder, x.other.ids)[0])
            for x in examples
        ]
    )
    for row in exact:
        found = falls(adder, examples, lambda x, row=row: patched(adder, x, row))
        assert row["effect"] == pytest.approx(np.mean(found), abs=1e-3)
        assert row["high"] - row["effect"] == pytest.approx(2.365 * np.std(found, ddof=1) / 8**0.5, abs=2e-3)
        assert row["share"] == pytest.approx(np.mean(found) / gap, abs=1e-3)
    screened = sorted(rows, key=lambda row: -abs(row["estimate"]))
    assert {row["arm"] for row in screened[:10]} == {"top"}


def test_the_papers_effect_is_its_ratio_of_probabilities(context, adder):
    study = context("patching", top=2)
    row = next(row for row in patching.activation_patching(study)["patching_effects"] if row["arm"] == "top")
    found = []
    for x in naive.examples(study.halves[1]):
        differing = [
            (at, r, s) for at, r, s in zip(x.predicting, x.answer, x.other.answer, strict=True) if r != s
        ]
        at, right, rival = map(list, zip(*differing, strict=True))
        (p, p_rival), (q, q_rival) = (
            [float(logits.log_softmax(-1)[at, tokens].mean().exp()) for tokens in (right, rival)]
            for logits in (naive.run(adder, x.ids)[0], patched(adder, x, row))
        )
        found.append(((q_rival - p_rival) / p_rival + (p - q) / q) / 2)
    assert row["paper_effect"] == pytest.approx(np.mean(found), rel=1e-2)


@pytest.mark.parametrize(
    ("to", "senders"),
    [("logits", "heads"), ("logits", "mlps"), ("queries", "heads"), ("keys", "heads"), ("values", "mlps")],
)
def test_path_patching_matches_plain_hooks(context, adder, to, senders):
    receivers = None if to == "logits" else [(1, 0), (2, 1), (2, 3)]
    study = context("path-patching", sample=4, to=to, senders=senders, heads=receivers)
    rows = patching.path_patching(study)["patching_effects"]
    assert len(rows) == (3 if to == "logits" else 2) * (4 if senders == "heads" else 1)
    assert max(abs(row["effect"]) for row in rows) > 0.02
    for row in rows:
        found = falls(
            adder,
            naive.examples(study.halves[1]),
            lambda x, row=row: path_patched(adder, x, row, to, receivers),
        )
        assert row["effect"] == pytest.approx(np.mean(found), abs=1e-3)


def test_pairs_of_unequal_length_are_patched_where_they_can_be(context, adder, pairs_file):
    study = context("path-patching", pairs_file)
    examples = naive.examples(study.halves[1])
    assert any(x.start != x.other.start for x in examples)
    assert any(len(x.answer) != len(x.other.answer) for x in examples)
    for row in patching.path_patching(study)["patching_effects"]:
        found = falls(adder, examples, lambda x, row=row: path_patched(adder, x, row, "logits", None))
        assert row["effect"] == pytest.approx(np.mean(found), abs=1e-3)
    study = context("patching", pairs_file)
    patching.activation_patching(study)
    assert "2 pairs are left out" in study.notes[0]


@pytest.mark.parametrize("to", [None, "logits", "queries", "keys", "values"])
def test_the_screen_is_the_slope_of_the_exact_patch(context, to):
    study, step = context("patching"), 0.02
    receivers = None if to in (None, "logits") else study.head_mask([(1, 0), (2, 1), (2, 3)])
    senders = sites(study.network, "heads")[:2] + sites(study.network, "mlp")[:2]
    patcher = Patcher(study.runner, study.halves[0], senders, to, receivers)
    estimates, whole, ends = patcher.estimates(), dict(patcher.counterfactual), []
    for size in (step, -step):
        patcher.counterfactual.update(
            {site: patcher.intact[site].lerp(whole[site], size) for site in senders}
        )
        ends.append(
            edits.treat(study.runner, patcher.pairs.prompts, map(patcher.patch, estimates)).difference[1:]
        )
    expected = np.array(list(estimates.values()))
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose((ends[1] - ends[0]) / (2 * step), expected, atol=0.01 * np.abs(expected).max())


def test_small_batches_plain_batches_and_few_treatments_at_once_change_nothing(context, monkeypatch):
    def effects():
        rows = patching.path_patching(context("path-patching", to="keys", heads="2.1,1.2"))[
            "patching_effects"
        ]
        return np.array([[row["layer"], row["head"], row["effect"], row["estimate"]] for row in rows])

    usual, runner = effects(), context("patching").runner
    monkeypatch.setattr(edits, "HELD_BYTES", 1)
    monkeypatch.setattr(runner, "batch_tokens", 40)
    monkeypatch.setattr("neuroncat.ingest.model.batches.ROW_WIDTH", 8)
    np.testing.assert_allclose(effects(), usual, atol=1e-3)
    monkeypatch.setattr(runner, "packed", False)
    np.testing.assert_allclose(effects(), usual, atol=1e-3)
