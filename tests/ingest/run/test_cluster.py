import os
import signal
import threading
import time

import psutil
import pytest

from neuroncat import Catalog, NeuroncatError
from neuroncat.catalog.store.schema import tables_with
from neuroncat.ingest import ingest
from neuroncat.ingest.progress import QUIET

SETTINGS = {
    "ops": "add,sub,mul",
    "operands": "0-14",
    "template": "bare",
    "top": 4,
    "device": "cpu",
    "progress": QUIET,
}


@pytest.fixture
def cluster(monkeypatch, tmp_path_factory, request):
    """A real Ray cluster on loopback, which reports to nobody. A GPU in it is only a count that Ray keeps."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # Without this file, Ray asks cloud metadata servers where it runs, even with statistics off.
    home = (
        tmp_path_factory.getbasetemp()
    )  # one for all clusters: a later one looks there for the first one's token
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    monkeypatch.setenv("HOME", str(home))
    import ray

    options = {
        "num_cpus": 1,
        "num_gpus": getattr(request, "param", 0),
        "include_dashboard": False,
        "object_store_memory": 2**28,
    }
    with ray.init("local", _node_ip_address="127.0.0.1", log_to_driver=False, **options) as started:
        yield started.address_info["gcs_address"]


def kill_a_busy_worker(killed):
    for _ in range(2000):
        for process in psutil.Process().children(recursive=True):
            try:
                if "ray::_make" in "".join(process.cmdline()):
                    os.kill(process.pid, signal.SIGKILL)
                    return killed.append(process.pid)
            except psutil.Error:
                continue
        time.sleep(0.05)


def test_a_cluster_that_loses_a_worker_gives_the_one_process_catalog(cluster, model_folder, tmp_path):
    spread, alone, killed = Catalog(tmp_path / "spread.duckdb"), Catalog(tmp_path / "alone.duckdb"), []
    threading.Thread(target=kill_a_busy_worker, args=(killed,), daemon=True).start()
    runs = ingest(model_folder, spread.path, ray=cluster, **SETTINGS)
    ingest(model_folder, alone.path, **SETTINGS)
    assert killed
    queries = [
        f"SELECT COLUMNS(name -> name != 'created') FROM {table} ORDER BY ALL" for table in tables_with("run")
    ]
    with spread.session(), alone.session():
        tables = [(spread.sql(query), alone.sql(query)) for query in queries]
    for both in tables:
        for ours, theirs in zip(*both, strict=True):
            # Another number of threads adds in another order.
            assert {
                key: pytest.approx(value, abs=1e-4) if isinstance(value, float | list) else value
                for key, value in ours.items()
            } == theirs
    assert ingest(model_folder, spread.path, ray=cluster, **SETTINGS) == runs
    with pytest.raises(NeuroncatError, match=r"3 of 3 runs failed.*has no config\.json"):
        ingest(tmp_path, spread.path, ray=cluster, **SETTINGS)


@pytest.mark.parametrize("cluster", [1], indirect=True)
def test_each_run_on_a_gpu_gets_a_new_process(cluster, tmp_path, monkeypatch):
    def note_the_process(*_, **__):
        (tmp_path / f"{os.getpid()}.pid").touch()
        raise NeuroncatError("no model")

    monkeypatch.setattr("neuroncat.ingest.run.pipeline.find_model", note_the_process)
    with pytest.raises(NeuroncatError, match=r"2 of 2 runs failed.*no model"):
        ingest("any", tmp_path / "c.duckdb", ops="add,sub", ray=cluster, progress=QUIET)
    assert len(list(tmp_path.glob("*.pid"))) == 2
