"""Each page's controls and refusals, without a browser."""

import socket

import pytest
from visiting import errors, finish_job, labelled, visit, words

from neuroncat.app import plots, study_figures
from neuroncat.app.pages import main, sql_page
from neuroncat.catalog import compose, usage
from neuroncat.catalog.bags import bag_names, load_bag, save_bag
from neuroncat.catalog.store.runs import now
from neuroncat.catalog.studies import error_steps
from neuroncat.catalog.studies.results import stored_results
from neuroncat.catalog.traces.requests import latest_trace
from neuroncat.catalog.writer import write_experiment

TITLES = [title for title, _, _ in main.PAGES]


@pytest.mark.parametrize("title", TITLES)
def test_every_page_draws_at_every_place(shared_catalog, title):
    for place in "01":
        page = visit(shared_catalog, title, place=place)
        assert errors(page) == [] and words(page)


@pytest.mark.parametrize(
    ("title", "parameters", "message"),
    [
        ("Overview", {"run": "gone"}, "has no run named 'gone'"),
        ("Heads", {"place": "7"}, "has places 0-1, not '7'"),
        ("Neuron", {"neuron": "9:9"}, "L9 N9 is out of range"),
        ("Neuron", {"neuron": "what"}, "not a list of neurons"),
        ("Neurons", {"family": "unheard-of"}, "asks for family 'unheard-of'"),
        ("Neurons", {"layers": "0;99"}, "asks for layers"),
        ("Neurons", {"strength": "nan"}, "asks for strength"),
        ("Heuristics", {"heuristic": "a = 999"}, "has no heuristic"),
        ("Prompt", {"prompt": "two plus two"}, "is not a problem"),
    ],
)
def test_a_bad_link_gets_one_line_and_no_other_numbers(shared_catalog, title, parameters, message):
    page = visit(shared_catalog, title, **parameters)
    assert len(errors(page)) == 1 and message in words(page) and not page.get("plotly_chart")


def test_a_neuron_is_recorded_and_added_to_a_bag(catalog):
    old = save_bag(catalog, "threes", compose.for_prompts(catalog, "result % 10 = 3", limit=3))
    row = catalog.sql("FROM neurons WHERE place = 0 AND NOT has_grid")[0]
    page = visit(catalog, "Neuron", neuron=f"L{row['layer']} N{row['neuron']}")
    assert "Measured activation" not in words(page) and "What its labels predict" in words(page)
    assert "Measured activation" in words(finish_job(page, "Record its grid"))

    labelled(page.text_input, "Bag name").set_value("threes")
    assert "pick another name" in words(labelled(page.button, "Save bag").click().run())
    labelled(page.text_input, "Bag name").set_value("")
    labelled(page.selectbox, "Or add to a bag").set_value("threes")
    labelled(page.button, "Save bag").click().run()
    new = load_bag(catalog, "threes")
    assert list(new.neurons) == [*old.neurons, (0, row["layer"], row["neuron"])] and new.target == old.target


def test_the_overview_replays_the_labels_and_draws_the_stored_figures(catalog):
    page = visit(catalog, "Overview")
    best = usage.heuristics(catalog, place=1, count=1)[0]
    assert f"When {best['description']}contribution {best['contribution']:.2f}" in words(page)
    assert "Replay of the tens digit" not in words(page)
    assert "Replay of the tens digit" in words(finish_job(page, "Replay the labels"))
    rows = [row for row in usage.latest_replay(catalog, place=1) if row["place"] == 1]
    drawn = {
        (row["series"], row["labels kept, the best first"]): row["accuracy"]
        for row in plots.data_of(study_figures.replay(rows))
    }
    stored = {(row["arm"], row["labels"]): row["accuracy"] for row in rows}
    assert drawn["labels", "all"] == stored["labels", None]
    assert drawn["operand labels", "25"] == stored["operand_labels", 25]


def test_the_overview_draws_a_run_without_contributions(catalog):
    with catalog.session(write=True) as connection:
        connection.exec_driver_sql("UPDATE runs SET method = 1")
    page = visit(catalog, "Overview")
    assert "has no contributions" in words(page) and "clearest" in words(page) and not errors(page)


def test_the_errors_page_runs_its_study_and_shows_each_step(catalog):
    with catalog.session(write=True) as connection:
        connection.exec_driver_sql("UPDATE predictions SET predicted_id = if(a < 5, 0, answer_id)")
    page = finish_job(visit(catalog, "Errors", place="0"), "Study the errors")
    [result] = stored_results(catalog, "tiny").values()
    steps = error_steps.steps(result.tables["study_results"], 0)
    assert len(page.get("plotly_chart")) == 1 + len(steps) == 4
    assert "a is from 0 to 4" in words(page) and "neurons are judged on all prompts" in words(page)
    assert all("".join(row.values()) in words(page) for step in steps for row in step.table)


def test_a_bag_is_scaled_by_the_value_given(catalog):
    save_bag(catalog, "some", compose.where(catalog, "layer = 1", limit=3))
    page = visit(catalog, "Bags")
    labelled(page.selectbox, "Mode").set_value("scale").run()
    labelled(page.number_input, "Value").set_value(-1.5).run()
    assert "mode scale" in labelled(finish_job(page, "Ablate").selectbox, "Result").options[0]
    assert catalog.sql("SELECT DISTINCT value FROM ablation_neurons") == [{"value": -1.5}]


