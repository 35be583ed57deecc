"""Kills writers at seeded moments, or starves them of disk, and checks what is left. Run by test_crashes.py.

It is a program of its own so that it can import everything and measure each run once, and fork a victim for each try.
"""

import gc
import os
import random
import resource
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import shortcuts

from neuroncat import Catalog, NeuroncatError
from neuroncat.catalog import compose
from neuroncat.catalog.bags import bag_names, load_bag, save_bag
from neuroncat.catalog.merge import merge
from neuroncat.catalog.store import file
from neuroncat.catalog.store.schema import tables_with
from neuroncat.ingest import ingest
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.run import ingestion


def in_child(work, kill=None, after=0.0, most_bytes=None):
    """Run `work` in a fork, and send it a signal some time after it first opens a catalog for writing.

    Returns its exit status and how long it lived from that moment.
    """
    hear, tell = os.pipe()
    if not (pid := os.fork()):
        connect, status = file.connect, 0
        file.connect = lambda path, write=False: (write and os.write(tell, b"!"), connect(path, write))[1]
        if most_bytes:
            resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
        try:
            work()
        except NeuroncatError:
            status = 1
        except BaseException:
            status = 2
            if not kill:
                traceback.print_exc()
        finally:
            os._exit(status)
    os.close(tell)
    os.read(hear, 1)
    start = time.monotonic()
    if kill:
        time.sleep(after)
        os.kill(pid, kill)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    os.close(hear)
    return status, time.monotonic() - start


def contents(catalog):
    """A hash of each table's rows for each run, and each bag whole."""
    with catalog.session():
        found = {("bag", name): list(load_bag(catalog, name).neurons.items()) for name in bag_names(catalog)}
        hashes = (
            f"SELECT '{table}' AS name, run, sum(hash(own)) AS hash"
            f" FROM (SELECT COLUMNS(name -> name != 'created') FROM {table}) AS own GROUP BY run"
            for table in set(tables_with("run")) - {"bags", "bag_neurons", "bag_prompts"}
        )
        for row in catalog.sql(" UNION ALL ".join(hashes)):
            found.setdefault(("run", row["run"]), {})[row["name"]] = row["hash"]
    return found


def on_disk(catalog):
    return [hash(path.read_bytes()) for path in (catalog.path, Path(f"{catalog.path}.wal")) if path.exists()]


def measure_each_task_once():
    """Then an ingest's time goes to writing, which is where a kill can do harm."""
    measure, measured = ingestion.measure, {}

    def remembering(runner, book, prompts, held_out, job, *more):
        if job.task.name not in measured:
            measured[job.task.name] = measure(runner, book, prompts, held_out, job, *more)
        return measured[job.task.name]

    ingestion.measure = remembering


def main(model, original, folder):
    start, other, victim = (Catalog(Path(folder) / name) for name in ("start", "other", "victim"))
    settings = {
        "ops": "sub,mul",
        "operands": "0-4",
        "template": "bare",
        "top": 40,
        "device": "cpu",
        "progress": QUIET,
    }
    shutil.copy(original, start.path)

    measure_each_task_once()
    save_bag(start, "earlier", compose.where(start, "true", limit=9))
    ingest(model, other.path, **settings)
    save_bag(other, "theirs", compose.of_neurons(other, [(0, 1, 2)], other.runs()[0]))
    before, everything = contents(start), compose.where(start, "true")

    def check(complete, finished):
        left = contents(victim)
        assert left.keys() >= (complete if finished else before).keys()
        assert all(value == complete[key] for key, value in left.items())

    def reset():
        Path(f"{victim.path}.wal").unlink(missing_ok=True)
        shutil.copy(start.path, victim.path)

    jobs = {
        "ingest": (10, lambda: ingest(model, victim.path, **settings)),
        "merge": (20, lambda: merge(victim, other.path)),
        "bag": (20, lambda: save_bag(victim, "new", everything, overwrite=True)),
    }
    gc.freeze()  # or a collection in a fork would copy all of memory
    seeded, outcomes = random.Random(0), Counter()
    for name, (tries, work) in jobs.items():
        reset()
        status, seconds = in_child(work)
        assert status == 0
        complete, recovered = contents(victim), set()
        kills = [
            {"kill": (signal.SIGKILL, signal.SIGINT)[turn % 2], "after": seeded.uniform(0, seconds)}
            for turn in range(tries)
        ]
        for fault in [*kills, {"most_bytes": 2000}, {"most_bytes": start.path.stat().st_size}]:
            reset()
            status, _ = in_child(work, **fault)
            assert "kill" in fault or status in (0, 1), (name, fault, "a full disk gave a traceback")
            outcomes["killed" if "kill" in fault else "starved"] += status != 0
            # The same bytes recover in the same way, and many faults leave the file as it was.
            if (state := (status == 0, *on_disk(victim))) not in recovered:
                recovered.add(state)
                print("recovering", name, fault, file=sys.stderr)
                check(complete, finished=status == 0)
                work()
                check(complete, finished=True)
    print(outcomes["killed"], outcomes["starved"])


if __name__ == "__main__":
    with shortcuts.listing_rules_once():
        main(*sys.argv[1:])
