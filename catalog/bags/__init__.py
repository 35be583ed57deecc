"""Bags: named, saved sets of one run's neurons. `compose.py` makes them."""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import Connection

from neuroncat.catalog.errors import NeuroncatError, check_count, option
from neuroncat.catalog.neuron_notes import Notes, add_notes, notes_of
from neuroncat.catalog.store.grids import Grid
from neuroncat.catalog.store.literals import listed
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Row, Rows, one_line
from neuroncat.catalog.store.runs import Run, now
from neuroncat.catalog.tasks.task import Problems
from neuroncat.catalog.writer import check_name, experiments, insert, remove, remove_everywhere


class Neuron(NamedTuple):
    place: int
    layer: int
    neuron: int

    @classmethod
    def of(cls, given: Any) -> "Neuron":
        """From a (place, layer, neuron), or from an object that has those attributes."""
        return cls(*map(int, (given.place, given.layer, given.neuron) if hasattr(given, "place") else given))


Pair = tuple[int, int]


@dataclass(frozen=True)
class Bag:
    run: Run
    neurons: dict[Neuron, tuple[str, ...]]  # the most important first, with the labels that brought each in
    recipe: str
    target: str | None = None  # the prompts that it was made for, in words
    target_pairs: frozenset[Pair] = frozenset()  # and as (a, b): the words may be a stranger's, and never run
    name: str = ""
    note: str = field(default="", compare=False)
    edited_into: str | None = field(default=None, compare=False)  # if it is an edition: see `editing.py`
    neuron_notes: Notes = field(
        default_factory=dict, compare=False
    )  # from a file; saving adds them to the run

    def __repr__(self) -> str:
        return one_line(
            f"Bag {self.name or '(unsaved)'}: {len(self):,} {self.run.unit}s of {self.run.run}, {self.recipe}"
        )

    def __len__(self) -> int:
        return len(self.neurons)

    @property
    def heuristics(self) -> list[str]:
        return list(dict.fromkeys(text for texts in self.neurons.values() for text in texts))

    def same_as(self, other: "Bag") -> bool:
        """It has the same neurons in the same order, with the same labels, and is for the same prompts."""
        ours, theirs = (
            (bag.run.identity, list(bag.neurons.items()), bag.target, bag.target_pairs)
            for bag in (self, other)
        )
        return ours == theirs

    def narrowed(self, place: int | None, limit: int | None) -> "Bag":
        """Only one place's neurons, or only the first so many."""
        if limit is not None:
            check_count(limit, option("limit"))
        kept = [item for item in self.neurons.items() if place in (None, item[0].place)][:limit]
        recipe = recipe_of(self.recipe, place, limit)
        return replace(self, neurons=dict(kept), recipe=recipe, name="", edited_into=None)

    def check_fits(self, run: Run) -> None:
        """A bag applies to any run of a model with its shape: a fine-tune, or another checkpoint."""
        if run.dictionary_weights != self.run.dictionary_weights:
            raise NeuroncatError(
                f"bag {self.name!r} is of {self.run.units}, and run {run.run} of {run.units}"
            )
        if run.shape != self.run.shape:
            raise NeuroncatError(
                f"bag {self.name!r} is for {self.run.model}, with {self.run.layers} layers of"
                f" {self.run.neurons_per_layer} {self.run.unit}s; run {run.run} has {run.layers} of {run.neurons_per_layer}"
            )
        for place, layer, neuron in self.neurons:
            Catalog.check_place(run, place)
            Catalog.check_neuron(run, layer, neuron)


def recipe_of(how: str, place: int | None, limit: int | None) -> str:
    return how + ("" if place is None else f", place {place}") + ("" if limit is None else f", limit {limit}")


def check_bag_name(catalog: Catalog, name: str, overwrite: bool | None) -> None:
    """`overwrite` is None where there is no such option."""
    check_name(name, "bag")
    if "," in name:
        raise NeuroncatError("a bag's name cannot hold a comma, which separates the bags of a union")
    if name in bag_names(catalog, editions=True) and not overwrite:
        otherwise = "" if overwrite is None else f", or pass {option('overwrite')}"
        raise NeuroncatError(f"there is a bag named {name!r}: pick another name{otherwise}")


def save_bag(
    catalog: Catalog, name: str, bag: Bag, overwrite: bool = False, *, edited_into: str | None = None
) -> Bag:
    """With `overwrite`, a bag of this name gives way, and its results with it."""
    if not bag.neurons:
        raise NeuroncatError(f"bag {name!r} would be empty: no {bag.run.unit} comes from {bag.recipe}")
    bag = replace(bag, name=name, edited_into=edited_into)
    bag.check_fits(bag.run)
    about = {"recipe": bag.recipe, "target": bag.target, "note": bag.note or None, "edited_into": edited_into}
    with catalog.session(write=True) as connection:
        check_bag_name(catalog, name, overwrite)
        if overwrite and (results := _remove(catalog, name)):
            logging.getLogger("neuroncat").info("The old bag %r goes, with its results (%d).", name, results)
        shared = {"bag": name, "run": catalog.run(bag.run).run}
        insert(connection, "bags", [about | {"created": now()}], **shared)
        store_members(connection, bag)
        insert(connection, "bag_prompts", [{"a": a, "b": b} for a, b in sorted(bag.target_pairs)], **shared)
        members = {neuron[1:] for neuron in bag.neurons}
        add_notes(catalog, bag.run, {key: text for key, text in bag.neuron_notes.items() if key in members})
    return bag