def test_a_prompt_outside_the_grid_runs_the_model_only_when_asked(shared_catalog):
    page = visit(shared_catalog, "Prompt", prompt="36 + 59")
    assert "do not cover" in words(page)
    assert "Each neuron counts once" in words(finish_job(page, "Run the model"))


def test_bags_are_composed_combined_and_deleted(catalog):
    other = save_bag(catalog, "first", compose.where(catalog, "layer = 1"))
    page = visit(catalog, "Bags")
    labelled(page.text_input, "Bag name").set_value("threes")
    page.text_input("text").set_value("result %% 10")
    assert len(errors(labelled(page.button, "Save bag").click().run())) == 1
    page.text_input("text").set_value("ends in 3")
    labelled(page.button, "Save bag").click().run()
    threes = load_bag(catalog, "threes")
    assert threes.neurons == compose.for_prompts(catalog, "result % 10 = 3").neurons

    page.segmented_control("way").set_value("From bags").run()
    page.multiselect("sources").set_value(["threes", "first"])
    page.selectbox("operation").set_value("intersection")
    labelled(page.text_input, "Bag name").set_value("both")
    labelled(page.button, "Save bag").click().run()
    assert set(load_bag(catalog, "both").neurons) == set(threes.neurons) & set(other.neurons)
    labelled(visit(catalog, "Bags", bag="first").button, "Delete this bag").click().run()
    assert bag_names(catalog) == ["threes", "both"]


def test_the_console_runs_a_query_only_when_asked(shared_catalog):
    page = visit(shared_catalog, "SQL", sql="SELECT count(*) AS n FROM prompts")
    assert not page.dataframe
    assert labelled(page.button, "Run").click().run().dataframe[0].value["n"].tolist() == [400]
    page.text_area[0].set_value("DELETE FROM runs")
    assert len(errors(labelled(page.button, "Run").click().run())) == 1 and not page.dataframe
    assert all(shared_catalog.sql(example).columns for example in sql_page.EXAMPLES.values())


def test_the_command_refuses_another_file_and_a_taken_port(command, catalog, tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    code, _, message = command("app", "--db", tmp_path / "notes.txt")
    assert code == 1 and "not a neuroncat catalog" in message
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, message = command("app", "--db", catalog.path, "--port", taken.getsockname()[1])
    assert code == 1 and "choose another with --port" in message


def test_the_prompt_page_traces_a_token_and_makes_a_bag_of_the_graph(catalog):
    page = finish_job(visit(catalog, "Prompt", prompt="9 + 14", place="1"), "Trace it")
    trace = latest_trace(catalog, "9+14", place=1)
    assert f"its nodes are removed{trace.checks[0]['lead']:z.2f}".replace("-", "−") in words(page)
    page.text_input(key="trace-bag-name").set_value("graph")
    labelled(page.button, "Save bag").click().run()
    assert list(load_bag(catalog, "graph").neurons) == [node.neuron for node in trace.nodes if node.neuron]
    assert "Stored traces: 9 + 14, tens digit" in words(visit(catalog, "Prompt", prompt="9 + 14", place="0"))


def test_the_neuron_and_heads_pages_show_the_latest_studys_edges(catalog):
    assert "No edges are stored" in words(visit(catalog, "Heads"))
    first, second, third = catalog.sql(
        "SELECT neuron, heuristic, description FROM neuron_labels WHERE place = 0 AND layer = 1 AND is_primary"
        " AND heuristic NOT IN (SELECT heuristic FROM heuristic_leaders)"
        " QUALIFY row_number() OVER (PARTITION BY heuristic ORDER BY neuron) = 1 ORDER BY neuron LIMIT 3"
    )

    def edge(head, label, weight, doubt):
        source = {"source": f"H1.{head}", "source_kind": "head", "source_layer": 1, "source_number": head}
        target = {"target": f"N1:{label['neuron']}", "target_kind": "unit", "target_layer": 1}
        figures = {"weight": weight, "low": weight - doubt, "high": weight + doubt}
        return {"turn": 0, "place": 0, **source, **target, "target_number": label["neuron"], **figures}

    about = {"study": "edges", "model": "", "weights": "", "settings": "{}", "notes": [""], "method": 2}
    for name, edges in {
        "older": [edge(3, first, 9, 1)],
        "latest": [edge(2, first, 0.25, 0.1), edge(2, second, 0.5, 0.1), edge(0, third, 0.75, 1)],
    }.items():
        write_experiment(
            catalog, name, {"studies": [about | {"created": now()}], "mean_edges": edges}, run="tiny"
        )
    served = (
        words(visit(catalog, "Heads"))
        .partition("HeadHeuristicEdgeNeurons")[2]
        .partition("\nThe largest effects")[0]
    )
    assert served == f"L1 head 2{second['description']}0.5001{first['description']}0.2501"
    fed = words(visit(catalog, "Neuron", neuron=f"1:{first['neuron']}"))
    assert "L1 head 20.2500.150 to 0.350" in fed and "L1 head 3" not in fed
    assert f"L1 N{second['neuron']}" in words(visit(catalog, "Heads", head="1.2"))
    assert "has no head 1.9" in words(visit(catalog, "Heads", head="1.9"))
