import shutil
from contextlib import ExitStack

import naive
import pytest
import tiny

from neuroncat import Catalog
from neuroncat.catalog.studies.plans import make_plans
from neuroncat.catalog.tasks.pairs import PairsFile
from neuroncat.ingest import Subject, ingest
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.studies.context import Context

PAIRS = """prompt,counterfactual,answer,counterfactual_answer,a,b
3 + 4 = ,5 + 4 = ,7,9,3,4
13 + 4 = ,11 + 9 = ,17,20,13,4
2 + 2 = ,2 + 6 = ,4,8,2,2
9 + 8 =,9 + 3 =, 17, 12,9,8
1 + 5 = ,12 + 15 = ,6,27,1,5
14 + 15 = ,4 + 1 = ,29,5,14,15
6 + 1 = ,6 + 7 = ,7,13,6,1
18 + 12 = ,10 + 11 = ,30,21,18,12
"""


@pytest.fixture(scope="session")
def adder():
    return naive.trained()


@pytest.fixture(scope="session")
def shared_adding(adder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adder")
    options = {"operands": "0-19", "template": "spaced", "top": 24, "device": "cpu", "progress": QUIET}
    ingest(tiny.save(folder / "model", adder), folder / "adding.duckdb", name="adder", **options)
    return Catalog(folder / "adding.duckdb")


@pytest.fixture
def adding(shared_adding, tmp_path):
    """A catalog that a test may change. Its one run is of `adder`."""
    return Catalog(shutil.copy(shared_adding.path, tmp_path / "adding.duckdb"))


@pytest.fixture
def pairs_file(tmp_path):
    """Some pairs differ in their prompts' length, and some in their answers'."""
    path = tmp_path / "sums.csv"
    path.write_text(PAIRS, encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def subject(shared_adding):
    return Subject(shared_adding, shared_adding.run(), device="cpu")


@pytest.fixture
def context(subject):
    """Makes the context of a study. Contexts made alike draw the same random numbers."""
    with ExitStack() as stack:

        def make(name, pairs=None, sample=8, **options):
            [plan] = make_plans(name, pairs is not None, sample=sample, **options)
            runner, read = stack.enter_context(subject.running()), pairs and PairsFile.read(pairs)
            return Context(runner, plan, None if pairs else subject, read, QUIET, {})

        yield make
