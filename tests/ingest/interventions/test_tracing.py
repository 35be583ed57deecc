"""Traces, the study of edges and total effects, against plain hooks on a tiny model that adds."""

import json
import shutil
from xml.etree import ElementTree

import naive_paths
import numpy as np
import pytest
import tiny

import neuroncat
from neuroncat import Catalog, NeuroncatError
from neuroncat.app.trace_drawing import folded_edges, trace_svg
from neuroncat.catalog.bags import load_bag
from neuroncat.catalog.merge import merge
from neuroncat.catalog.traces import Trace, feeds
from neuroncat.catalog.writer import delete_run
from neuroncat.ingest import Subject, explain, ingest, trace
from neuroncat.ingest.interventions.effects import Effects, Part
from neuroncat.ingest.model.loading import Source
from neuroncat.ingest.model.network import Site
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.studies import study

WORDS = tiny.tokenizer()


def near(value):
    return pytest.approx(value, abs=2e-3)


@pytest.fixture(scope="module")
def subject(adder, tmp_path_factory):
    """Its means are over all fitting prompts, as the slow ones are."""
    path = tmp_path_factory.mktemp("tracing") / "adder.duckdb"
    path.write_bytes(adder[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("neuroncat.ingest.interventions.run_means.SAMPLE", 100)
        yield Subject(Catalog(path), Catalog(path).run(), device="cpu")


@pytest.fixture(scope="module")
def slow(adder, subject):
    means = [naive_paths.fitting_means(adder[0], subject.catalog, place) for place in range(2)]
    return lambda a, b, place: naive_paths.Patched(
        adder[0], WORDS.encode(f"<s>{a}+{b}={a + b}"), place, means[place]
    )


@pytest.fixture(scope="module")
def traced(subject):
    return trace(subject.catalog, "7 + 8", nodes=24, subject=subject)


@pytest.fixture
def reading(subject, traced):
    """One connection for the test's many queries."""
    with subject.catalog.session():
        yield


def assert_matches(found, patched):
    assert found.tokens == WORDS.convert_ids_to_tokens(patched.ids) and found.lead == near(patched.lead)
    assert [edge["weight"] for edge in found.edges] == near(
        [patched.edge(edge["source"], edge["target"]) for edge in found.edges]
    )
    for members in found.folds().values():
        together = patched.lead - patched.without([node.node for node in members])
        for node in members:
            assert (node.effect, node.fold_effect) == near(
                (patched.lead - patched.without([node.node]), together)
            )
    chosen = [node.node for node in found.nodes if node.kind != "token"]
    last = len(patched.ids) - 1
    assert {row["arm"]: [row["lead"], row["empty_lead"]] for row in found.checks} == {
        "removed": near([patched.without(chosen), patched.lead]),
        "kept": near([patched.with_only(chosen, 1), patched.with_only([], 1)]),
        "kept_last": near([patched.with_only(chosen, last), patched.with_only([], last)]),
    }


def test_every_figure_of_a_trace_matches_plain_hooks(traced, slow):
    assert_matches(traced, slow(7, 8, 0))
    strong = {(edge["source"][0], edge["target"][0]) for edge in traced.edges if abs(edge["weight"]) > 0.02}
    assert strong >= {("T", "H"), ("H", "N"), ("N", "N"), ("N", "l")}
    assert [node.node for node in traced.nodes if node.kind == "token"] == [
        "T1",
        "T3",
        "T5",
    ]  # not "+" or "="
    [removed] = (row for row in traced.checks if row["arm"] == "removed")
    assert removed["lead"] < min(0.5 * traced.lead, *removed["random_leads"])


def test_a_wrong_token_is_traced_against_the_right_one_and_is_the_default(subject):
    made = tiny.model()
    catalog = Catalog(subject.catalog.path.with_name("poor.duckdb"))
    [run] = ingest(made, catalog, tokenizer=WORDS, operands="0-9", template="bare", top=4, progress=QUIET)
    wrong = catalog.sql("FROM predictions WHERE place = 1 AND predicted_id != answer_id ORDER BY a, b")[0]
    a, b = wrong["a"], wrong["b"]
    found = trace(catalog, f"{a}+{b}", nodes=16, subject=Subject(catalog, run, made, WORDS))
    assert (found.place, found.token, found.right_token) == (1, WORDS.decode(wrong["predicted_id"]), "1")
    assert found.lead == near(wrong["predicted_logit"] - wrong["answer_logit"])
    assert any(node.kind == "unit" and node.position in (1, 3) for node in found.nodes)
    means = naive_paths.fitting_means(made, catalog, 1)
    assert_matches(found, naive_paths.Patched(made, WORDS.encode(f"<s>{a}+{b}={a + b}"), 1, means))


def test_a_head_reads_the_token_that_it_attends_to_most(adder, traced):
    model = adder[0]
    model.set_attn_implementation("eager")
    patterns = model(WORDS("<s>7+8=1", return_tensors="pt").input_ids, output_attentions=True).attentions
    model.set_attn_implementation("sdpa")
    heads = [node for node in traced.nodes if node.kind == "head"]
    assert len({node.position for node in heads}) > 1
    for node in heads:
        attention = patterns[node.layer][0, node.number, node.position, : node.position + 1].detach()
        assert node.attention == near(attention.tolist()) and node.reads == 1 + attention[1:].argmax()


def test_units_fold_by_the_label_that_predicts_their_swing(subject, traced, reading):
    catalog, seen = subject.catalog, {}
    for node in (node for node in traced.nodes if node.kind == "unit"):
        labels = catalog.sql(
            """
            SELECT heuristic, coalesce(any_value(leader), heuristic) AS leader, bool_or(holds AND a = 7 AND b = 8) AS holds,
                any_value(coefficient) * (bool_or(holds AND a = 7 AND b = 8)::INT - avg(holds::INT) FILTER (NOT held_out))
                AS swing
            FROM stored_labels LEFT JOIN heuristic_leaders USING (run, place, heuristic) JOIN prompts USING (run)
            LEFT JOIN (SELECT *, true AS found FROM prompt_heuristics) USING (run, a, b, heuristic),
            (SELECT found IS NOT NULL AS holds)
            WHERE place = $place AND layer = $layer AND neuron = $neuron AND len(answer_ids) > place GROUP BY heuristic
            """,
            place=node.place,
            layer=node.layer,
            neuron=node.number,
        )
        swing = node.activation - node.mean_activation
        best = max(labels, key=lambda label: label["swing"] / swing, default={})
        assert (node.heuristic, node.holds) == (best.get("heuristic"), best.get("holds"))
        if best:
            assert node.accounted == near(best["swing"] / swing)
        seen.setdefault((node.place, best["leader"]) if node.speaks else node.node, []).append(node.node)
    folds = [[node.node for node in fold] for fold in traced.folds().values() if fold[0].kind == "unit"]
    assert sorted(folds) == sorted(seen.values()) and max(map(len, folds)) > 1


def test_random_nodes_are_others_of_the_same_layers_and_positions(subject):
    parts = [
        Part(Site("heads", 1), 2, 3),
        Part(Site("neurons", 0), 5),
        *(Part(Site("heads", 1), n) for n in (0, 3)),
    ]
    with subject.running() as runner:
        effects = Effects.of(
            subject, runner, subject.prompts(subject.catalog.problems()[0].take([78])), 0, True
        )
        drawn = effects.random_like(parts, np.random.default_rng(0))
    assert [(part.site, part.back) for part in drawn] == [(part.site, part.back) for part in parts]
    assert len({*drawn, *parts}) == 8


def test_explain_gives_total_effects_beside_direct_ones(subject, slow, reading):
    explanation = explain(subject.catalog, "7 + 8", live=True, subject=subject)
    rows = [row for row in explanation.rows(subject.catalog, 2) if row["part"] in ("neuron", "head")]
    patched = [slow(7, 8, place) for place in range(2)]
    for row in rows:
        name = ("H{layer}.{index}" if row["part"] == "head" else "N{layer}:{index}").format(**row)
        assert row["total"] == near(patched[row["place"]].lead - patched[row["place"]].without([name]))
    neurons = [(layer, index) for layer in range(2) for index in range(48)]
    best = min(neurons, key=lambda at: patched[0].without(["N{}:{}".format(*at)]))
    assert best in [
        (row["layer"], row["index"]) for row in rows if (row["part"], row["place"]) == ("neuron", 0)
    ]
    assert "total" not in explain(subject.catalog, "7 + 8").rows(subject.catalog).columns


def test_the_study_stores_mean_edges_of_held_out_prompts(subject, slow):
    catalog = subject.catalog
    [result] = study(catalog, "edges", sample=3, top=8, subject=subject, progress=QUIET)
    assert "The tens digit is left out" in result.notes[0]  # every two-digit sum begins with 1
    problems = catalog.sql("FROM prompts ORDER BY a, b")
    shuffled = (problems[at] for at in np.random.default_rng(0).permutation(100))
    patched = [slow(row["a"], row["b"], 0) for row in shuffled if row["held_out"] and row["correct"]][:3]
    edges = catalog.sql("FROM mean_edges ORDER BY abs(weight) DESC")
    assert sum(edge["target"] == "logit" for edge in edges) == 8 < len(edges)
    for edge in edges[:16]:
        ends = edge["source"], edge["target"]
        expected = np.mean([each.edge(*ends, scale=scale) for each in patched for scale in (-0.003, 0.003)])
        assert edge["weight"] == pytest.approx(expected, abs=5e-3, rel=0.02)
    assert result.rows
    for row in result.rows:
        assert row["value"] == near(np.mean([each.edge(*row["condition"].split(" to ")) for each in patched]))

    node = next(edge["target"] for edge in edges if edge["target_kind"] == "unit")
    for side, own in (("source", "target"), ("target", "source")):
        linked = [(row["node"], row["weight"]) for row in feeds.linked_nodes(catalog, node, side)]
        assert linked == [(edge[side], edge["weight"]) for edge in edges if edge[own] == node]


def test_the_command_reads_a_stored_trace_and_writes_its_files(
    subject, traced, command, tmp_path, monkeypatch
):
    monkeypatch.setattr(Source, "load", lambda _: pytest.fail("the model was loaded"))
    monkeypatch.chdir(tmp_path)
    catalog = Catalog(shutil.copy(subject.catalog.path, "neuroncat.duckdb"))
    asked = "trace", "7+8", "--nodes", 24
    code, out, err = command(
        *asked, "--format", "json", "--svg", "a.svg", "--neuronpedia", "a.json", "--bag", "graph"
    )
    assert (code, json.loads(out)) == (0, traced.edges) and "random nodes" in err
    assert list(json.loads(out)[0]) == ["source", "target", "weight"]
    assert traced.nodes[-1].node in command(*asked)[1]

    units = [node for node in traced.nodes if node.kind == "unit" and node.position >= 4]
    bag = load_bag(catalog, "graph")
    assert list(bag.neurons) == [(5 - node.position, node.layer, node.number) for node in units]
    assert bag.target_pairs == {(7, 8)}

    graph = json.loads((tmp_path / "a.json").read_text())
    names = {node["node_id"]: node["clerp"].partition(": ")[0] for node in graph["nodes"][:-1]}
    names[graph["nodes"][-1]["node_id"]] = "logit"
    assert [
        link | {end: names[link[end]] for end in ("source", "target")} for link in graph["links"]
    ] == traced.edges
    required = {"node_id", "feature", "layer", "ctx_idx", "feature_type", "jsNodeId", "clerp"}
    assert all(required <= node.keys() for node in graph["nodes"]) and len(names) == len(traced.nodes) + 1
    assert graph["metadata"]["prompt"] == "<s>7+8=1"
    assert (tmp_path / "a.svg").read_text(encoding="utf-8") == trace_svg(catalog, traced)

    with catalog.session(write=True) as connection:
        connection.exec_driver_sql("UPDATE trace_nodes SET place = NULL WHERE kind = 'unit'")
    code, _, err = command(*asked, "--bag", "heads")
    assert code == 0 and "Bag heads is not saved: the trace has no neuron" in err

    for arguments, cause in [
        (["7+8", "--svg", "a.svg"], "a.svg exists"),
        (["7+8", "--bag", "graph"], "there is a bag named"),
        (["1+2", "--place", 1], "this answer has places 0-0, not 1"),
        (["7+8", "--place", -1], "has places 0-1, not -1"),
        (["7+8", "--nodes", 0], "--nodes must be at least 1"),
        (["seven"], "is not a problem"),
    ]:
        code, _, err = command("trace", *arguments)
        assert code == 1 and cause in err and err.count("\n") == 1


def test_the_drawing_has_each_fold_once_and_keeps_text_as_text(subject, traced, reading):
    hostile = '</text><script>"&'
    marked = Trace(**vars(traced) | {"tokens": [hostile] * 6, "token": hostile, "prompt": hostile})
    root = ElementTree.fromstring(trace_svg(subject.catalog, marked, lambda node: f"?{node.node}&{hostile}"))
    assert not root.findall(".//{*}script") and hostile in "".join(root.itertext())
    drawn = [fold[0] for fold in traced.folds().values() if fold[0].kind != "token"]
    cards = root.findall("{*}a")
    assert [card.get("href") for card in cards] == [f"?{node.node}&{hostile}" for node in drawn]
    assert len({tuple(map(card.findall("{*}rect[@rx]")[-1].get, "xy")) for card in cards}) == len(cards)
    for card, node in zip(cards, drawn, strict=True):
        if node.neuron and len(subject.catalog.grids(node.place, neurons=[node.neuron[1:]]).values):
            grid = subject.catalog.grid(node.layer, node.number, node.place)
            assert card.find("{*}image").get("href") == grid.thumbnail()
        elif not node.neuron:  # a place's grid would not be true of an operand's position
            assert card.find("{*}image") is None
    into_lead = [weight for ends, weight in folded_edges(traced).items() if ends[1] == "logit"]
    assert sum(into_lead) == near(sum(edge["weight"] for edge in traced.edges if edge["target"] == "logit"))


def test_a_notebook_traces_outside_the_grid_and_traces_follow_their_run(trained, tmp_path):
    run = neuroncat.open(trained.path)[trained.run()]
    with run.load(quiet=True) as model:
        found = model.trace("12 + 7", nodes=5)
        with pytest.raises(NeuroncatError, match="has places 0-1, not 2"):
            model.trace("70 + 80", 2)
    assert "".join(found.tokens).startswith("<s>12+7=") and "<svg" in found._repr_html_()
    assert [each.edges for each in run.traces()] == [found.edges]
    other = Catalog(tmp_path / "other.duckdb")
    merge(other, trained)
    assert Trace.load(other, found.experiment).describe() == found.describe()
    delete_run(other, run.run)
    assert not any(
        other.sql(f"FROM {name}") for name in ("traces", "trace_nodes", "trace_edges", "trace_checks")
    )
