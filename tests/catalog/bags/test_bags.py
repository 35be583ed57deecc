import json
from dataclasses import replace

import numpy as np
import pytest

from neuroncat import NeuroncatError
from neuroncat.catalog import compose
from neuroncat.catalog.bags import Neuron, bag_names, coverage, delete_bag, designs, load_bag, save_bag
from neuroncat.catalog.export import export
from neuroncat.catalog.importing import read_bag
from neuroncat.catalog.intervals import wilson


def test_where_keeps_the_largest_contributions(shared_catalog):
    bag = compose.where(
        shared_catalog, "neuron_labels.family = 'range' OR variable = 'b' -- a comment", place=1, limit=7
    )
    labels = shared_catalog.sql(
        "FROM neuron_labels WHERE place = 1 AND (family = 'range' OR variable = 'b') AND NOT is_echo"
        " ORDER BY -sum(contribution) OVER (PARTITION BY layer, neuron), turn"
    )
    expected = {}
    for row in labels:
        expected.setdefault((1, row["layer"], row["neuron"]), []).append(row["heuristic"])
    assert [(neuron, list(texts)) for neuron, texts in bag.neurons.items()] == list(expected.items())[:7]


@pytest.mark.parametrize(
    ("condition", "slope", "direct"),
    [("result % 10 = 3", "gradient", False), ("result = 6", "lead / norm_scale", True)],
)
def test_for_ranks_by_swing_times_gradient_on_the_fitting_half(shared_catalog, condition, slope, direct):
    expected = shared_catalog.sql(
        f"""
        WITH leads AS (SELECT layer, neuron, token_id AS answer_id,
                           weight - avg(weight) OVER (PARTITION BY layer, neuron) AS lead
                       FROM neuron_weights WHERE is_answer)
        SELECT place, layer, neuron FROM activations JOIN prompts USING (a, b) JOIN predictions USING (place, a, b)
        JOIN neurons USING (place, layer, neuron) JOIN leads USING (layer, neuron, answer_id)
        JOIN neuron_gradients USING (place, layer, neuron, a, b)
        WHERE place = 0 AND NOT held_out AND {condition} AND explained IS NOT NULL
        GROUP BY ALL ORDER BY avg((value - fitting_mean) * {slope}) DESC LIMIT 4
        """
    )
    bag = compose.for_prompts(shared_catalog, condition, limit=4)
    assert list(bag.neurons) == [Neuron(**row) for row in expected]
    assert ("direct path" in bag.recipe) == direct
    assert bag.target_pairs == {
        (row["a"], row["b"]) for row in shared_catalog.sql(f"FROM prompts WHERE {condition}")
    }


def test_a_prompts_bag_has_the_labels_that_are_active_on_it_at_its_places(shared_catalog):
    bag = compose.for_prompt(shared_catalog, "3+4=", limit=1000)
    expected = shared_catalog.sql(
        "SELECT place, layer, neuron, heuristic FROM neuron_labels WHERE place = 0 AND NOT is_echo"
        " AND active_inside = (heuristic IN (SELECT heuristic FROM prompt_heuristics WHERE a = 3 AND b = 4))"
    )
    assert {(*neuron, text) for neuron, texts in bag.neurons.items() for text in texts} == {
        tuple(row.values()) for row in expected
    }
    assert coverage(shared_catalog, bag).values[3, 4] == len(expected)


@pytest.mark.parametrize(
    ("operation", "kept"), [("union", [1, 3, 2, 4]), ("intersection", [3]), ("difference", [1, 2])]
)
def test_set_operations(shared_catalog, operation, kept):
    bags = [
        compose.of_neurons(shared_catalog, compose.parse_neurons(text))
        for text in ("0:1, 0:2 0:3", "L0 N3; l0n4")
    ]
    assert [neuron.neuron for neuron in compose.combine(operation, bags).neurons] == kept


