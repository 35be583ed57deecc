"""Every feature on four unlike tasks. The truth is plain Python, and the model is read a prompt at a time."""

import json
import re
import runpy
import shutil
from dataclasses import replace
from html import unescape
from typing import NamedTuple

import duckdb
import numpy as np
import pytest
import tiny
import torch
from tokenizers import normalizers
from visiting import visit

import neuroncat
from neuroncat import NeuroncatError, make_task
from neuroncat.app.plots import data_of
from neuroncat.catalog.merge import merge
from neuroncat.catalog.paper import paper_families, paper_labels
from neuroncat.catalog.summary import summary, warnings
from neuroncat.ingest import ingest
from neuroncat.ingest.model.loading import Source
from neuroncat.ingest.progress import QUIET

DAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "<b>Sun"]
WORDS = tiny.tokenizer(merged=[" -", *(f" {day}" for day in DAYS)])
FILE = f"""
template = "{{b}} {{a}}>"
a = {json.dumps(DAYS)}
b = "1-40"
result = "(a + b // 10) % 7"
answers = {json.dumps([f" {day}" for day in DAYS])}

[variables]
wraps = "result < a"
"""


class Case(NamedTuple):
    prompt: object  # (a, b) to the text that is fed before anything is scored
    answer: object  # and to the text that must follow it
    pairs: list


CASES = {
    "words": Case(
        lambda a, b: f"{b} {DAYS[a]}>",
        lambda a, b: f" {(DAYS * 2)[a + b // 10]}",
        [(a, b) for a in range(7) for b in range(1, 41)],
    ),
    # " -" is one token, so the space after "=" already tells the sign, and the model must be scored on it.
    "negative": Case(
        lambda a, b: f"{a}/{b}=",
        lambda a, b: f" {a - b}",
        [(a, b) for a in range(-9, 10) for b in range(-8, 9)],
    ),
    "modular": Case(
        lambda a, b: f"{a}+{b}:",
        lambda a, b: f"{(a + b) % 19}",
        [(a, b) for a in range(19) for b in range(19)],
    ),
    "sampled": Case(lambda a, b: f"{a}+{b}=", lambda a, b: f"{a + b}", []),
}


def taught():
    """A model that has partly learnt the first three tasks, so that it gives right answers as well as wrong ones."""
    made = tiny.model(words=WORDS)
    cases = [
        (case.prompt(*pair), f"{case.answer(*pair)}\n") for case in CASES.values() for pair in case.pairs
    ]
    ids, labels = torch.zeros(len(cases), 13, dtype=torch.long), torch.full((len(cases), 13), -100)
    for row, (prompt, answer) in enumerate(cases):
        start, whole = 1 + len(WORDS.encode(prompt)), torch.tensor([0, *WORDS.encode(prompt + answer)])
        ids[row, : len(whole)], labels[row, start : len(whole)] = whole, whole[start:]
    optimiser = torch.optim.Adam(made.parameters(), 0.01, betas=(0.9, 0.95))
    for _ in range(350):
        some = torch.randint(len(ids), (64,))
        optimiser.zero_grad()
        made(ids[some], labels=labels[some]).loss.backward()
        optimiser.step()
    return made.eval()


@pytest.fixture(scope="module")
def made():
    return taught()


