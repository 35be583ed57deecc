"""Finding neurons and heuristics by filter and by search, a page at a time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
from sqlalchemy import ColumnElement, Select, and_, column, func, literal, or_, select, table, true, tuple_
from sqlalchemy.types import Boolean, Float, Integer, String

from neuroncat.catalog import asking, compose
from neuroncat.catalog.bags import Bag, Neuron, recipe_of
from neuroncat.catalog.errors import NeuroncatError, check_count
from neuroncat.catalog.heuristics.vocabulary import PLAIN_VARIABLES
from neuroncat.catalog.store.grids import Grid
from neuroncat.catalog.store.literals import as_text, listed
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.tasks.task import Problems, Task

LAYER, NEURON, HEURISTIC = column("layer", Integer), column("neuron", Integer), column("heuristic", String)
TURN = column("turn", Integer)
Condition = ColumnElement[bool]
# Each order's key, largest first.
ORDERS = {
    "contribution": "contribution",
    "effect": "effect",
    "strength": "strength",
    "explained": "explained",
    "direct logit": "direct_logit",
    "position": "[-layer, -neuron]",
}


@dataclass(frozen=True)
class NeuronFilter:
    """Which of a place's neurons to list. One label must meet all that is asked of labels."""

    run: Run
    place: int = 0
    layers: tuple[int, int] | None = None
    families: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    strength: float = 0  # the least variance that the label explains alone
    primary: bool = False
    with_grid: bool = False
    heuristic: str | None = None
    search: str = ""
    echoes: bool = False  # only echoes, in place of every other label
    task: Task | None = None  # the run's, which a search needs, since it may name a problem

    def rows(self, name: str, *columns: Any) -> Select[Any]:
        """From a table, the rows of this run and place."""
        return select(*columns).select_from(table(name)).where(self._of_run, column("place") == self.place)

    @property
    def _of_run(self) -> Condition:
        return column("run") == self.run.run

    @property
    def on_neurons(self) -> list[Condition]:
        """Conditions that suit both `neurons` and `neuron_labels`."""
        conditions = _neuron_search(self.search)
        if self.layers and self.layers != (0, self.run.layers - 1):
            conditions.append(LAYER.between(*self.layers))
        if self.with_grid:
            conditions.append(tuple_(LAYER, NEURON).in_(self.rows("grids", LAYER, NEURON)))
        return conditions

    @property
    def on_heuristics(self) -> list[Condition]:
        """Conditions that suit both `heuristics` and `neuron_labels`."""
        lists = {"family": self.families, "variable": self.variables}
        conditions: list[Condition] = [column(name).in_(values) for name, values in lists.items() if values]
        if self.heuristic is not None:
            conditions.append(HEURISTIC == self.heuristic)  # noqa: SIM300
        if self.search.strip() and not _neuron_search(self.search) and not self._prompt:
            conditions.append(_heuristic_search(self.search))
        return conditions

    @property
    def on_fit(self) -> list[Condition]:
        """Conditions that suit both `stored_labels` and `neuron_labels`."""
        wanted = column("explained", Float) >= self.strength, TURN == 1, column("is_echo", Boolean)
        conditions = list(compress(wanted, (self.strength, self.primary, self.echoes)))
        if problem := self._prompt:
            here = self._of_run, column("a") == int(problem.a[0]), column("b") == int(problem.b[0])
            holding = select(HEURISTIC).select_from(table("prompt_heuristics")).where(*here)
            conditions.append(HEURISTIC.in_(holding).self_group() == column("active_inside"))
        return conditions

    @property
    def asks_for_labels(self) -> bool:
        return bool(self.on_heuristics or self.on_fit)

    @property
    def condition(self) -> str:
        """The filter as a condition on `neuron_labels`, which is a bag's recipe."""
        return as_text(and_(true(), *self.on_heuristics, *self.on_fit, *self.on_neurons))

    def labels(self, *columns: Any) -> Select[Any]:
        """The matching rows of `stored_labels`. The view `neuron_labels` would join a million to their heuristics."""
        found = self.rows("stored_labels", *columns).where(
            *self.on_fit, *self.on_neurons, column("is_echo") == self.echoes
        )
        if conditions := self.on_heuristics:
            rules = select(HEURISTIC).select_from(table("heuristics")).where(self._of_run, *conditions)
            found = found.where(HEURISTIC.in_(rules))
        return found

    @property
    def _prompt(self) -> Problems | None:
        """The problem that the search names, if it does."""
        if not self.search.strip():
            return None
        assert self.task, "a search needs the run's task"
        text, run = re.sub(r"=\s*-?\w+\s*$", "", self.search), self.run
        if not (pair := asking.read_pair(self.task, text)):
            if operator := asking.operator_in(text):
                raise NeuroncatError(f"run {run.run} is of {run.operator}, not of {operator}")
            return None
        if not asking.in_grid(problem := Problems(self.task, np.array(pair[:1]), np.array(pair[1:]))):
            raise asking.outside(self.search, run, self.task)
        return problem


