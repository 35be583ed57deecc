"""`compare` against plain sets and plain SQL."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from neuroncat import Catalog, NeuroncatError
from neuroncat.catalog.compare import compare
from neuroncat.catalog.compare.alignment import aligned
from neuroncat.catalog.compare.same_rule import PrimaryLabels, PromptSample, random_rules
from neuroncat.catalog.heuristics import Heuristic, Range, Residues
from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.ingest import ingest, record
from neuroncat.ingest.progress import QUIET


@pytest.fixture(scope="module")
def family(shared_catalog, model_folder, tmp_path_factory):
    """Beside "tiny": a fine-tune of it, an unrelated model of its shape, and its own subtraction."""
    folder = tmp_path_factory.mktemp("family")
    path, tuned = shutil.copy(shared_catalog.path, folder), tiny.model()
    with torch.no_grad():
        for weight in tuned.parameters():
            weight += 0.02 * torch.randn_like(weight)
    ingest(tuned, path, tokenizer=tiny.tokenizer(), like="tiny", name="tuned", progress=QUIET)
    options = {"template": "spaced", "top": 12, "progress": QUIET}
    ingest(tiny.model(seed=5), path, tokenizer=tiny.tokenizer(), operands="0-19", name="stranger", **options)
    ingest(model_folder, path, ops="sub", operands="0-29", name="sub", device="cpu", **options)
    return Catalog(path)


def measures(found):
    return {row["measure"]: row for row in found.rows}


def mask(catalog, text, run="tiny"):
    return catalog.matching(text, run).astype(float)


def primaries(catalog, run, swapped, place=0):
    table = "swapped_labels" if swapped else "(FROM neuron_labels WHERE is_primary)"
    return catalog.sql(
        f"SELECT layer, neuron, heuristic, polarity, neurons.{'held_out_' * swapped}effect AS effect"
        f" FROM {table} JOIN neurons USING (run, place, layer, neuron) WHERE run = $run AND place = $place"
        " AND has_grid AND (layer, neuron) IN (SELECT layer, neuron FROM neuron_labels"
        " WHERE run = $run AND place = $place AND is_primary)",
        run=run,
        place=place,
    )


def test_top_neurons_and_heads_are_compared_across_halves(family):
    def top(table, unit, run, effect, within, count):
        query = f"SELECT layer, {unit} FROM {table} WHERE run = $run AND place = 0"
        ranked = f"{query} QUALIFY row_number() OVER ({within} ORDER BY {effect} DESC) <= {count}"
        return {tuple(row.values()) for row in family.sql(ranked, run=run)}

    rows = measures(compare(family, ["tiny", "sub"], place=0))
    for name, table, unit, within, count, convert, chance in (
        (
            "top 12 neurons a layer (IoU)",
            "neurons",
            "neuron",
            "PARTITION BY layer",
            12,
            lambda s: s / (2 - s),
            1 / 4,
        ),
        ("top 1 heads", "heads", "head", "", 1, lambda s: s, 1 / 8),
    ):
        a, a_held, b, b_held = (
            top(table, unit, run, effect, within, count)
            for run in ("tiny", "sub")
            for effect in ("effect", "held_out_effect")
        )
        shares = [
            chance,
            (len(a & b_held) + len(a_held & b)) / 2 / len(a),
            (len(a & a_held) + len(b & b_held)) / 2 / len(a),
            len(a & b) / len(a),
        ]
        found = [rows[name][column] for column in ("chance", "overlap", "ceiling", "same_half")]
        assert found == pytest.approx([convert(share) for share in shares])


def test_a_run_agrees_with_itself_as_far_as_its_ceiling(family):
    rows = compare(family, ["tiny", "tiny"]).rows
    assert len(rows) == 10
    for row in rows:
        assert row["overlap"] == pytest.approx(row["ceiling"]) and row["same_half"] == pytest.approx(1)
        assert row["low"] <= row["overlap"] <= row["high"]
        assert (
            row["chance"] < row["overlap"] or row["place"] == 0
        )  # there, a random model has little but echoes


def test_the_effect_that_shared_heuristics_carry(family):
    views = {
        (run, swapped): primaries(family, run, swapped, place=1)
        for run in ("tiny", "tuned")
        for swapped in (False, True)
    }
    with family.session():
        masks = {
            text: mask(family, text)[family.matching("result > 9", "tiny")]
            for text in {row["heuristic"] for rows in views.values() for row in rows}
        }

    def likeness(own, other):
        return (
            np.corrcoef(masks[own["heuristic"]], masks[other["heuristic"]])[0, 1]
            * own["polarity"]
            * other["polarity"]
        )

    def shared(own, other):
        return abs(likeness(own, other)) >= 0.9

    def kept(own, other):
        return (own["layer"], own["neuron"]) == (other["layer"], other["neuron"]) and likeness(
            own, other
        ) >= 0.9

    rows = measures(compare(family, ["tiny", "tuned"], place=1))
    for name, agrees in (
        ("effect of shared heuristics", shared),
        ("effect of neurons that keep their label", kept),
    ):
        shares = []
        for swapped in (False, True):
            own, others = views["tiny", swapped], views["tuned", not swapped]
            found = [any(agrees(row, other) for other in others) for row in own]
            shares.append(np.average(found, weights=[row["effect"] for row in own]))
        assert rows[name]["overlap"] == pytest.approx(np.mean(shares), abs=1e-5)
        assert rows[name]["chance"] < rows[name]["overlap"] < 1


def test_labels_match_by_their_prompts_not_their_text(family):
    sample = PromptSample.of(family, [family.run("tiny"), family.run("sub")], 0)
    rules = [
        Range("a", 10, None),
        Range("a", 10, 19),
        Range("a", 0, 9),
        Range("a", 5, 19),
        Range("a", 25, 29),
    ]
    rules += [Residues("result", 2, (0,)), Residues("result", 10, (1, 3, 5, 7, 9))]
    masks = sample.masks([Heuristic.of(rule) for rule in rules])
    assert [np.flatnonzero(row).tolist() for row in masks.matches(masks)] == [
        *[[0, 1, 2]] * 3,
        [3],
        [],
        [5, 6],
        [5, 6],
    ]


def test_rules_are_not_alike_merely_for_telling_two_operators_apart():
    grids = [make_task("add", operands=(90, 99)).problems(), make_task("sub", operands=(90, 99)).problems()]
    masks = PromptSample(grids).masks(
        [Heuristic.of(Range("result", *ends)) for ends in ((181, 198), (180, 197))]
    )
    assert not masks.matches(masks)[0, 1]


def test_the_sketch_finds_every_pair_that_a_full_correlation_does():
    grids = [make_task(name, operands=(0, 29)).problems() for name in ("add", "sub")]
    rules = random_rules(grids[0].task)[:1500]
    parts = [np.array([rule.mask(grid) for rule in rules], dtype=float) for grid in grids]
    centred = np.hstack([part - part.mean(1, keepdims=True) for part in parts])
    centred /= np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-9)
    correlation, masks = centred @ centred.T, PromptSample(grids).masks(rules)
    expected = np.sign(correlation) * (np.abs(correlation) > 0.9 - 1e-9)
    assert (expected < 0).any() and (np.abs(correlation[expected != 0]) < 0.92).sum() > 20
    assert np.array_equal(masks.matches(masks), expected)


def test_unrelated_models_of_one_shape_share_only_heuristics(family):
    found = compare(family, ["tiny", "stranger"], place=0)
    assert list(measures(found)) == ["top 50 heuristics", "effect of shared heuristics"]
    assert "unrelated" in found.notes[-1]
    with pytest.raises(NeuroncatError, match="two runs of one model"):
        compare(family, ["tiny", "stranger"], "neurons")
    assert "top 1 heads" in measures(compare(family, ["tiny", "stranger"], place=0, related=True))


def test_another_split_or_start_token_is_pointed_out(family, tmp_path):
    def notes(catalog):
        return " ".join(compare(catalog, ["tiny", "tuned"], place=0).notes)

    changed = Catalog(shutil.copy(family.path, tmp_path))
    with changed.session(write=True) as connection:
        connection.exec_driver_sql(
            "UPDATE prompts SET held_out = a < 10, token_ids = [1] || token_ids[2:] WHERE run = 'tuned'"
        )
    for words in ("begin with different tokens", "split their prompts differently"):
        assert words in notes(changed) and words not in notes(family)


def test_a_run_keeps_every_job_against_itself_and_fewer_between_its_halves(family):
    found, kept = compare(family, ["tiny", "tiny"], "neurons", place=1), []
    with family.session():
        having = family.matching("result > 9", "tiny")
        for row in primaries(family, "tiny", True, place=1):
            labels = family.sql(
                "FROM neuron_labels WHERE run = 'tiny' AND place = 1 AND layer = $layer AND neuron = $neuron",
                layer=row["layer"],
                neuron=row["neuron"],
            )
            swings = [mask(family, x["heuristic"])[having] * x["polarity"] for x in (row, *labels)]
            kept.append(np.corrcoef(swings)[0, 1:].max() >= 0.9)
    assert {row["job"] for row in found.rows} == {"kept"} and not all(kept)
    assert f"noise, {np.mean(kept):.0%} are" in found.notes[-1]


def test_each_neuron_kept_changed_or_lost_its_job(family):
    rows = compare(family, ["tiny", "tuned"], "neurons", place=0).rows
    assert len(rows) == len(primaries(family, "tiny", False))
    assert {"kept", "changed"} <= {row["job"] for row in rows}
    with family.session():
        for row in rows:
            query = "FROM neuron_labels WHERE NOT is_echo AND (run, place, layer, neuron) = ('tuned', 0, $layer, $neuron)"
            labels = family.sql(query, layer=row["layer"], neuron=row["neuron"])
            before = mask(family, row["before"]) * row["polarity_before"]
            same = [
                np.corrcoef(before, mask(family, x["heuristic"]) * x["polarity"])[0, 1] >= 0.9 for x in labels
            ]
            assert row["job"] == ("kept" if any(same) else "changed" if labels else "lost")


def test_the_timeline_says_when_each_heuristic_appears(family):
    names = ["stranger", "tuned", "tiny"]
    rows = compare(family, names, place=1).rows
    labels = {(name, half): primaries(family, name, half, 1) for name in names for half in (0, 1)}
    with family.session():
        having = family.matching("result > 9", "tiny")
        texts = {x["heuristic"] for own in labels.values() for x in own}
        masks = {text: mask(family, text)[having] for text in texts}

    def following(text, name, half):
        same = (
            x for x in labels[name, half] if abs(np.corrcoef(masks[text], masks[x["heuristic"]])[0, 1]) >= 0.9
        )
        return {(x["layer"], x["neuron"]) for x in same}

    for row in rows:
        text = row["heuristic"]
        counts = [len(following(text, name, 0) | following(text, name, 1)) for name in names]
        assert following(text, "tiny", 0) and following(text, "tiny", 1)
        assert row["neurons"] == counts and row["appears"] == names[np.flatnonzero(counts)[0]]
        assert row["stays_from"] == ("tiny" if not counts[1] else "tuned" if not counts[0] else "stranger")
    assert len({row["appears"] for row in rows}) > 1


def test_the_command_says_what_differs_and_never_imports_torch(family):
    arguments = ["-m", "neuroncat", "compare", "tiny", "sub", "--format", "json", "--db", family.path]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
    )
    assert "differ in operator: 'add', 'sub'" in done.stderr and "differ in operand_hi: 19, 29" in done.stderr
    assert "torch" not in done.stderr
    assert {row["place"] for row in json.loads(done.stdout)} == {0, 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tiny"], "at least two"),
        (["tiny", "nobody"], "it has: tiny, tuned"),
        (["tiny", "sub", "--place", 7], "has places 0-1"),
        (["tiny", "sub", "--top", 0], "--top must be"),
    ],
)
def test_bad_requests_get_one_line(family, command, arguments, message):
    code, out, err = command("compare", *arguments, "--db", family.path)
    assert (code, out, err.count("\n")) == (1, "", 1) and message in err


def test_a_hub_name_alone_does_not_align_a_model_in_memory(family):
    hub, stranger = (replace(family.run(name), model="lab/tiny") for name in ("tiny", "stranger"))
    hub = replace(hub, origin="hub")
    assert (aligned(family, hub, stranger), aligned(family, stranger, hub)) == (False, False)


def test_neurons_with_only_an_echo_are_not_compared(family):
    run = family.run("tiny")
    compared, _ = PrimaryLabels.halves(family, run, 0, PromptSample.of(family, [run], 0), None)
    with_any = family.sql("FROM neuron_labels WHERE run = 'tiny' AND place = 0 AND turn = 1 AND is_top")
    assert len(compared.neuron) == len(primaries(family, "tiny", False)) < len(with_any)


def test_recording_more_grids_changes_no_comparison(family, tmp_path):
    more = Catalog(shutil.copy(family.path, tmp_path))
    rows = more.sql("SELECT place, layer, neuron FROM neurons WHERE run = 'tiny' AND rank BETWEEN 13 AND 20")
    record(more, [tuple(row.values()) for row in rows], "tiny", progress=QUIET)
    for show in ("overlap", "neurons"):
        assert compare(more, ["tiny", "tuned"], show) == compare(family, ["tiny", "tuned"], show)
