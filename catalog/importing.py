"""Reading a bag from our own JSON, or from a CSV with the columns layer and neuron."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from neuroncat.catalog.bags import Bag, Neuron
from neuroncat.catalog.compose import of_neurons
from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.catalog.export import BAG_VERSION
from neuroncat.catalog.neuron_notes import checked
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.spreadsheets import read_sheet, read_text
from neuroncat.catalog.tasks.axes import MAX_OPERAND


def read_bag(catalog: Catalog, path: str | Path, run: RunName = None, place: int = 0) -> Bag:
    """`place` is for a CSV with no such column. A JSON bag goes to the run that it came from, unless one is named."""
    path = Path(path).expanduser()
    text = read_text(path)
    if text.lstrip().startswith("{"):
        try:
            return _from_json(catalog, path, json.loads(text), run)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise NeuroncatError(
                f"{path} is not a neuroncat bag ({type(error).__name__}: {error})"
            ) from error
    neurons = [
        (
            row.whole_number("place") if row.cells.get("place", "").strip() else place,
            row.whole_number("layer"),
            row.whole_number("neuron"),
        )
        for row in read_sheet(path, ("layer", "neuron"))
    ]
    return of_neurons(catalog, neurons, run, f"the file {path.name}")


def _from_json(catalog: Catalog, path: Path, content: dict[str, Any], named: RunName) -> Bag:
    if content["version"] != BAG_VERSION:
        raise NeuroncatError(
            f"{path} has bag format {content['version']}, and this neuroncat reads {BAG_VERSION}"
        )
    made, about = content["run"], content["bag"]
    same = [run for run in catalog.runs() if run.identity == made["identity"]]
    run = same[0] if same and named is None else catalog.run(named)
    if run.shape != (made["layers"], made["neurons_per_layer"]):
        raise NeuroncatError(
            f"{path} is for {content['model']}, with {made['layers']} layers of {made['neurons_per_layer']} neurons;"
            f" run {run.run} has {run.layers} of {run.neurons_per_layer}"
        )
    if named is None and (run.weights, run.operator) != (made["weights"], made["operator"]):
        raise NeuroncatError(
            f"{path} was made from other weights or another operator than run {run.run}:"
            f" to use it there, pass {option('run')}"
        )
    neurons = {
        Neuron(*(_whole(row[key]) for key in Neuron._fields)): tuple(map(str, row["heuristics"]))
        for row in content["neurons"]
    }
    bag = of_neurons(catalog, neurons, run, str(about["recipe"]))
    notes = {
        (row["layer"], row["neuron"]): checked(str(row["note"]))
        for row in content["neurons"]
        if row.get("note")
    }
    bag = replace(bag, note=checked(str(about.get("note") or "")), neuron_notes=notes)
    if run in same:  # elsewhere the neurons take the labels that they have there
        bag = replace(bag, neurons=neurons)
    same_range = all(getattr(run, key) == made[key] for key in ("operator", "operand_lo", "operand_hi"))
    # A bag of 0.2.0 names no task: there, the operator and the range were all of it.
    if about["target"] is not None and same_range and made.get("task") in (None, catalog.task(run).identity):
        pairs = frozenset((_whole(a), _whole(b)) for a, b in about["target_pairs"])
        bag = replace(bag, target=str(about["target"]), target_pairs=pairs)
    return bag


def _whole(value: object) -> int:
    if type(value) is not int or abs(value) > MAX_OPERAND:
        raise ValueError(f"{value!r} is not a whole number of up to 9 digits")
    return value