def find_neurons(
    catalog: Catalog, wanted: NeuronFilter, order: str = "contribution", limit: int = 24, offset: int = 0
) -> tuple[Rows, int]:
    """A page of the matching neurons, each with its first matching label, and how many match in all.

    A neuron's contribution is that of its matching labels.
    """
    if order not in ORDERS:
        raise NeuroncatError(f"unknown order {order!r}: choose from {', '.join(ORDERS)}")
    neurons = wanted.rows(
        "stored_neurons", LAYER, NEURON, *map(column, ("effect", "explained", "direct_logit"))
    )
    first = func.min(TURN).label("turn"), func.arg_min(column("explained"), TURN).label("strength")
    carried = func.sum(column("contribution", Float)).label("contribution")
    hits = wanted.labels(LAYER, NEURON, carried, *first).group_by(LAYER, NEURON)
    join = "JOIN" if wanted.asks_for_labels else "LEFT JOIN"
    by_key = "key DESC NULLS LAST, turn IS NULL, effect DESC, layer, neuron"
    with catalog.session():
        page = catalog.sql(
            f"WITH found AS MATERIALIZED (SELECT layer, neuron, turn, effect, contribution, {ORDERS[order]} AS key"
            f" FROM ({as_text(neurons.where(*wanted.on_neurons))}) {join} ({as_text(hits)}) USING (layer, neuron))"
            " SELECT total, layer, neuron, turn, contribution FROM (SELECT count(*) AS total FROM found) LEFT JOIN"
            f" (FROM found ORDER BY {by_key} LIMIT $limit OFFSET $offset) ON true ORDER BY {by_key}",
            limit=limit,
            offset=offset,
        )
        found = [row for row in page if row["layer"] is not None]
        members = [Neuron(wanted.place, row["layer"], row["neuron"]) for row in found]
        rows = describe(catalog, wanted.run, members, [row["turn"] or 1 for row in found])
    for row, hit in zip(rows, found, strict=True):
        row["contribution"] = hit["contribution"]
    return rows, page[0]["total"]


def describe(
    catalog: Catalog, run: Run, neurons: Sequence[Neuron], turns: Sequence[int] | None = None
) -> Rows:
    """These neurons in order, each with one label: the primary, or that of its turn."""
    wanted = [(*neuron, turn) for neuron, turn in zip(neurons, turns or [1] * len(neurons), strict=True)]
    return catalog.sql(
        f"""
        WITH wanted AS {listed("place, layer, neuron, turn", wanted)}, labels AS (
            FROM stored_labels SEMI JOIN wanted USING (place, layer, neuron, turn)
            WHERE run = $run AND list_contains($neurons::INT[], neuron)
        )
        SELECT place, layer, neuron, polarity, description, heuristic, family, labels.explained AS strength,
            stored.explained, stored.contribution, stored.effect, stored.rank, direct_logit, has_grid, is_echo
        FROM wanted JOIN (FROM stored_neurons WHERE run = $run AND list_contains($neurons::INT[], neuron)) AS stored
        USING (place, layer, neuron)
        LEFT JOIN labels USING (place, layer, neuron, turn)
        LEFT JOIN (FROM heuristics WHERE run = $run) USING (heuristic) ORDER BY position
        """,
        run=run.run,
        neurons=[neuron.neuron for neuron in neurons],
    )


def describe_members(catalog: Catalog, bag: Bag, neurons: Sequence[Neuron]) -> Rows:
    """Some of a bag's neurons, each with the first label that brought it in."""
    rows = catalog.sql(
        f"SELECT place, layer, neuron, turn FROM stored_labels JOIN {listed('place, layer, neuron', neurons)}"
        " USING (place, layer, neuron) WHERE run = $run AND heuristic = ($texts::VARCHAR[])[position + 1]",
        run=bag.run.run,
        texts=[next(iter(bag.neurons[neuron]), "") for neuron in neurons],
    )
    turns = dict(zip(neurons_in(rows), (row["turn"] for row in rows), strict=True))
    return describe(catalog, bag.run, neurons, [turns.get(neuron, 1) for neuron in neurons])


def grids_of(catalog: Catalog, run: Run, neurons: Sequence[Neuron]) -> dict[Neuron, Grid]:
    """The stored grids among these neurons."""
    grids = {}
    for place in {neuron.place for neuron in neurons}:
        stack = catalog.grids(place, run, [neuron[1:] for neuron in neurons if neuron.place == place])
        for layer, neuron, values in zip(
            stack.layer.tolist(), stack.neuron.tolist(), stack.values, strict=True
        ):
            grids[Neuron(place, layer, neuron)] = Grid.of(stack.problems, values)
    return grids


