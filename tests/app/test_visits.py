"""What a user keeps from one click to the next, and the pages on runs of every shape."""

import runpy
import shutil
from pathlib import Path

import duckdb
import pytest
import tiny
from visiting import address, errors, finish_job, labelled, tables_offered, visit, words

from neuroncat import Catalog, NeuroncatError
from neuroncat.app import figures, plots
from neuroncat.app.pages import main
from neuroncat.catalog import compose
from neuroncat.catalog.bags import designs, load_bag, save_bag
from neuroncat.catalog.neuron_notes import notes_of
from neuroncat.catalog.store import console
from neuroncat.catalog.writer import delete_run
from neuroncat.ingest import ingest
from neuroncat.ingest.progress import QUIET

TITLES = [title for title, _, _ in main.PAGES if title != "SQL"]  # the console is the same for every run


@pytest.fixture(scope="module")
def several(shared_catalog, model_folder, tmp_path_factory):
    """Beside "tiny": its model on a division too small to label, another model on multiplication, and a large grid."""
    path = shutil.copy(shared_catalog.path, tmp_path_factory.mktemp("several") / "several.duckdb")
    options = {"template": "bare", "top": 4, "progress": QUIET}
    ingest(model_folder, path, ops="div", operands="0-3", name="few", device="cpu", **options)
    ingest(
        tiny.model(seed=1),
        path,
        tokenizer=tiny.tokenizer(),
        ops="mul",
        operands="0-12",
        name="other",
        **options,
    )
    bench = runpy.run_path(Path(__file__).parents[2] / "bench" / "synthetic.py")
    return bench["write_synthetic"](
        path, bench["Size"](layers=2, neurons=20, heads=2, side=300, top=3), ("sub",)
    )


@pytest.mark.parametrize("run", ["few", "other", "synthetic-sub"])
def test_every_page_draws_every_kind_of_run(several, run):
    assert {title: errors(visit(several, title, run=run)) for title in TITLES} == {
        title: [] for title in TITLES
    }


def test_a_neuron_is_followed_to_another_place_and_run_and_a_prompt_finds_its_run(several):
    page = visit(several, "Neuron")
    neuron = address(page)["neuron"]
    assert address(page.sidebar.segmented_control[0].set_value(1).run())["neuron"] == neuron
    page.sidebar.selectbox[0].set_value("few").run()
    assert [address(page)[name] for name in ("run", "place", "neuron")] == ["few", "0", neuron]
    assert address(visit(several, "Prompt", prompt="3 ÷ 2 = 1"))["run"] == "few"
    page = visit(several, "Studies", other="few", place="1")
    assert errors(page) == [] and "No answer of run few has a place 1" in words(page)


def test_a_family_has_one_colour_at_every_place(several):
    colours = {
        (bar.name, bar.marker.color)
        for place in range(3)
        for bar in figures.families(several, place, "other").data
    }
    assert len(colours) == len(dict(colours)) == len({colour for _, colour in colours}) > 2


def test_a_long_name_wraps_beside_its_axis_and_stays_whole_in_the_data():
    name = "result BETWEEN 100 AND 189 AND a % 10 IN (1, 2, 3) AND b < 7"
    drawn = plots.figure([{"type": "scatter", "x": [1], "y": [plots.inert(name)]}], "lead", "label")
    [tick] = plots.listing(drawn, drawn.data[0].y).layout.yaxis.ticktext
    assert tick.count("<br>") == 2 and plots.data_of(drawn) == [{"lead": 1, "label": name}]


def test_a_heuristics_detail_follows_the_search(shared_catalog):
    page = visit(shared_catalog, "Heuristics")
    for variable in "ab":
        labelled(page.text_input, "Search").set_value(f"{variable} is at least 10").run()
        first = page.dataframe[0].value["description"][0]
        assert f"When {first}" in words(page) and variable in address(page)["heuristic"]
    [rows] = tables_offered(shared_catalog, "Heuristics", **address(page)).values()
    assert {row["heuristic"] for row in rows} == {address(page)["heuristic"]}


