import pytest
import tiny

from neuroncat import Catalog
from neuroncat.ingest import ingest
from neuroncat.ingest.progress import QUIET


@pytest.fixture(scope="session")
def adder(tmp_path_factory):
    """A tiny model trained just enough to add, so that there is accuracy to lose; and its catalog's bytes."""
    folder, model = tmp_path_factory.mktemp("adder"), tiny.trained(operands=10, steps=250, batch=100)
    [run] = ingest(
        tiny.save(folder, model),
        folder / "c.duckdb",
        operands="0-9",
        template="bare",
        top=40,
        device="cpu",
        progress=QUIET,
    )
    assert run.accuracy > 0.9
    return model, (folder / "c.duckdb").read_bytes()


@pytest.fixture
def trained(adder, tmp_path):
    (tmp_path / "adder.duckdb").write_bytes(adder[1])
    return Catalog(tmp_path / "adder.duckdb")
