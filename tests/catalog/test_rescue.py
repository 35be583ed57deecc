"""Finished work reaches the catalog, whatever is in its way; and what cannot work is refused first."""

import gzip
import shlex
from pathlib import Path

import duckdb
import pytest

from neuroncat import Catalog, NeuroncatError
from neuroncat.catalog import compose
from neuroncat.catalog.bags import bag_names, save_bag
from neuroncat.catalog.merge import merge
from neuroncat.catalog.neuron_notes import set_note
from neuroncat.catalog.rescue import RescuedError
from neuroncat.catalog.store import file
from neuroncat.catalog.writer import experiments
from neuroncat.ingest import Subject, ablate, ingest, record, replay, steer
from neuroncat.ingest.model.loading import Source
from neuroncat.ingest.progress import QUIET, Progress
from neuroncat.ingest.studies import study

SMALL = {"operands": "0-3", "template": "bare", "top": 2, "device": "cpu", "name": "tiny", "overwrite": True}


@pytest.fixture
def rescued(catalog, monkeypatch):
    """Does some work while the catalog takes no write, and gives the arguments of the command that the error advises."""

    def attempt(work, refuses=lambda path: path == catalog.path):
        connect = file.connect

        def refusing(path, write=False):
            if write and refuses(path):
                raise NeuroncatError(f"cannot use {path}: No space left on device")
            return connect(path, write)

        with monkeypatch.context() as patch, pytest.raises(RescuedError) as error:
            patch.setattr(file, "connect", refusing)
            work()
        return shlex.split(str(error.value).split("`")[1])[1:]

    return attempt


def test_every_kind_of_result_is_kept_and_then_added(catalog, rescued, tmp_path):
    run, few = catalog.run(), {"sample": 3}
    bag = save_bag(catalog, "x", compose.of_neurons(catalog, [(0, 1, 2)]))
    [last] = catalog.sql("SELECT place, layer, neuron FROM neurons WHERE NOT has_grid ORDER BY ALL LIMIT 1")
    shared = {"subject": Subject(catalog, run), "progress": QUIET}
    spares = [
        rescued(work)[1]
        for work in (
            lambda: ablate(catalog, bag, **few, **shared),
            lambda: steer(catalog, bag, 3, **few, **shared),
            lambda: replay(catalog, bag, **few, **shared),
            lambda: study(catalog, "head-knockout", top=1, **few, **shared),
            lambda: record(catalog, [tuple(last.values())], **shared),
        )
    ]
    with pytest.raises(NeuroncatError, match="holds only results of run tiny"):
        merge(Catalog(tmp_path / "empty.duckdb"), spares[0])
    merge(catalog, *spares)
    found = [(row["kind"], row["bag"]) for row in experiments(catalog)]
    assert found == [("ablation", "x"), ("replay", "x"), ("steering", "x"), ("study", None)]
    assert catalog.grid(last["layer"], last["neuron"]).values.std() > 0


def test_an_overwrite_is_rescued_from_a_full_disk_and_says_what_went(
    catalog, rescued, command, model_folder, monkeypatch, tmp_path_factory
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("another disk")))
    save_bag(catalog, "x", compose.of_neurons(catalog, [(0, 1, 2)]))
    set_note(catalog, 1, 2, "odd")
    advice = rescued(
        lambda: ingest(model_folder, catalog, **SMALL, progress=QUIET),
        lambda path: path.parent == catalog.path.parent,
    )
    assert list(catalog.path.parent.iterdir()) == [catalog.path]
    assert "tiny, with 1 bag (x), 1 neuron note" in command(*advice)[1]
    save_bag(catalog, "since", compose.of_neurons(catalog, [(0, 1, 2)]))
    assert command(*advice)[0] == 0
    assert (catalog.run("tiny").prompts, bag_names(catalog)) == (16, ["since"])
    said = []
    monkeypatch.setattr(progress := Progress(), "say", said.append)
    ingest(model_folder, catalog, **SMALL, progress=progress)
    assert said[-1] == "Replaced run tiny, which had 1 bag (since)."


def test_what_cannot_work_is_refused_before_the_model_loads(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Source, "load", lambda _: pytest.fail("the model was loaded"))
    monkeypatch.setattr(Subject, "running", lambda _: pytest.fail("the model was loaded"))
    (tmp_path / "why?").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "gone" / "c.duckdb")
    for name, cause in (("why?/c.duckdb", "without a '\\?'"), ("link", "gone does not exist")):
        with pytest.raises(NeuroncatError, match=cause):
            ingest(model_folder, tmp_path / name, **SMALL)
    old = tmp_path / "old.duckdb"
    old.write_bytes(gzip.decompress((Path(__file__).parents[1] / "fixtures/format-1.duckdb.gz").read_bytes()))
    with pytest.raises(NeuroncatError, match="has no gradients"):
        study(Catalog(old), "errors")

    def without_locks(path, **_):
        raise duckdb.IOException(f'IO Error: Could not set lock on file "{path}": No locks available')

    with monkeypatch.context() as patch, pytest.raises(NeuroncatError, match="file system has no locks"):
        patch.setattr(duckdb, "connect", without_locks)
        ingest(model_folder, tmp_path / "c.duckdb", **SMALL)
    monkeypatch.setattr("os.access", lambda *_: False)
    with pytest.raises(NeuroncatError, match="permission denied"):
        set_note(Catalog(old), 0, 0, "read-only")


def test_a_link_to_a_catalog_that_is_not_there_yet_stays_a_link(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "c.duckdb")
    file.create(link)
    assert link.is_symlink() and Catalog(tmp_path / "c.duckdb").runs() == []