def store_members(connection: Connection, bag: Bag) -> None:
    rows = [
        {**neuron._asdict(), "priority": priority, "heuristics": list(texts)}
        for priority, (neuron, texts) in enumerate(bag.neurons.items(), start=1)
    ]
    remove(connection, "bag_neurons", bag=bag.name)
    insert(connection, "bag_neurons", rows, bag=bag.name, run=bag.run.run)


def load_bag(catalog: Catalog, name: str) -> Bag:
    with catalog.session():
        found = catalog.sql("FROM bags WHERE bag = $bag", bag=name)
        if not found:
            raise NeuroncatError(
                f"there is no bag named {name!r}; there are: {', '.join(bag_names(catalog)) or 'none'}"
            )
        rows = catalog.sql("FROM bag_neurons WHERE bag = $bag ORDER BY priority", bag=name)
        pairs = catalog.arrays("SELECT a, b FROM bag_prompts WHERE bag = $bag", bag=name)
        return Bag(
            run=catalog.run(found[0]["run"]),
            neurons={
                Neuron(row["place"], row["layer"], row["neuron"]): tuple(row["heuristics"]) for row in rows
            },
            recipe=found[0]["recipe"],
            target=found[0]["target"],
            target_pairs=frozenset(zip(pairs["a"].tolist(), pairs["b"].tolist(), strict=True)),
            name=name,
            note=found[0]["note"] or "",
            edited_into=found[0]["edited_into"],
        )


def as_bag(catalog: Catalog, bag: str | Bag) -> Bag:
    return load_bag(catalog, bag) if isinstance(bag, str) else bag


def saved_bag(catalog: Catalog, bag: str | Bag) -> Bag:
    """Results are stored under a bag's name, so a bag given as an object must be the one saved under it."""
    if isinstance(bag, str):
        return load_bag(catalog, bag)
    catalog.run(bag.run)
    if bag.name not in bag_names(catalog, editions=True) or not bag.same_as(
        saved := load_bag(catalog, bag.name)
    ):
        raise NeuroncatError("this bag is not saved, or has changed since: save it, or load it again")
    return saved


def delete_bag(catalog: Catalog, name: str | Bag) -> None:
    """Remove a bag, its editions and their results."""
    with catalog.session(write=True):
        _remove(catalog, saved_bag(catalog, name).name)


def _remove(catalog: Catalog, name: str) -> int:
    """Returns how many results went with it."""
    with catalog.session(write=True) as connection:
        names = [row["bag"] for row in catalog.sql("FROM bags WHERE $bag IN (bag, edited_into)", bag=name)]
        results = sum(row["bag"] in names for row in experiments(catalog))
        for each in names:
            remove_everywhere(connection, bag=each)
    return results


def bag_names(catalog: Catalog, editions: bool = False) -> list[str]:
    return [row["bag"] for row in list_bags(catalog, editions)]


def list_bags(catalog: Catalog, editions: bool = False) -> Rows:
    """A row for each bag. `editions` adds the earlier forms of edited ones."""
    return catalog.sql(
        f"SELECT bag, run, neurons, recipe, note{', edited_into, created' * editions} FROM bags"
        " JOIN (SELECT bag, count(*) AS neurons FROM bag_neurons GROUP BY bag) USING (bag)"
        " WHERE $editions OR edited_into IS NULL ORDER BY created, bag",
        editions=editions,
    )


def neuron_rows(catalog: Catalog, run: Run, neurons: list[Neuron]) -> Rows:
    """These neurons' rows of `neurons`, in the order given."""
    catalog.check_kept(run, neurons)
    return catalog.sql(
        f"SELECT neurons.* FROM neurons JOIN {listed('place, layer, neuron', neurons)} USING (place, layer, neuron)"
        " WHERE run = $run ORDER BY position",
        run=run.run,
    )


def show_bag(catalog: Catalog, bag: str | Bag) -> Rows:
    bag = as_bag(catalog, bag)
    shown = ("place", "layer", "neuron", "contribution", "effect", "explained")
    rows = zip(neuron_rows(catalog, bag.run, list(bag.neurons)), bag.neurons.values(), strict=True)
    found = [{key: row[key] for key in shown} | {"heuristics": "; ".join(texts)} for row, texts in rows]
    return Rows(with_notes(catalog, bag, found))


def with_notes(catalog: Catalog, bag: Bag, rows: list[Row]) -> list[Row]:
    """A bag's rows with the column `note`, if any of its neurons has one."""
    notes = {**notes_of(catalog, bag.run), **bag.neuron_notes}
    texts = [notes.get((row["layer"], row["neuron"]), "") for row in rows]
    return [row | {"note": text} for row, text in zip(rows, texts, strict=True)] if any(texts) else rows


def matches(catalog: Catalog, bag: Bag, problems: Problems) -> np.ndarray:
    """For each problem, how many of the bag's labels call their neuron active on it."""
    members = zip(bag.neurons.values(), catalog.fits(bag.run, list(bag.neurons)), strict=True)
    sides = Counter(label.side for texts, fit in members for label in fit.labels if label.rule.sql in texts)
    return sum(
        (uses * label.active(problems) for label, uses in sides.items()),
        np.zeros(len(problems), dtype=np.int64),
    )


def coverage(catalog: Catalog, bag: str | Bag) -> Grid:
    """How many of the bag's labels call their neuron active on each prompt."""
    bag = as_bag(catalog, bag)
    problems = catalog.task(bag.run).problems()
    return Grid.of(problems, matches(catalog, bag, problems))


def applied_run(catalog: Catalog, bag: Bag, run: RunName) -> Run:
    """The run whose model, prompts and means a bag is used with: its own, unless another is named."""
    applied = catalog.run(bag.run if run is None else run)
    bag.check_fits(applied)
    return applied
