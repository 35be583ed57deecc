"""Reading a bag from our own JSON, or from a table with the columns layer and neuron."""

import logging
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from neuroncat.catalog.bags import Bag, Neuron, neuron_rows
from neuroncat.catalog.compose import of_neurons
from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.catalog.export import BAG_VERSION
from neuroncat.catalog.neuron_notes import checked
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import printable
from neuroncat.catalog.store.spreadsheets import SheetRow, read_json, read_sheet, read_text
from neuroncat.catalog.tasks.axes import MAX_OPERAND


def read_bag(catalog: Catalog, path: str | Path, run: RunName = None, place: int | None = None) -> Bag:
    """A bag goes to the run that it came from, unless one is named. `place` is for neurons that name none."""
    path = Path(path).expanduser()
    text = read_text(path)
    match read_json(path, text):
        case [{"version": _} | {"bag": dict()} as content]:
            try:
                bag = _from_json(catalog, path, content, run)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise NeuroncatError(
                    f"{path} is not a neuroncat bag ({type(error).__name__}: {error})"
                ) from error
            all_placed = True
        case _:
            rows = read_sheet(path, ("layer", "neuron"), text)
            bag = _from_table(catalog, path, rows, run, place or 0)
            all_placed = all(_filled(row, "place") for row in rows)
    if all_placed and place is not None and (others := {neuron.place for neuron in bag.neurons} - {place}):
        raise NeuroncatError(
            f"{path} gives each neuron's place, and has some at place {min(others)}: leave out {option('place')}"
        )
    return bag


def _from_table(catalog: Catalog, path: Path, rows: list[SheetRow], named: RunName, place: int) -> Bag:
    neurons = [
        Neuron(
            row.whole_number("place") if _filled(row, "place") else place,
            row.whole_number("layer"),
            row.whole_number("neuron"),
        )
        for row in rows
    ]
    runs = {_filled(row, "run") for row in rows} & {run.run for run in catalog.runs()}
    if len(runs) > 1:
        raise NeuroncatError(
            f"{path} lists neurons of several runs, {' and '.join(sorted(runs))}: keep one's"
        )
    bag = of_neurons(catalog, neurons, named or next(iter(runs), None), f"the file {path.name}")
    if _of_another_model(catalog, bag, dict(zip(neurons, rows, strict=True))):
        doubt = f"{path} seems to be of another model or task: its mean_activation is not that of run {bag.run.run}"
        if named is None:
            raise NeuroncatError(f"{doubt}. To use it there all the same, pass {option('run')}")
        logging.getLogger("neuroncat").warning("%s.", printable(doubt))
    # Our own CSV guards text that looks like a formula with an apostrophe.
    notes = (re.sub(r"^'(?=[=+@-])", "", _filled(row, "note")) for row in rows)
    return replace(
        bag, neuron_notes={key[1:]: checked(text) for key, text in zip(neurons, notes, strict=True) if text}
    )


def _filled(row: SheetRow, column: str) -> str:
    return row.cells.get(column, "").strip()


def _of_another_model(catalog: Catalog, bag: Bag, rows: dict[Neuron, SheetRow]) -> bool:
    """An exported table does not name its model, but has each neuron's mean, which a spreadsheet may have rounded."""
    differs = []
    for stored in neuron_rows(catalog, bag.run, list(rows)):
        with suppress(ValueError):
            cell = _filled(
                rows[Neuron(stored["place"], stored["layer"], stored["neuron"])], "mean_activation"
            )
            gap = abs(float(cell.replace(",", ".")) - stored["mean_activation"])
            differs.append(gap > 0.005 + 0.05 * stored["std_activation"])
    return 2 * sum(differs) > len(differs)


def _from_json(catalog: Catalog, path: Path, content: dict[str, Any], named: RunName) -> Bag:
    if content["version"] != BAG_VERSION:
        raise NeuroncatError(
            f"{path} has bag format {content['version']}, and this neuroncat reads {BAG_VERSION}"
        )
    made, about = content["run"], content["bag"]
    same = [run for run in catalog.runs() if run.identity == made["identity"]]
    run = same[0] if same and named is None else catalog.run(named)
    if run.dictionary_weights != made.get("dictionary_weights"):
        raise NeuroncatError(f"{path} is of other units than run {run.run}, which has {run.units}")
    if run.shape != (made["layers"], made["neurons_per_layer"]):
        raise NeuroncatError(
            f"{path} is for {content['model']}, with {made['layers']} layers of {made['neurons_per_layer']} {run.unit}s;"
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