def test_a_prompt_opens_where_it_goes_wrong_and_any_token_can_be_chosen(catalog):
    with catalog.session(write=True) as connection:
        connection.exec_driver_sql("UPDATE predictions SET predicted_id = answer_id")
        connection.exec_driver_sql(
            "UPDATE predictions SET predicted_id = (SELECT answer_id FROM predictions WHERE a + b = 0) WHERE place = 1"
        )
    page = visit(catalog, "Prompt", prompt="9 + 9", place="0")
    assert "The units digit: the model" in words(page)
    labelled(page.text_input, "Problem").set_value("9 + 8 = 17").run()
    assert "The tens digit: the model" in words(page) and address(page)["place"] == "1"
    assert "The units digit: the model" in words(page.sidebar.segmented_control[0].set_value(0).run())
    assert "The tens digit: the model" in words(visit(catalog, "Prompt", prompt="9 + 9", token="wrong"))
    page = finish_job(visit(catalog, "Prompt", prompt="987 + 6548", place="1", token="3"), "Run the model")
    assert errors(page) == [] and "The thousands digit: the model" in words(page)


def test_ticked_neurons_are_saved_under_the_label_shown(catalog):
    label = catalog.sql("FROM neuron_labels WHERE place = 0 AND turn = 2 AND NOT is_echo")[0]
    ticked = f"{label['layer']}:{label['neuron']}"
    page = visit(catalog, "Neurons", heuristic=label["heuristic"], ticked=ticked, **{"as": "Table"})
    labelled(page.text_input, "Bag name").set_value("ticked")
    labelled(page.button, "Save bag").click().run()
    assert load_bag(catalog, "ticked").neurons == {
        (0, label["layer"], label["neuron"]): (label["heuristic"],)
    }


def test_a_bag_is_edited_and_keeps_its_results_and_a_failing_job_says_why(catalog):
    save_bag(catalog, "other", compose.of_neurons(catalog, [(0, 0, 0)]))
    save_bag(catalog, "some", compose.of_neurons(catalog, [(0, 1, 1), (0, 1, 2)]))
    page = visit(catalog, "Bags", sample="5")
    labelled(page.text_input, "Matching prompts").set_value("ends on seven").run()
    assert len(errors(finish_job(page, "Ablate"))) == 1 and not designs.list_ablations(catalog, "some")
    labelled(page.text_input, "Matching prompts").set_value("ends in 7").run()
    assert errors(finish_job(page, "Ablate")) == []
    labelled(page.selectbox, "Bag").set_value("other").run()
    assert labelled(page.text_input, "Matching prompts").value == ""

    page = visit(catalog, "Bags", bag="some")
    labelled(page.text_input, "Neurons").set_value("1:1")
    labelled(page.button, "Remove").click().run()
    assert page.session_state["confirmation"] == "Removed 1 neuron: bag some now has 1."
    labelled(page.text_input, "Name").set_value("fewer")
    labelled(page.text_area, "Note").set_value("<b>mine</b>")
    labelled(page.button, "Save name").click().run()
    assert list(load_bag(catalog, "fewer").neurons) == [(0, 1, 2)]
    text = words(visit(catalog, "Bags", bag="fewer"))
    assert "<b>mine</b>" in text and "Results from when it had 2 neurons: fewer@1" in text
    assert "Accuracy after ablation" in words(visit(catalog, "Bags", bag="fewer@1"))
    assert "Open this page afresh" in words(visit(catalog, "Bags", bag="some"))


def test_a_note_on_a_neuron_shows_on_its_page_and_its_card(catalog):
    page = visit(catalog, "Neuron", neuron="1:2")
    labelled(page.text_area, "Your note").set_value("a carry?")
    text = words(labelled(page.button, "Save note").click().run())
    assert (
        "a carry?" in text and "Saved the note on L1 N2" in text and notes_of(catalog) == {(1, 2): "a carry?"}
    )
    assert "a carry?" in words(visit(catalog, "Neurons", search="1:2"))


def test_a_run_that_is_deleted_is_not_replaced_by_another(several, tmp_path):
    catalog = Catalog(shutil.copy(several.path, tmp_path / "copy.duckdb"))
    page = visit(catalog, "Heads")
    delete_run(catalog, "tiny")
    assert "has no run named 'tiny'" in words(page.run()) and not page.get("plotly_chart")


def test_the_console_shows_any_number_and_blames_a_busy_file(catalog):
    page = visit(
        catalog, "SQL", sql="SELECT factorial(25) AS f, 'inf'::DOUBLE AS i, 'nan'::DOUBLE AS n, NULL AS x"
    )
    [row] = labelled(page.button, "Run").click().run().dataframe[0].value.to_dict("records")
    assert row == {"f": "15511210043330985984000000", "i": "inf", "n": "nan", "x": None}
    names = [row["name"] for row in console.query(catalog, "SHOW TABLES")[0]]
    assert len(names) == len(set(names)) > 0
    with duckdb.connect(catalog.path), pytest.raises(NeuroncatError, match="held open by another"):
        console.query(catalog, "SELECT 1", console.Limits(seconds=30, waiting=0))
