"""Each command and Python call that needs no model, on copies of some catalogs. It prints a Markdown table.

`sweep.py` has ingest, and `pages.py` the app. A command is a new process; a call comes after Python's imports.
"""

import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from invented_results import MEMBERS, add_results, repeat_runs

import neuroncat
from neuroncat.app.objects.bound_catalog import BoundCatalog
from neuroncat.app.objects.bound_run import BoundRun
from neuroncat.catalog.bags import designs
from neuroncat.catalog.browsing.browse import NeuronFilter, find_heuristics, find_neurons
from neuroncat.catalog.browsing.showcase import EXTRACTED, PUBLISHED
from neuroncat.catalog.merge import merge
from neuroncat.catalog.paper import paper_labels
from neuroncat.catalog.similar import clusters
from neuroncat.catalog.store.formats import ENDINGS
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.summary import summary
from neuroncat.catalog.writer import delete_run

QUERIES = {
    "SELECT 1": "SELECT 1",
    "the README's query": "SELECT layer, neuron, heuristic, explained FROM neuron_labels"
    " WHERE place = 0 AND family = 'modulo' ORDER BY explained DESC LIMIT 10",
    "heuristics that hold on a prompt": "SELECT count(*) FROM prompt_heuristics WHERE a = 6 AND b = 9",
    "a run's activations on a prompt": "FROM activations WHERE run = {run} AND a = 6 AND b = 9 AND place = 0"
    " ORDER BY value DESC LIMIT 9",
}
IMPORTS = "pandas", "tabulate", "sklearn.cluster", "neuroncat.app.figures", "neuroncat.app.publishing"
THREES, RANGES = "result % 10 = 3", "family = 'range'"
ROWS = 10_000  # printed in each format
SLOW = 3  # seconds; the command of a call that takes longer only adds its start, and is not timed


class Feature(NamedTuple):
    name: str
    call: Callable[[], object] | None
    command: str = ""


def reading(run: BoundRun, times: int, traced: str) -> Iterator[Feature]:
    catalog, on, shown = run.catalog, f"--run {run.run}", 10 * times
    for name, query in QUERIES.items():
        query = query.format(run=f"'{run.run}'")
        yield Feature(f"sql: {name}", partial(catalog.sql, query), f"sql {shlex.quote(query)}")
    for form in ENDINGS:
        query = f"SELECT layer, neuron, heuristic, explained, effect FROM neuron_labels LIMIT {ROWS * times}"
        call = partial(lambda query, form: getattr(catalog.sql(query), f"to_{form}")(), query, form)
        yield Feature(f"sql: rows as {form}", call, f"sql '{query}' -o rows{ENDINGS[form]}")
    yield Feature("run.sql", partial(run.sql, QUERIES["the README's query"]))
    yield Feature("runs", partial(neuroncat.open, catalog.path), "runs")
    yield Feature("summary", partial(summary, catalog, run), f"summary {on}")
    yield Feature("a run in a notebook, and its plot", lambda: (run._repr_html_(), run.plot()))
    yield Feature("heuristics", partial(run.heuristics, None, shown), f"heuristics --count {shown} {on}")
    yield Feature("important neurons", partial(run.important_neurons, shown))
    yield Feature("explain", lambda: run.explain("6 + 9").text(shown), f"explain 6+9 --count {shown} {on}")
    yield Feature(
        "stored traces", lambda: run.traces()[0].svg(), f"trace '{traced}' --place 0 --svg a.svg {on}"
    )
    yield Feature("stored studies", lambda: [(each.describe(), each.plots()) for each in run.studies()])
    wanted = NeuronFilter(run, search="mod 10")
    yield Feature("search neurons", partial(find_neurons, catalog, wanted, limit=24 * times))
    yield Feature("search heuristics", partial(find_heuristics, catalog, wanted))
    neuron = run.neuron(*run.sql("SELECT layer, neuron FROM grids WHERE place = 0 LIMIT 1")[0].values())
    at = f"{neuron.layer}:{neuron.neuron}"
    yield Feature("a neuron's labels", lambda: neuron.labels)
    yield Feature("a neuron's grid", lambda: neuron.grid)
    yield Feature("a neuron in a notebook, and its plot", lambda: (neuron._repr_html_(), neuron.plot()))
    yield Feature("similar", neuron.similar, f"similar {at} {on}")
    yield Feature("note", partial(neuron.set_note, "Timed."), f"note {at} Again. {on}")
    yield Feature("list the notes", None, f"note {on}")
    yield Feature("clusters", partial(clusters, catalog, 0, run, 0.5), f"clusters --below 0.5 {on}")
    *others, last = catalog
    yield Feature("compare", partial(catalog.compare, run, last), f"compare {run.run} {last}")
    if len(others) > 1:
        yield Feature("compare every run", partial(catalog.compare, *others, last))