@pytest.fixture(scope="module")
def every(made, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (file := folder / "days.toml").write_text(FILE)
    asked = {
        "words": {"task": file},
        "negative": {
            "task": make_task(result=lambda a, b: a - b, a="-9-9", b="-8 to 8", template="{a}/{b}= ")
        },
        "modular": {"result": "(a + b) % 19", "operands": "0-18", "template": "{a}+{b}:"},
        "sampled": {"operands": "100-499", "sample": 500, "template": "bare"},
    }
    model = tiny.save(folder / "model", made, WORDS)
    for name, options in asked.items():
        ingest(model, folder / "c.duckdb", name=name, top=6, device="cpu", progress=QUIET, **options)
    file.unlink()
    return neuroncat.open(folder / "c.duckdb")


@pytest.fixture(scope="module", params=CASES)
def run(every, request):
    return every[request.param]


@pytest.fixture(scope="module")
def loaded(run):
    return run.load(quiet=True)


def plain(made, case, a, b, edit=None):
    """Whether the model is right, and its neurons [layers, neurons] where it predicts the last token."""
    start, ids = (
        1 + len(WORDS.encode(case.prompt(a, b))),
        [0, *WORDS.encode(case.prompt(a, b) + case.answer(a, b))],
    )
    logits, neurons = tiny.plain_pass(made, ids, edit)
    *said, after = WORDS.convert_ids_to_tokens(logits[start - 1 :].argmax(1).tolist())
    runs_on = after.isdigit() and case.answer(a, b)[-1].isdigit()
    return "".join(said) == case.answer(a, b) and not runs_on, neurons[:, -2]


def span(grid):
    return float(np.ptp(grid.values[~grid.missing]))


def typed(run, a, b):
    return f"{DAYS[a] if run.run == 'words' else a}, {b}"


def top_neurons(run):
    return [
        tuple(row.values()) for row in run.sql("SELECT layer, neuron FROM neurons WHERE place = 0 AND is_top")
    ]


def test_prompts_accuracy_and_grids(run, made):
    case, rows = CASES[run.run], run.sql("FROM prompts ORDER BY a, b")
    assert [(row["a"], row["b"]) for row in rows] == case.pairs or run.run == "sampled"
    assert all(row["answer"] == case.answer(row["a"], row["b"]).strip() for row in rows)
    assert run.accuracy == pytest.approx(np.mean([row["correct"] for row in rows]))
    assert run.accuracy > 0.15 or run.run == "sampled"
    layer, neuron = top_neurons(run)[-1]
    grid = run.neuron(layer, neuron).grid
    query = "SELECT a, b, value FROM activations WHERE place = 0 AND layer = $layer AND neuron = $neuron"
    viewed = {(row["a"], row["b"]): row["value"] for row in run.sql(query, layer=layer, neuron=neuron)}
    assert len(viewed) == len(rows) == (~grid.missing).sum()
    for row in rows[::5]:
        a, b = row["a"], row["b"]
        right, neurons = plain(made, case, a, b)
        assert row["correct"] == right
        truth = pytest.approx(float(neurons[layer, neuron]), abs=span(grid) / 400)
        assert viewed[a, b] == truth and grid.values[list(grid.a).index(a), list(grid.b).index(b)] == truth


def test_each_rule_holds_where_its_sql_says(run):
    with run.catalog.session():
        for row in run.sql("FROM heuristics ORDER BY hash(heuristic) LIMIT 4"):
            by_text = run.sql(f"SELECT a, b FROM prompts WHERE {row['heuristic']} ORDER BY ALL")
            query = "SELECT a, b FROM prompt_heuristics WHERE heuristic = $text ORDER BY ALL"
            assert run.sql(query, text=row["heuristic"]) == by_text and len(by_text) == row["prompts"]


def test_explaining_and_recording(run, loaded, made):
    for row in run.sql(
        "SELECT DISTINCT ON (correct) a, b, answer, correct FROM prompts ORDER BY correct, a, b"
    ):
        stored, live = (each.explain(typed(run, row["a"], row["b"])) for each in (run, loaded))
        assert stored.correct == live.correct == row["correct"] and row["answer"] in stored.headline
        assert stored.at(0).logit == pytest.approx(live.at(0).logit, abs=1e-3)
        assert (live.answer == row["answer"]) == row["correct"]
    index = next(index for index in range(48) if (1, index) not in top_neurons(run))
    [recorded] = loaded.record([(1, index)])
    grid = recorded.grid
    truth = float(plain(made, CASES[run.run], int(grid.a[-1]), int(grid.b[-1]))[1][1, index])
    assert grid.values[-1, -1] == pytest.approx(truth, abs=span(grid) / 400)


def test_tracing(run, loaded, made):
    case, [row] = CASES[run.run], run.sql("FROM prompts ORDER BY correct DESC, a DESC, b DESC LIMIT 1")
    ids = [0, *WORDS.encode(case.prompt(row["a"], row["b"]) + case.answer(row["a"], row["b"]))][:-1]
    trace = loaded.trace(typed(run, row["a"], row["b"]), 0, nodes=12)
    assert trace.tokens == WORDS.convert_ids_to_tokens(ids) and "<b>" not in trace.svg()
    assert trace.nodes[0].node in ("T1", "T2")  # the first operand; in 10-18 its first token never varies
    node = next(node for node in trace.nodes if node.neuron and node.place == 0)
    mean = run.neuron(node.layer, node.number).facts["fitting_mean"]

    def remove(layer, values):
        if layer == node.layer:
            values[-1, node.number] = mean

    answers = [token["token_id"] for token in run.sql("FROM tokens WHERE is_answer")]
    rivals = answers if trace.is_right else WORDS.encode(trace.right_token)
    fall = tiny.plain_pass(made, ids)[0][-1] - tiny.plain_pass(made, ids, remove)[0][-1]
    assert node.effect == pytest.approx(
        float(fall[WORDS.encode(trace.token)] - fall[rivals].mean()), abs=1e-3
    )


def test_bags_ablation_and_scripts(run, loaded, made, tmp_path, capsys, monkeypatch):
    neurons = top_neurons(run)
    bag = run.bag(neurons=neurons).save(f"{run.run} top")
    found = loaded.ablate(bag, on="a % 2 = 0", mode="zero", sample=8)

    def silence(at, values):
        values[-2, [neuron for layer, neuron in neurons if layer == at]] = 0

    for row in run.sql("FROM ablation_results WHERE arm = 'bag'"):
        assert row["correct"] == plain(made, CASES[run.run], row["a"], row["b"], silence)[0]
    (script := tmp_path / "script.py").write_text(bag.export("hooks", experiment=True))
    monkeypatch.setattr("sys.argv", [str(script)])
    runpy.run_path(script, run_name="__main__")
    figures = re.findall(r"accuracy ([\d.]+) on \d+ +\(expected ([\d.]+)\)", capsys.readouterr().out)
    assert len(figures) == len(found) and all(got == expected for got, expected in figures)

    [first] = run.sql("SELECT a, b FROM prompts ORDER BY a, b LIMIT 1")
    one = run.bag(prompt=typed(run, **first)).save(f"{run.run} first")
    (path := tmp_path / "bag.json").write_text(one.export())
    assert run.bag(file=path).target_pairs == one.target_pairs == {(first["a"], first["b"])}
    assert np.nanmax(one.plot().data[0].z) > 0


def test_steering_and_replay(run, loaded):
    bag = run.bag(neurons=[(1, index) for index in range(48)]).save(f"{run.run} layer")
    loaded.steer(bag, [0, 3, 5], scale=2, sample=20)
    rows = run.sql("FROM steering_results")
    for row in rows:
        wanted = (
            row["said"] == DAYS[row["chosen"]]
            if run.run == "words"
            else bool(re.fullmatch(rf"-?\d*{row['chosen']}", row["said"]))
        )
        assert row["followed"] == wanted
    assert any(row["followed"] for row in rows) or run.run == "sampled"
    [intact] = [row for row in loaded.replay(place=0, labels=5, sample=1000) if row["arm"] == "intact"]
    query = "SELECT count(*) AS n, avg((predicted_id = answer_id)::INT) AS share FROM predictions"
    [stored] = run.sql(f"{query} JOIN prompts USING (a, b) WHERE held_out AND place = 0")
    assert intact["prompts"] == stored["n"] and intact["accuracy"] >= stored["share"]


def test_steering_leaves_out_prompts_whose_forced_tokens_rule_the_value_out(every):
    run = every["modular"]
    run.load(quiet=True).steer(run.bag(neurons=top_neurons(run)).save("units"), [3, 13], "result", sample=500)
    rows = run.sql("SELECT chosen, a, b FROM steering_results WHERE bag = 'units' ORDER BY ALL")
    held_out = [(row["a"], row["b"]) for row in run.sql("FROM prompts WHERE held_out ORDER BY a, b")]
    assert [tuple(row.values()) for row in rows] == [
        (goal, a, b)
        for goal in (3, 13)
        for a, b in held_out
        if (a + b) % 19 != goal and (a + b) % 19 // 10 == goal // 10
    ]


def test_the_study_that_varies_the_task(run, loaded):
    report = loaded.study("transfer", heads="1.0", sample=4)
    varied = {row["condition"].partition(":")[0] for row in report.tables["study_results"]}
    assert "the run's own" in varied and ("operator" in varied) == (run.run == "sampled")
    assert any("no built-in operator" in note for note in report.notes) == (run.run != "sampled")


@pytest.mark.parametrize(("name", "titles"), [("words", ["Neuron", "Prompt"]), ("sampled", ["Overview"])])
def test_the_pages_draw(every, name, titles):
    run = every[name]
    for title in titles:
        asked = {"prompt": "<b>sun, 8"} if title == "Prompt" else {}
        drawn = visit(run.catalog, title, run=run.run, fold="last digit", **asked)
        html = "".join(each.proto.body for each in drawn.get("html"))
        assert not drawn.exception and "nc-error" not in html and "<b>Sun" not in html, title
        assert not asked or "(<b>Sun + 8 // 10) % 7 = " in unescape(html)


def test_figures_show_the_values_and_fold(every):
    correct = {(DAYS[row["a"]], row["b"]): row["correct"] for row in every["words"].sql("FROM prompts")}
    assert {(row["a"], row["b"]): row["correct"] for row in data_of(every["words"].plot())} == correct
    run = every["sampled"]
    layer, neuron = top_neurons(run)[0]
    query = "SELECT '…' || a % 10, '…' || b % 10, avg(value) FROM activations WHERE place = 0"
    means = run.sql(f"{query} AND layer = {layer} AND neuron = {neuron} GROUP BY ALL")
    drawn = data_of(run.neuron(layer, neuron).plot(fold="last digit"))
    assert {(row["a"], row["b"]): row["activation"] for row in drawn} == pytest.approx(
        {(a, b): mean for a, b, mean in map(dict.values, means)}, abs=1e-4
    )


def test_own_variables_are_stored_and_steered(every):
    run = every["words"]
    wrapping = run.sql("SELECT a, b FROM prompts WHERE variables['wraps'] = 1 ORDER BY ALL")
    assert [tuple(row.values()) for row in wrapping] == [
        (a, b) for a, b in CASES["words"].pairs if a + b // 10 > 6
    ]
    bag = run.bag(neurons=top_neurons(run)).save("wraps")
    assert run.load(quiet=True).steer(bag, 1, "variables['wraps']", sample=5)[0]["n"] == 5


def test_words_are_given_and_shown_as_words(every):
    run = every["words"]
    bag, model = run.bag(neurons=top_neurons(run)).save("days"), run.load(quiet=True)
    assert model.steer(bag, DAYS[4].upper(), sample=5) == model.steer(bag, 4, sample=5)
    with pytest.raises(neuroncat.NeuroncatError, match=f"takes one of {DAYS[0]}, "):
        model.steer(bag, "Someday")
    shown = "".join(row["labels"] or "" for row in model.explain(f"{DAYS[0]}, 10").table())
    assert any(day in shown for day in DAYS)


def test_comparing_merging_and_like(every, tmp_path):
    merged, words = neuroncat.Catalog(tmp_path / "merged.duckdb"), every["words"]
    merge(merged, every.path)
    merged = neuroncat.open(merged.path)
    assert [merged[name].task.identity for name in CASES] == [every[name].task.identity for name in CASES]
    assert "days on a: Mon to <b>Sun; b: 1-40" in summary(merged, "words")
    assert any("differ in their words" in note for note in merged.compare("words", "negative").notes)
    ingest(words.model, merged.path, like="words", name="again", device="cpu", progress=QUIET)
    query = "SELECT * EXCLUDE (run) FROM prompts ORDER BY a, b"
    assert merged["again"].sql(query) == words.sql(query)


def test_an_accuracy_that_a_guess_would_reach_is_pointed_out(every):
    assert not list(filter(re.compile("Always").match, warnings(every, every["words"])))
    [warning] = filter(
        re.compile("Always").match, warnings(every, replace(every.run("words"), accuracy=0.16))
    )
    assert "would get 14% right" in warning


@pytest.mark.parametrize(("right", "advised"), [(" ", False), (" -", True)])
def test_only_a_wrong_space_brings_advice_to_add_one(every, tmp_path, right, advised):
    with duckdb.connect(path := shutil.copy(every.path, tmp_path / "spaces.duckdb")) as raw:
        raw.execute("UPDATE predictions SET predicted_id = ?, answer_id = ?", WORDS.encode(f" {right}"))
    catalog = neuroncat.open(path)
    assert any("writes a space" in line for line in warnings(catalog, catalog["negative"])) == advised


def test_the_papers_rule_takes_negative_values(every):
    paper_labels(every, run="negative")
    run, problems = every["negative"], every["negative"].task.problems()
    for _, (*_, rule) in paper_families(problems):
        assert len(run.sql(f"FROM prompts WHERE {rule.sql}")) == rule.mask(problems).sum()


def test_a_stored_expression_never_runs(every, tmp_path):
    with duckdb.connect(path := shutil.copy(every.path, tmp_path / "altered.duckdb")) as raw:
        raw.execute("UPDATE tasks SET expression = 'a * b'")
    run = neuroncat.open(path)["sampled"]
    assert run.task.identity == every["sampled"].task.identity
    with pytest.raises(NeuroncatError, match="is outside run sampled"):
        run.load(quiet=True).explain("7 + 8")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"a": ["x", "X"]}, "two values of a, 'X' and 'x', have the same tokens"),
        ({"answers": ["no", "No"]}, "two answers, 'No' and 'no'"),
        ({"answers": ["six", "sixty"]}, "'six' begin those of 'sixty'"),
    ],
)
def test_values_that_tokenise_alike_are_refused_before_the_model_loads(
    keys, cause, made, tmp_path, monkeypatch
):
    words = tiny.tokenizer()
    words.backend_tokenizer.normalizer = normalizers.Lowercase()
    task = make_task(result=lambda a, b: a < b, operands="0-3", template="{a}<{b}:", **keys)
    monkeypatch.delattr(Source, "load")
    with pytest.raises(NeuroncatError, match=cause):
        ingest(made, tmp_path / "c.duckdb", tokenizer=words, task=task, progress=QUIET)
