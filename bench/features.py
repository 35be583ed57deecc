"""Each command and Python call, on copies of some catalogs, beside the cheapest of its kind.

Those that run a model are timed where the catalog names one. `sweep.py` has ingest and `pages.py` the app.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import typer

from neuroncat import Catalog, ingest
from neuroncat.catalog import bags, compose, similar
from neuroncat.catalog.bags import designs
from neuroncat.catalog.compare import compare
from neuroncat.catalog.explain import explain
from neuroncat.catalog.export import export
from neuroncat.catalog.importing import read_bag
from neuroncat.catalog.merge import merge
from neuroncat.catalog.paper import paper_labels
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.summary import summary
from neuroncat.catalog.writer import delete_run
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.studies import study

Features = dict[str, tuple[Callable[[], object], list[str]]]  # a Python call, and its command if it has one
QUERIES = {
    "SELECT 1": "SELECT 1",
    "units-digit labels": "SELECT layer, neuron, heuristic, explained FROM neuron_labels"
    " WHERE place = 0 AND family = 'modulo' ORDER BY explained DESC LIMIT 10",
    "labels matching a prompt": "SELECT count(*) FROM prompt_heuristics WHERE a = 6 AND b = 9",
    "activations on a prompt": "FROM activations WHERE a = 6 AND b = 9 AND place = 0 ORDER BY value DESC LIMIT 9",
}
THREES = "result % 10 = 3"
SLOW = 3  # seconds; what takes longer is timed once


def timed(work: Callable[[], object], tries: int = 2) -> float:
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    return seconds if tries == 1 or seconds > SLOW else min(seconds, timed(work, tries - 1))


def reading(catalog: Catalog, run: str) -> Features:
    """The first does nothing, and is the yardstick."""
    query = "SELECT layer, neuron FROM grids WHERE run = $run AND place = 0 LIMIT 1"
    layer, neuron = catalog.sql(query, run=run)[0].values()
    on, other = ["--run", run], catalog.runs()[-1].run
    return {name: (partial(catalog.sql, query), ["sql", query]) for name, query in QUERIES.items()} | {
        "runs": (catalog.runs, ["runs"]),
        "summary": (partial(summary, catalog, run), ["summary", *on]),
        "one grid": (partial(catalog.grid, layer, neuron, 0, run), []),
        "explain": (lambda: explain(catalog, "6 + 9", run).rows(catalog), ["explain", "6 + 9", *on]),
        "similar": (
            partial(similar.similar, catalog, layer, neuron, 0, run),
            ["similar", f"{layer}:{neuron}", *on],
        ),
        "clusters": (partial(similar.clusters, catalog, 0, run, 0.5), ["clusters", "--below", "0.5", *on]),
        "compare": (partial(compare, catalog, [run, other]), ["compare", run, other]),
        "paper-labels": (partial(paper_labels, catalog, 0, run), []),
    }


def with_bags(catalog: Catalog, run: str) -> Features:
    bag = bags.save_bag(catalog, "timed", compose.for_prompts(catalog, THREES, run), overwrite=True)
    (file := catalog.path.with_suffix(".json")).write_text(export(catalog, bag), encoding="utf-8")
    made = ["made", "--overwrite", "--run", run]
    return {
        "bag --where": (
            partial(compose.where, catalog, "family = 'range'", run, limit=99),
            ["bag", "create", *made, "--where", "family = 'range'", "--limit", "99"],
        ),
        "bag --for": (
            partial(compose.for_prompts, catalog, THREES, run),
            ["bag", "create", *made, "--for", THREES],
        ),
        "bag --prompt": (
            partial(compose.for_prompt, catalog, "6+9", run),
            ["bag", "create", *made, "--prompt", "6+9"],
        ),
        "bag import": (partial(read_bag, catalog, file), ["bag", "import", *made, str(file)]),
        "bag list": (partial(bags.list_bags, catalog), ["bag", "list"]),
        "bag show": (
            lambda: (bags.show_bag(catalog, bag), bags.coverage(catalog, bag)),
            ["bag", "show", "timed"],
        ),
        "export": (partial(export, catalog, bag, "hooks"), ["export", "timed", "--format", "hooks"]),
        "choose controls": (partial(designs.design, catalog, bag), []),
    }


def with_model(catalog: Catalog, run: str) -> Features:
    """In Python the model is loaded already."""
    if catalog.run(run).origin == "memory":
        return {}
    subject = ingest.Subject(catalog, catalog.run(run))
    live = partial(ingest.explain, catalog, "6 + 9", run, live=True, subject=subject)
    live()
    lent = {"subject": subject, "progress": QUIET}
    return {
        "explain --live": (live, ["explain", "6 + 9", "--live", "--run", run]),
        "ablate": (partial(ingest.ablate, catalog, "timed", **lent), ["ablate", "timed"]),
        "steer": (partial(ingest.steer, catalog, "timed", 3, **lent), ["steer", "timed", "--to", "3"]),
        "study failures": (partial(study, catalog, "failures", run, sample=16, overwrite=True, **lent), []),
    }


def main(catalogs: list[Path]) -> None:
    for path in catalogs:
        with tempfile.TemporaryDirectory() as folder:
            catalog, rows = (
                Catalog(shutil.copy(path, folder)),
                Rows(columns=("feature", "Python", "command", "ratio")),
            )
            run = next(run for run in catalog.runs() if run.operator == "add").run
            for features in (reading, with_bags, with_model):
                for name, (call, arguments) in features(catalog, run).items():
                    command = [sys.executable, "-m", "neuroncat", *arguments, "--db", str(catalog.path)]
                    rows.append({"feature": name, "Python": timed(call)})
                    if arguments:
                        rows[-1]["command"] = timed(
                            partial(subprocess.run, command, check=True, capture_output=True)
                        )
                        rows[-1]["ratio"] = rows[-1]["command"] / rows[0]["command"]
            merged = Catalog(Path(folder) / "merged")
            rows.append({"feature": "merge", "Python": timed(partial(merge, merged, path), 1)})
            size = merged.path.stat().st_size / 1e6
            rows.append({"feature": "delete", "Python": timed(partial(delete_run, merged, run), 1)})
        print(f"{path} ({size:,.0f} MB), seconds:\n{rows.to_table()}", flush=True)


if __name__ == "__main__":
    typer.run(main)
