import shutil
from contextlib import contextmanager

import pytest

from neuroncat import Catalog
from neuroncat.catalog.store.schema import tables_with
from neuroncat.ingest import ingest
from neuroncat.ingest.progress import Progress
from neuroncat.ingest.run import checkpoints

SETTINGS = {"operands": "0-9", "template": "bare", "top": 4, "device": "cpu", "name": "run"}


class Watched(Progress):
    """Ends the sweep as a kill would, once so many prompts are done."""

    def __init__(self, limit=float("inf")):
        self.left, self.said = limit, ""

    def say(self, message):
        self.said += message

    @contextmanager
    def step(self, label, total):
        def advance(done):
            self.left -= done * (label == "Sweeping the grid")
            if self.left <= 0:
                raise KeyboardInterrupt

        yield advance


def hashes(path):
    each = (
        f"SELECT '{name}' AS name, sum(hash(own)) FROM (SELECT COLUMNS(x -> x != 'created') FROM {name}) AS own"
        for name in tables_with("run")
    )
    return Catalog(path).sql(" UNION ALL ".join(each) + " ORDER BY name")


@pytest.fixture
def run(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "LEAST_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "TIME_SHARE", 1e9)
    monkeypatch.setattr(checkpoints, "PIECE", 20_000)

    def attempt(name, limit=float("inf"), tokens=64, **changes):
        monkeypatch.setattr("neuroncat.ingest.model.devices.batch_tokens", lambda _: tokens)
        try:
            ingest(model_folder, tmp_path / name, **SETTINGS | changes, progress=(heard := Watched(limit)))
        except KeyboardInterrupt:
            assert limit < 100
        return heard.said

    return attempt


def test_a_sweep_resumes_and_gives_the_same_catalog(run, tmp_path, monkeypatch):
    assert "Resuming" not in run("resumed", limit=30)
    assert "Resuming" in run("resumed", limit=70)
    [left] = tmp_path.iterdir()
    kept = left.read_bytes()
    assert "Resuming" not in run("other", limit=1, seed=1)
    next(path for path in tmp_path.iterdir() if path != left).unlink()
    assert "Resuming" in run("resumed")
    assert [path.name for path in tmp_path.iterdir()] == ["resumed"]

    left.write_bytes(kept[:999] + bytes(999) + kept[1998:])
    assert "is damaged" in run("whole")
    assert hashes(tmp_path / "resumed") == hashes(tmp_path / "whole")

    # With other batches, some of which are partly done; and with no room for another checkpoint.
    left.write_bytes(kept)
    usage = shutil.disk_usage(tmp_path)
    free = iter([usage, usage._replace(free=0)])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: next(free))
    said = run("smaller", tokens=45)
    assert "Resuming" in said and "no more checkpoints" in said
    query = "SELECT mean_activation, std_activation, direct_logit FROM neurons ORDER BY place, layer, neuron"
    whole, smaller = (Catalog(tmp_path / name).frame(query).to_numpy() for name in ("whole", "smaller"))
    assert smaller == pytest.approx(whole, abs=1e-4)
