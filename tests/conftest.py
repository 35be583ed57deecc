"""Imports wait until they are needed, since the process that hands the tests out needs none."""

import gc
import shutil

import pytest

# Each takes long enough to leave a worker running alone at the end, if it came late.
LONGEST = (
    "test_stand_in",
    "test_crashes",
    "test_cluster",
    "test_docs",
    "test_browser",
    "test_tasks",
    "test_running",
    "test_pipeline",
    "test_sweep",
)


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since tests often wait: for a browser, a cluster or the disk."""
    return (yield) + 1


def pytest_collection():
    gc.disable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in LONGEST)


def pytest_collection_finish():
    """What has been imported never dies, so spare the garbage collector from going through it."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def rules_are_listed_once():
    import shortcuts

    with shortcuts.listing_rules_once():
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    import tiny

    return tiny.save(tmp_path_factory.mktemp("modèle à moi"), tiny.model())


@pytest.fixture(scope="session")
def shared_catalog(tmp_path_factory, model_folder):
    """One run, named "tiny": a random Llama on addition 0-19, with grids for 12 of each layer's 48 neurons."""
    from neuroncat import Catalog
    from neuroncat.ingest import ingest
    from neuroncat.ingest.progress import QUIET

    path = tmp_path_factory.mktemp("catalog") / "shared.duckdb"
    ingest(
        model_folder,
        path,
        operands="0-19",
        template="spaced",
        top=12,
        name="tiny",
        device="cpu",
        progress=QUIET,
    )
    return Catalog(path)


@pytest.fixture
def catalog(shared_catalog, tmp_path):
    """A copy of the shared catalog that a test may change."""
    from neuroncat import Catalog

    return Catalog(shutil.copy(shared_catalog.path, tmp_path / "it's mine, é.duckdb"))


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command line in this process and gives (exit code, stdout, stderr)."""
    from neuroncat.app.cli import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["neuroncat", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run