def with_bags(run: BoundRun, times: int) -> Iterator[Feature]:
    """A call and its command edit different bags, each of which has an ablation."""
    catalog, size, on = neuroncat.open(run.catalog.path), MEMBERS * times, f"--run {run.run}"
    ours, theirs, read = (f"{run.run}-{number}" for number in range(3))
    bag, names = catalog.bag(read), (f"made-{number}" for number in count())
    (file := catalog.path.with_suffix(".json")).write_text(bag.export(), encoding="utf-8")

    def create(**how: Any) -> None:
        run.bag(limit=size, **how).save(next(names))

    for flag, key, text in (
        ("where", "where", RANGES),
        ("for", "matching", THREES),
        ("prompt", "prompt", "6+9"),
    ):
        command = f"bag create {flag} --{flag} {shlex.quote(text)} --limit {size} {on}"
        yield Feature(f"bag create --{flag}", partial(create, **{key: text}), command)
    union = f"bag create both --union {ours},{theirs}"
    yield Feature("bag create --union", lambda: (bag | catalog.bag(ours)).save("union"), union)
    yield Feature("bag import", partial(create, file=file), f"bag import imported {file} {on}")
    yield Feature("bag list", catalog.bags, "bag list")
    yield Feature("bag show", lambda: (bag.rows, bag.plot()), f"bag show {read}")
    yield Feature("the labels of each neuron of a bag", lambda: [neuron.labels for neuron in bag])
    for form in ("json", "csv", "hooks"):
        yield Feature(f"export as {form}", partial(bag.export, form), f"export {read} --format {form}")
    yield Feature("choose an ablation's controls", partial(designs.design, catalog, bag))
    _, layer, neuron = next(iter(bag.neurons))
    edits = {"remove": [(layer, neuron)], "add": [(layer, neuron)], "set_note": "Timed.", "rename": "ours"}
    commands = f"remove {theirs} {layer}:{neuron}", f"add {theirs} {layer}:{neuron}", f"note {theirs} Timed."
    for (method, given), command in zip(edits.items(), (*commands, f"rename {theirs} theirs"), strict=True):
        call = partial(lambda method, given: getattr(catalog.bag(ours), method)(given), method, given)
        yield Feature(f"bag {command.split()[0]}", call, f"bag {command}")
    yield Feature("bag delete", lambda: catalog.bag(f"{run.run}-3").delete(), f"bag delete {run.run}-4")


def whole_runs(run: BoundRun, times: int) -> Iterator[Feature]:
    folder, on = run.catalog.path.parent, f"--run {run.run}"
    top = PUBLISHED * times
    yield Feature("publish", partial(run.publish, folder / "site", top), f"publish pages --top {top} {on}")
    top = EXTRACTED * times
    yield Feature("extract", partial(run.extract, folder / "few", top), f"extract some --top {top} {on}")
    yield Feature("paper-labels", partial(paper_labels, run.catalog, 0, run), f"paper-labels {on}")
    yield Feature("delete", partial(delete_run, run.catalog, run.run))


def with_model(run: BoundRun) -> Iterator[Feature]:
    """In Python the model is loaded already."""
    model, bag = run.load(quiet=True), run.bag(matching=THREES).save("threes")
    model.explain("6 + 8")
    yield Feature("explain --live", partial(model.explain, "6 + 9"), f"explain 6+9 --live --run {run.run}")
    yield Feature("ablate", partial(model.ablate, bag))
    yield Feature("steer", partial(model.steer, bag, 3))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return round(time.perf_counter() - start, 2)


def timings(path: Path, times: int, only: str, commands: bool, model: bool) -> Iterator[tuple[str, Row]]:
    with tempfile.TemporaryDirectory() as folder:
        catalog = BoundCatalog(Path(folder) / "copy.duckdb")
        yield "merge", {"call": seconds(partial(merge, catalog, path))}
        run = catalog[next(run for run in catalog.runs() if run.operator == "add")]
        [traced, *_] = add_results(catalog, run, times)
        repeat_runs(catalog, times)
        groups = [reading(run, times, traced), with_bags(run, times), whole_runs(run, times)]
        if model and run.origin != "memory":
            groups.insert(2, with_model(run))
        for name, call, command in (each for group in groups for each in group if re.search(only, each.name)):
            row = {"call": seconds(call)} if call else {}
            if commands and command and row.get("call", 0) < SLOW:
                words = [sys.executable, "-m", "neuroncat", *shlex.split(command), "--db", str(catalog.path)]
                row["command"] = seconds(
                    partial(subprocess.run, words, check=True, capture_output=True, cwd=folder)
                )
            print(name, row, file=sys.stderr)
            yield name, row


def main(
    catalogs: list[Path],
    times: Annotated[
        int, typer.Option(help="Multiplies runs, bags, members, notes, traces, rows and --top.")
    ] = 1,
    only: Annotated[str, typer.Option(help="A regular expression for the features' names.")] = "",
    commands: bool = True,
    model: Annotated[bool, typer.Option(help="Also time a few features that run the model.")] = False,
) -> None:
    for module in IMPORTS:
        import_module(module)
    rows: dict[str, Row] = {}
    for path in catalogs:
        for name, found in timings(path, times, only, commands, model):
            rows.setdefault(name, {"seconds for": name}).update(
                {f"{path.stem}: {key}": x for key, x in found.items()}
            )
    print(Rows(rows.values()).to_markdown(), end="")


if __name__ == "__main__":
    typer.run(main)