def bag_of(catalog: Catalog, wanted: NeuronFilter, limit: int) -> Bag:
    """The matching neurons with the largest contributions."""
    check_count(limit, "the limit")
    if wanted.asks_for_labels:
        return compose.where(catalog, wanted.condition, wanted.run, wanted.place, limit)
    rows, _ = find_neurons(catalog, wanted, limit=limit)  # a condition on labels would lose the unlabelled
    recipe = recipe_of(f"neurons where {wanted.condition}", wanted.place, limit)
    return compose.of_neurons(catalog, neurons_in(rows), wanted.run, recipe)


def extended(bag: Bag, more: Bag) -> Bag:
    """A union in which the bag keeps its order, and the prompts that it was made for."""
    union = compose.combine("union", [bag, more]).neurons
    if len(union) == len(bag):
        raise NeuroncatError(f"bag {bag.name!r} already has these neurons")
    neurons = {neuron: union[neuron] for neuron in (*bag.neurons, *more.neurons)}
    return replace(bag, neurons=neurons, recipe=f"{bag.recipe}; plus {more.recipe}")


def neurons_in(rows: Sequence[Row]) -> list[Neuron]:
    return [Neuron(row["place"], row["layer"], row["neuron"]) for row in rows]


def find_heuristics(catalog: Catalog, wanted: NeuronFilter) -> Rows:
    """The heuristics of the matching labels, first those that carry the most lead.

    Nearly equal rules share a line, as in `heuristic_contributions`, under the matching one that carries most.
    A measurement is of a whole line, so a line that the filter cuts has none.
    """
    figures = {
        "labels": func.count(),
        "best": func.max(column("explained")),
        "contribution": func.sum(column("contribution")),
    }
    counted = wanted.labels(HEURISTIC, *(value.label(name) for name, value in figures.items()))
    return catalog.sql(
        f"""
        WITH lines AS (
            SELECT coalesce(leader, heuristic) AS line, count(*) AS rules, sum(labels)::BIGINT AS labels,
                first(heuristic ORDER BY leader IS NOT NULL, contribution DESC NULLS LAST, heuristic) AS heuristic,
                max(best) AS best, sum(contribution) AS contribution
            FROM ({as_text(counted.group_by(HEURISTIC))})
            LEFT JOIN (FROM heuristic_leaders WHERE run = $run AND place = $place AND NOT $echoes) USING (heuristic)
            GROUP BY 1
        ), whole AS (
            SELECT heuristic AS line, labels, measured, low, high, control FROM heuristic_contributions
            WHERE run = $run AND place = $place AND NOT $echoes
        )
        SELECT description, heuristic, family, variable, prompts, rules, labels, best, contribution,
            measured, low, high, control
        FROM lines LEFT JOIN whole USING (line, labels) JOIN (FROM heuristics WHERE run = $run) USING (heuristic)
        ORDER BY contribution DESC NULLS LAST, labels DESC, heuristic
        """,
        run=wanted.run.run,
        place=wanted.place,
        echoes=wanted.echoes,
    )


def vocabulary(catalog: Catalog, run: Run) -> tuple[list[str], list[str]]:
    """The families and the variables of a run's heuristics."""
    rows = catalog.sql("SELECT DISTINCT family, variable FROM heuristics WHERE run = $run", run=run.run)
    return sorted({row["family"] for row in rows}), sorted({row["variable"] for row in rows})


def _neuron_search(text: str) -> list[Condition]:
    """A condition for "L31 N12", a list of such, "L31" or "N12"; none for other text."""
    if alone := re.fullmatch(r"\s*(l|layer|n|neuron)\s*(\d{1,9})\s*", text, re.IGNORECASE):
        return [(LAYER if alone[1][0] in "lL" else NEURON) == int(alone[2])]
    try:
        return [tuple_(LAYER, NEURON).in_([neuron[1:] for neuron in compose.parse_neurons(text)])]
    except NeuroncatError:
        return []


def _heuristic_search(text: str) -> Condition:
    """A modulus, a number that a range or a value covers, or else words."""
    text, variable = " ".join(text.lower().split()), column("variable", String)
    terms = select(HEURISTIC).select_from(table("heuristic_terms"))
    if modulo := re.fullmatch(r"(a|b|result)? ?(?:mod|modulo|%) ?(\d{1,9})", text):
        named = variable == modulo[1] if modulo[1] else true()
        return HEURISTIC.in_(terms.where(column("modulus") == int(modulo[2]), named))
    if re.fullmatch(r"\d{1,18}", text):
        number, lo, hi = literal(int(text)), column("lo", Integer), column("hi", Integer)
        in_range = and_(
            number.between(func.coalesce(lo, number), func.coalesce(hi, number)),
            func.coalesce(lo, hi).is_not(None),
        )
        covers = or_(in_range, func.list_contains(column("among"), number))
        return HEURISTIC.in_(terms.where(variable.in_(PLAIN_VARIABLES), covers))
    return func.contains(
        func.lower(func.concat_ws("; ", column("description"), HEURISTIC, column("family"))), text
    )
