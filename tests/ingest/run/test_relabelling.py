"""A family stored after the ingest, against an ingest that had it from the start."""

import shutil

import planted
import pytest
import tiny

from neuroncat import Catalog, NeuroncatError
from neuroncat.catalog import compose
from neuroncat.catalog.bags import save_bag
from neuroncat.catalog.heuristics import Range, Residues
from neuroncat.catalog.heuristics.families import FAMILIES, Family
from neuroncat.ingest import Subject, ingest, replay, store_family
from neuroncat.ingest.progress import QUIET, Progress

CHECKERED = Range("a", 0, 4) & Residues("b", 4, (1, 2))
STRIPED = Residues("a", 4, (3,)) & Residues("b", 3, (0, 1))
NEURONS = [lambda a, b, _: 2 * (a <= 4 and b % 4 in (1, 2)), lambda a, b, _: a % 4 == 3 and b % 3 < 2]
SETTINGS = {"operands": "0-15", "template": "bare", "top": 48, "name": "tiny", "progress": QUIET}


class Listener(Progress):
    def say(self, message):
        self.heard = message


@pytest.fixture(scope="module", autouse=True)
def few_families():
    """Listing all the others' rules would take most of these tests' time."""
    every = FAMILIES[:]
    FAMILIES[:] = [family for family in every if family.name in ("range", "carry")]
    yield
    FAMILIES[:] = every


@pytest.fixture(scope="module")
def model():
    return planted.model(NEURONS, {0: 3})


@pytest.fixture(scope="module")
def ingested(tmp_path_factory, model):
    path = tmp_path_factory.mktemp("relabelling") / "before.duckdb"
    ingest(model, path, tokenizer=tiny.tokenizer(), **SETTINGS)
    return path


@pytest.fixture
def subject(ingested, tmp_path, model):
    catalog = Catalog(shutil.copy(ingested, tmp_path / "after.duckdb"))
    return Subject(catalog, catalog.run(), model, tiny.tokenizer())


def test_stored_labels_are_those_of_an_ingest_with_the_family(subject, model, tmp_path):
    catalog, others = subject.catalog, "FROM stored_labels WHERE place = 1 ORDER BY ALL"
    untouched = catalog.sql(others)
    fit = store_family(catalog, "mine", [CHECKERED], subject=subject, progress=QUIET)
    assert (fit.labels[0]["layer"], fit.labels[0]["neuron"], fit.labels[0]["heuristic"]) == (
        1,
        0,
        CHECKERED.sql,
    )
    assert catalog.sql(others) == untouched

    FAMILIES.append(Family("mine", lambda _: [CHECKERED], fine=True))
    try:
        ingest(model, tmp_path / "whole.duckdb", tokenizer=tiny.tokenizer(), **SETTINGS)
    finally:
        FAMILIES.pop()
    for query in (
        "FROM neuron_labels WHERE place = 0 ORDER BY layer, neuron, turn",
        "FROM neurons WHERE place = 0 AND layer = 1 AND neuron < 2 ORDER BY neuron",
        "FROM swapped_labels WHERE place = 0 AND layer = 1 AND neuron = 0",
        "FROM heuristic_contributions WHERE place = 0 AND family = 'mine'",
    ):
        rows = Catalog(tmp_path / "whole.duckdb").sql(query)
        assert rows and list(catalog.sql(query)) == [pytest.approx(row, abs=0.01) for row in rows]


def test_stored_labels_serve_bags_replay_and_sql_and_outlast_another_family(subject):
    catalog, listener = subject.catalog, Listener()
    save_bag(catalog, "old", compose.where(catalog, "layer = 1 AND neuron = 0 AND place = 0 AND is_primary"))
    replay(catalog, "old", sample=8, subject=subject, progress=QUIET)
    store_family(catalog, "mine", [CHECKERED], subject=subject, progress=listener)
    assert "make them again: old" in listener.heard and not catalog.sql("FROM replay_results")
    store_family(catalog, "another", [STRIPED, CHECKERED], subject=subject, progress=QUIET)

    families = catalog.arrays(
        "FROM neuron_labels WHERE place = 0 AND layer = 1 AND neuron < 2 ORDER BY neuron"
    )
    assert families["family"].tolist() == ["mine", "another"]
    holding = catalog.sql(
        "SELECT a, b FROM prompt_heuristics WHERE heuristic = $text ORDER BY ALL", text=CHECKERED.sql
    )
    assert [tuple(row.values()) for row in holding] == [
        (a, b) for a in range(5) for b in range(16) if b % 4 in (1, 2)
    ]
    bag = save_bag(catalog, "new", compose.where(catalog, "family = 'mine'"))
    assert (0, 1, 0) in bag.neurons
    assert replay(catalog, bag, sample=8, subject=subject, progress=QUIET)


@pytest.mark.parametrize(
    ("name", "message"), [("range", "built-in family"), ("mine", "in another family already")]
)
def test_what_is_built_in_stays_so(subject, name, message):
    with pytest.raises(NeuroncatError, match=message):
        store_family(subject.catalog, name, [Range("a", None, 4)], subject=subject, progress=QUIET)
