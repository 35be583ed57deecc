import json
import shutil

import pytest

import neuroncat
from neuroncat import Catalog, NeuroncatError
from neuroncat.catalog import compose
from neuroncat.catalog.bags import bag_names, delete_bag, designs, editing, load_bag, save_bag
from neuroncat.catalog.errors import NeedsModelError
from neuroncat.catalog.export import export
from neuroncat.catalog.merge import merge
from neuroncat.catalog.neuron_notes import notes_of, set_note
from neuroncat.catalog.rescue import save_result
from neuroncat.catalog.store.runs import now
from neuroncat.catalog.writer import experiments

FIRST = [(0, 1, 2), (1, 1, 2), (0, 0, 5)]


def measure(catalog, bag):
    row = {"mode": "mean", "matching": f"{len(bag)} neurons", "seed": 0, "created": now()}
    return save_result(catalog, "alike", {"ablations": [row]}, bag.run, bag)


def measured(catalog):
    return {row["bag"]: row["matching"] for row in catalog.sql("FROM ablations")}


@pytest.fixture
def bag(catalog):
    measure(catalog, saved := save_bag(catalog, "x", compose.of_neurons(catalog, FIRST)))
    return saved


def test_results_stay_with_the_members_that_they_were_measured_on(command, catalog, bag):
    db = ("--db", catalog.path)
    assert "kept as x@1" in command("bag", "add", "x", "0:9", "0:8", *db)[2]
    assert "x@" not in command("bag", "remove", "x", "1:2", *db)[2]  # nothing was measured in between
    assert list(load_bag(catalog, "x").neurons) == [(0, 0, 5), (0, 0, 9), (0, 0, 8)]
    assert not designs.list_ablations(catalog, "x")
    with pytest.raises(NeedsModelError):
        export(catalog, "x", experiment=True)
    measure(catalog, editing.remove_neurons(catalog, "x", [(0, 0, 9)]))
    assert command("bag", "rename", "x", "y", *db)[0] == 0
    assert measured(catalog) == {"y@1": "3 neurons", "y": "2 neurons"}
    assert load_bag(catalog, "y@1").same_as(bag) and bag_names(catalog) == ["y"]
    assert "under y@1, which has 3 neurons" in command("bag", "show", "y", *db)[1]
    measure(catalog, load_bag(catalog, "y"))
    measure(catalog, save_bag(catalog, "x", bag))
    assert sorted(row["bag"] for row in experiments(catalog)) == ["x", "y", "y@1"]
    delete_bag(catalog, "y")
    assert bag_names(catalog, editions=True) == [*measured(catalog)] == ["x"]


def test_a_result_that_ends_after_an_edit_goes_to_the_old_members(catalog, bag):
    longer = editing.add_neurons(catalog, bag, [(0, 0, 9)])
    editing.add_neurons(catalog, longer, [(0, 0, 8)])
    for old in (bag, longer):
        measure(catalog, old)
    assert measured(catalog) == {"x@1": "3 neurons", "x@2": "4 neurons"}


def test_a_refused_edit_changes_nothing(catalog, bag):
    edited = editing.add_neurons(catalog, bag, [(0, 0, 9)])
    for edit, arguments, cause in [
        (editing.add_neurons, (bag, [(0, 0, 8)]), "has changed since"),
        (editing.add_neurons, ("x", FIRST), "already has"),
        (editing.add_neurons, ("x", [(0, 9, 0)]), "out of range"),
        (editing.add_neurons, ("x@1", [(0, 0, 8)]), "earlier edition"),
        (editing.remove_neurons, ("x", [(0, 0, 5), (1, 0, 5)]), "does not have L0 N5 at place 1"),
        (editing.remove_neurons, ("x", edited), "would be empty"),
        (editing.rename_bag, ("x", "x@1"), "pick another name$"),
        (editing.set_bag_note, ("x", "!" * 10_001), "at most"),
    ]:
        with pytest.raises(NeuroncatError, match=cause):
            edit(catalog, *arguments)
    assert load_bag(catalog, "x") == edited
    with catalog.session(), pytest.raises(NeuroncatError, match="only reads"):
        editing.rename_bag(catalog, "x", "y")


def test_notes_and_editions_survive_merging_and_export(command, catalog, shared_catalog, bag, tmp_path):
    other = Catalog(shutil.copy(catalog.path, tmp_path / "other.duckdb"))
    own = neuroncat.open(catalog.path)
    own.bag("x").remove([(1, 2, 1)]).add([own["tiny"].neuron(0, 7)]).set_note("für <b>später</b>")
    own["tiny"].neuron(1, 2).set_note("mine")
    set_note(other, 1, 2, "theirs")
    for _ in range(2):
        merge(other, catalog)
    assert notes_of(other) == {(1, 2): "theirs\nmine"}
    assert (bag_names(other, editions=True), [*measured(other)]) == (["x", "x-2"], ["x"])
    fresh = Catalog(shutil.copy(shared_catalog.path, tmp_path / "fresh.duckdb"))
    (tmp_path / "x.json").write_text(export(catalog, "x"))
    assert command("bag", "import", "read", tmp_path / "x.json", "--db", fresh.path)[0] == 0
    assert command("bag", "note", "read", "--db", fresh.path)[1] == "für <b>später</b>\n"
    listed = json.loads(command("note", "--format", "json", "--db", fresh.path)[1])
    assert listed == [{"layer": 1, "neuron": 2, "note": "mine"}]
    merge(fresh, catalog)
    assert [(row["bag"], row["results"]) for row in editing.editions(fresh, "x")] == [("x@1", 1)]
    assert load_bag(fresh, "x").note == load_bag(other, "x-2").note == "für <b>später</b>"


def test_differing_bags_with_one_long_name_and_like_results_both_merge(catalog, tmp_path):
    other, name = Catalog(shutil.copy(catalog.path, tmp_path / "other.duckdb")), "n" * 200
    for size, own in enumerate((catalog, other), start=1):
        measure(own, save_bag(own, name, compose.of_neurons(own, FIRST[:size])))
    for _ in range(2):
        merge(catalog, other)
    assert measured(catalog) == {name: "1 neurons", name[:198] + "-2": "2 neurons"}
