import numpy as np
import pytest
import torch

from neuroncat.catalog.heuristics import Residues
from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.ingest import fit_labels
from neuroncat.ingest.model.devices import CPU
from neuroncat.ingest.model.threads import map_pieces


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_workers_share_the_threads_and_give_them_back_after_an_error(threads):
    threads(4)
    assert map_pieces(lambda piece: (piece, torch.get_num_threads()), "ab", CPU) == [("a", 2), ("b", 2)]
    with pytest.raises(ZeroDivisionError):
        map_pieces(lambda piece: 1 / piece, [1, 0, 2], CPU)
    assert map_pieces(lambda _: torch.get_num_threads(), "a", CPU) == [4]


def test_labels_do_not_depend_on_the_number_of_workers(threads, monkeypatch):
    monkeypatch.setattr("neuroncat.ingest.labels.groups.neurons_at_once", lambda *_: 7)
    problems, rules = make_task("add", operands="0-19").problems(), [Residues("a", 5, (r,)) for r in range(5)]
    values = (problems.a[:, None] % 5 == np.arange(30) % 5) + np.random.default_rng(0).normal(
        0, 0.1, (400, 30)
    )
    found = []
    for count in (1, 3):
        threads(count)
        found.append(list(fit_labels(values, problems, rules).labels))
    assert found[0] == found[1]
    assert [row["heuristic"] for row in found[0] if row["turn"] == 1] == [rule.sql for rule in rules] * 6