def test_a_bag_is_saved_whole_and_replaced_only_when_asked(catalog):
    name = 'it\'s "mine"; DROP TABLE bags'
    first = save_bag(catalog, name, compose.for_prompts(catalog, "a < 5", limit=4))
    assert load_bag(catalog, name) == first
    other = compose.where(catalog, "is_primary", limit=2)
    with pytest.raises(NeuroncatError, match="`overwrite=`"):
        save_bag(catalog, name, other)
    assert save_bag(catalog, name, other, overwrite=True) == load_bag(catalog, name) != first
    delete_bag(catalog, name)
    assert bag_names(catalog) == catalog.sql("FROM bag_neurons") == catalog.sql("FROM bag_prompts") == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "exactly one of"),
        (["--where", "family = 'nothing'"], "would be empty"),
        (["--where", "famly = 'range'"], "famly"),
        (["--where", "true", "--limit", "0"], "at least 1"),
        (["--where", "true); DELETE FROM runs; SELECT (1"], "one SELECT at a time"),
        (["--where", "layer % 2"], "not a condition on neuron_labels"),
        (["--for", "result % 10"], "not a condition"),
        (["--for", "result > 1000"], "no training prompt"),
        (["--for", "true"], "every prompt"),
        (["--for", "a = 1", "--place", "5"], "places 0-1"),
        (["--prompt", "36 + 59"], "outside run tiny"),
        (["--prompt", "3 * 5"], "no run with the operator mul"),
        (["--neurons", "1:48"], "L1 N48 is out of range"),
        (["--neurons", "1 2 3"], "not a list of neurons"),
        (["--union", "x,y"], "no bag named 'x'"),
    ],
)
def test_bad_input_gets_one_line(command, catalog, arguments, cause):
    code, out, err = command("bag", "create", "new", "--db", catalog.path, *arguments)
    assert (code, out, err.count("\n"), bag_names(catalog)) == (1, "", 1, [])
    assert cause in err


@pytest.mark.parametrize("form", ["json", "csv"])
def test_an_export_reads_back(catalog, tmp_path, form):
    bag = save_bag(catalog, "first", compose.for_prompts(catalog, "b > 12", place=1, limit=5))
    (tmp_path / "bag").write_text(export(catalog, bag, form))
    back = read_bag(catalog, tmp_path / "bag")
    assert list(back.neurons) == list(bag.neurons)
    assert form == "csv" or back == replace(bag, name="")


def test_exported_json_and_neuronpedia_list(catalog):
    bag = save_bag(catalog, "one", compose.of_neurons(catalog, [(0, 1, 7)]))
    [row] = catalog.sql(
        "FROM neurons LEFT JOIN neuron_labels USING (place, layer, neuron)"
        " WHERE (place, layer, neuron) = (0, 1, 7) AND is_primary"
    )
    content = json.loads(export(catalog, bag))
    assert (content["version"], content["model"], content["revision"]) == (1, catalog.run().model, None)
    assert content["neurons"] == [
        {
            "layer": 1,
            "neuron": 7,
            "place": 0,
            "hook": "blocks.1.mlp.hook_post",
            "module": "model.layers.1.mlp.down_proj",
        }
        | {
            "mean_activation": row["mean_activation"],
            "value": row["fitting_mean"],
            "heuristics": [row["heuristic"]],
        }
    ]
    [item] = json.loads(export(catalog, bag, "neuronpedia"))
    assert (item.keys(), item["layer"], item["index"]) == ({"modelId", "layer", "index"}, "1", "7")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda bag: bag.update(version=2), "bag format 2"),
        (lambda bag: bag["run"].update(layers=12), "with 12 layers"),
        (lambda bag: bag["run"].update(identity="x", weights="y"), "other weights"),
        (lambda bag: bag["neurons"][0].update(neuron=99), "N99 is out of range"),
        (lambda bag: bag["neurons"][0].update(layer=0.5), "not a whole number"),
        (lambda bag: bag.pop("neurons"), "not a neuroncat bag"),
    ],
)
def test_a_bag_that_does_not_fit_is_refused_by_name(shared_catalog, tmp_path, change, cause):
    content = json.loads(export(shared_catalog, compose.where(shared_catalog, "true", limit=2)))
    change(content)
    (tmp_path / "bag.json").write_text(json.dumps(content))
    with pytest.raises(NeuroncatError, match=cause):
        read_bag(shared_catalog, tmp_path / "bag.json")


@pytest.mark.parametrize(
    "text",
    [
        "layer,neuron\n1,7\n0,12\n",
        "\ufeffLayer;Neuron\r\n1;7\r\n;\r\n0;12\r\n\r\n",
        "My neurons, so far\n\n NEURON \tlayer\tnote\n7.0\t1\tgood\n12\t0\n",
        'sep=;\n;"layer";"neuron";\n;"1";"7,00";\n;0;12;\n;1;7;\n',
        '[{"layer": 1, "neuron": 7}, {"layer": 0, "neuron": 12}]',
        '{"layer": 1, "neuron": 7.0, "place": null}\n\n{"layer": "0", "neuron": 12}\n',
        '{"layer": {"0": 1, "1": 0}, "neuron": {"0": 7, "1": 12}}',
    ],
)
def test_lists_as_spreadsheets_save_them(shared_catalog, tmp_path, text):
    (tmp_path / "list.csv").write_bytes(text.encode())
    assert list(read_bag(shared_catalog, tmp_path / "list.csv").neurons) == [(0, 1, 7), (0, 0, 12)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_as_windows_saves_it(shared_catalog, tmp_path, encoding):
    note = "café – 3 × 4 €"
    (tmp_path / "list.txt").write_text(f"layer\tneuron\tnote\n1\t7\t{note}\n", encoding, newline="\r\n")
    assert read_bag(shared_catalog, tmp_path / "list.txt").neuron_notes == {(1, 7): note}


def test_a_place_that_the_file_contradicts_is_refused(shared_catalog, tmp_path):
    bag, path = compose.of_neurons(shared_catalog, [(0, 1, 7)]), tmp_path / "bag"
    for form in ("json", "csv"):
        path.write_text(export(shared_catalog, bag, form), "utf-16")
        assert read_bag(shared_catalog, path, place=0).neurons == bag.neurons
        with pytest.raises(NeuroncatError, match="leave out `place=`"):
            read_bag(shared_catalog, path, place=1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"1,7\n", "no header line"),
        (b"layer,neuron\n1,1.000\n", "line 2: the neuron '1.000'"),
        (b"layer,neuron\n1,1,234\n", "line 2 has more cells"),
        (b"layer,neuron\n1\n", "line 2: the neuron ''"),
        (b"PK\x03\x04\x00\x00\x81", "not text in UTF-8"),
        (b'[{"layer": 1, "neuron": 7}, {"layer": 1}]', "row 2 has no neuron"),
        (b'{"layer": 1, "neuron": 7}\n{"layer": 1,', "not valid JSON: .* line 2"),
        (b"layer,neuron,mean_activation\n1,7,12.5\n", "another model"),
    ],
)
def test_ambiguous_lists_name_the_cause(shared_catalog, tmp_path, content, cause):
    (tmp_path / "list.csv").write_bytes(content)
    with pytest.raises(NeuroncatError, match=cause):
        read_bag(shared_catalog, tmp_path / "list.csv")


def test_an_export_overwrites_nothing_unasked_and_never_a_catalog(command, catalog, tmp_path):
    save_bag(catalog, "one", compose.where(catalog, "true", limit=1))
    output = tmp_path / "bag.json"
    output.write_text("mine")
    export_to = ("export", "one", "--db", catalog.path, "-o")
    assert (command(*export_to, output)[0], output.read_text()) == (1, "mine")
    assert command(*export_to, catalog.path, "--overwrite")[0] == 1
    assert command(*export_to, output, "--overwrite")[0] == 0
    assert json.loads(output.read_text())["bag"]["name"] == "one"


def test_controls_match_the_bag_and_prompts_are_held_out(shared_catalog):
    bag = compose.for_prompts(shared_catalog, "result % 10 = 3", limit=6)
    plan = designs.design(shared_catalog, bag, sample=15)
    problems, held_out = shared_catalog.problems()
    assert held_out[plan.problems.a * 20 + plan.problems.b].all()
    assert (plan.matches == (plan.problems.result % 10 == 3)).all()
    assert (plan.matches.sum(), len(plan.matches)) == (15, 30)
    assert [neuron[:2] for neuron in plan.arms["random"]] == [neuron[:2] for neuron in bag.neurons]
    assert all(len(set(plan.arms[arm]) - set(bag.neurons)) == 6 for arm in ("random", "like_effect"))
    rules = shared_catalog.heuristics()
    for neuron in plan.arms["like_effect"]:
        labels = shared_catalog.sql(
            "FROM neuron_labels WHERE place = $place AND layer = $layer AND neuron = $neuron",
            **neuron._asdict(),
        )
        assert labels
        assert all(
            abs(np.corrcoef(rules[row["heuristic"]].mask(problems), problems.result % 10 == 3)[0, 1]) <= 0.2
            for row in labels
        )
    assert designs.design(shared_catalog, bag, sample=15).experiment == plan.experiment
    assert designs.design(shared_catalog, bag, sample=15, seed=1).experiment != plan.experiment


def test_a_stored_target_is_shown_and_never_run(catalog):
    bag = replace(compose.for_prompts(catalog, "a < 5"), target="error('ran')")
    plan = designs.design(catalog, save_bag(catalog, "theirs", bag))
    assert (plan.matches == (plan.problems.a < 5)).all()


def test_wilson_interval_matches_scipy():
    from scipy.stats import binomtest

    for successes in (0, 7, 40):
        assert wilson(successes, 40) == pytest.approx(
            tuple(binomtest(successes, 40).proportion_ci(method="wilson")), abs=1e-4
        )
