"""Finding neurons and heuristics by filter and by search, a page at a time."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from neuroncat.catalog import compose
from neuroncat.catalog.bags import Bag, Neuron, recipe_of
from neuroncat.catalog.errors import NeuroncatError, check_count
from neuroncat.catalog.heuristics import ADDS_NOTHING
from neuroncat.catalog.store.grids import Grid
from neuroncat.catalog.store.literals import listed, quoted
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.tasks.arithmetic import parse_problem

# Each order's key, largest first.
ORDERS = {
    "effect": "effect",
    "strength": "strength",
    "explained": "explained",
    "direct logit": "direct_logit",
    "position": "-layer",
}


@dataclass(frozen=True)
class Filter:
    """Which of a place's neurons to list. One label must meet all that is asked of labels.

    Its conditions are SQL text, rather than parameters, so that they can be a bag's recipe.
    """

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

    @property
    def on_neurons(self) -> list[str]:
        """Conditions that suit both `neurons` and `neuron_labels`."""
        conditions = [_neuron_search(self.search)]
        if self.layers not in (None, (0, self.run.layers - 1)):
            conditions.append("layer BETWEEN {:d} AND {:d}".format(*self.layers or ()))
        if self.with_grid:
            stored = f"SELECT layer, neuron FROM grids WHERE run = {quoted(self.run.run)} AND place = {self.place:d}"
            conditions.append(f"(layer, neuron) IN ({stored})")
        return list(filter(None, conditions))

    @property
    def on_heuristics(self) -> list[str]:
        """Conditions that suit both `heuristics` and `neuron_labels`."""
        conditions = [
            f"{column} IN ({', '.join(map(quoted, values))})"
            for column, values in (("family", self.families), ("variable", self.variables))
            if values
        ]
        if self.heuristic is not None:
            conditions.append(f"heuristic = {quoted(self.heuristic)}")
        if self.search.strip() and not _neuron_search(self.search):
            conditions.append(_heuristic_search(self.search, self.run))
        return conditions

    @property
    def on_fit(self) -> list[str]:
        return [f"explained >= {self.strength:g}"] * bool(self.strength) + ["turn = 1"] * self.primary

    @property
    def on_labels(self) -> list[str]:
        return self.on_heuristics + self.on_fit

    @property
    def condition(self) -> str:
        """The filter as a condition on `neuron_labels`, for `neuroncat bag create --where`."""
        return _all(self.on_labels + self.on_neurons)

    @property
    def labels(self) -> str:
        """The rows that meet `condition`, without the view's join of a million labels to their heuristics."""
        chosen = (
            f"heuristic IN (SELECT heuristic FROM heuristics WHERE run = $run AND {_all(self.on_heuristics)})"
        )
        conditions = [chosen] * bool(self.on_heuristics) + self.on_fit + self.on_neurons
        return f"stored_labels WHERE run = $run AND place = $place AND {_all(conditions)}"


def find_neurons(
    catalog: Catalog, wanted: Filter, order: str = "effect", limit: int = 24, offset: int = 0
) -> tuple[Rows, int]:
    """A page of the matching neurons, each with its first matching label, and how many match in all."""
    if order not in ORDERS:
        raise NeuroncatError(f"unknown order {order!r}: choose from {', '.join(ORDERS)}")
    here, at = "run = $run AND place = $place", {"run": wanted.run.run, "place": wanted.place}
    neurons = f"FROM stored_neurons WHERE {here} AND {_all(wanted.on_neurons)}"
    if wanted.on_labels:
        hits = (
            "SELECT layer, neuron, min(turn) AS turn, arg_min(explained, turn) AS strength"
            f" FROM {wanted.labels} GROUP BY ALL"
        )
        source = f"({neurons}) JOIN ({hits}) USING (layer, neuron)"
    elif order == "strength":
        primary = (
            f"SELECT layer, neuron, turn, explained AS strength FROM stored_labels WHERE {here} AND turn = 1"
        )
        source = f"({neurons}) LEFT JOIN ({primary}) USING (layer, neuron)"
    else:
        source = f"(SELECT *, 1 AS turn {neurons})"
    by_key = "key DESC NULLS LAST, layer, neuron"
    with catalog.session():
        page = catalog.sql(
            f"WITH found AS MATERIALIZED (SELECT layer, neuron, turn, {ORDERS[order]} AS key FROM {source})"
            " SELECT total, layer, neuron, turn FROM (SELECT count(*) AS total FROM found) LEFT JOIN"
            f" (FROM found ORDER BY {by_key} LIMIT $limit OFFSET $offset) ON true ORDER BY {by_key}",
            limit=limit,
            offset=offset,
            **at,
        )
        found = [row for row in page if row["layer"] is not None]
        members = [Neuron(wanted.place, row["layer"], row["neuron"]) for row in found]
        return describe(catalog, wanted.run, members, [row["turn"] or 1 for row in found]), page[0]["total"]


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
            own.explained, own.effect, own.rank, direct_logit, has_grid,
            coalesce(beyond_forced_token < $nothing, false) AS reads_forced_token
        FROM wanted JOIN (FROM stored_neurons WHERE run = $run AND list_contains($neurons::INT[], neuron)) AS own
        USING (place, layer, neuron)
        LEFT JOIN labels USING (place, layer, neuron, turn)
        LEFT JOIN (FROM heuristics WHERE run = $run) USING (heuristic) ORDER BY position
        """,
        run=run.run,
        neurons=[neuron.neuron for neuron in neurons],
        nothing=ADDS_NOTHING,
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
            grids[Neuron(place, layer, neuron)] = Grid.of(run, stack.problems, values)
    return grids


def bag_of(catalog: Catalog, wanted: Filter, limit: int) -> Bag:
    """The matching neurons with the largest effects."""
    check_count(limit, "the limit")
    if wanted.on_labels:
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


def find_heuristics(catalog: Catalog, wanted: Filter) -> Rows:
    """The heuristics of the matching labels, first those that explain the most of neurons that matter."""
    return catalog.sql(
        f"""
        SELECT description, heuristic, family, variable, prompts, neurons, best, importance FROM heuristics JOIN (
            SELECT heuristic, count(*) AS neurons, max(explained) AS best, sum(effect * added) AS importance
            FROM {wanted.labels} GROUP BY ALL
        ) USING (heuristic) WHERE run = $run ORDER BY importance DESC, heuristic
        """,
        run=wanted.run.run,
        place=wanted.place,
    )


def vocabulary(catalog: Catalog, run: Run) -> tuple[list[str], list[str]]:
    """The families and the variables of a run's heuristics."""
    rows = catalog.sql("SELECT DISTINCT family, variable FROM heuristics WHERE run = $run", run=run.run)
    return sorted({row["family"] for row in rows}), sorted({row["variable"] for row in rows})


def _neuron_search(text: str) -> str | None:
    """ "L31 N12", a list of such, "L31" or "N12"."""
    if alone := re.fullmatch(r"\s*(l|layer|n|neuron)\s*(\d{1,9})\s*", text, re.IGNORECASE):
        return f"{'layer' if alone[1][0] in 'lL' else 'neuron'} = {int(alone[2])}"
    with suppress(NeuroncatError):
        either = (
            f"layer = {layer} AND neuron = {neuron}" for _, layer, neuron in compose.parse_neurons(text)
        )
        return f"({' OR '.join(either)})"
    return None


def _heuristic_search(text: str, run: Run) -> str:
    """A modulus, a number that a range or a value covers, a prompt, or else words."""
    text = " ".join(text.lower().split())
    terms = "heuristic IN (SELECT heuristic FROM heuristic_terms WHERE {})"
    if modulo := re.fullmatch(r"(a|b|result)? ?(?:mod|modulo|%) ?(\d{1,9})", text):
        variable = f" AND variable = '{modulo[1]}'" if modulo[1] else ""
        return terms.format(f"modulus = {int(modulo[2])}{variable}")
    if re.fullmatch(r"\d{1,18}", text):
        covers = "{0} BETWEEN coalesce(lo, {0}) AND coalesce(hi, {0}) AND coalesce(lo, hi) IS NOT NULL OR {0} IN among"
        return terms.format(f"variable IN ('a', 'b', 'result') AND ({covers.format(int(text))})")
    try:
        problem = parse_problem(re.sub(r"= ?\d+$", "", text))
    except NeuroncatError:
        return f"contains(lower(concat_ws('; ', description, heuristic, family)), {quoted(text)})"
    if problem.operator.name != run.operator:
        raise NeuroncatError(f"run {run.run} is of {run.operator}, not of {problem.operator.name}")
    if not all(run.operand_lo <= operand[0] <= run.operand_hi for operand in (problem.a, problem.b)):
        raise NeuroncatError(
            f"{text!r} is outside run {run.run}, whose operands are {run.operand_lo}-{run.operand_hi}"
        )
    prompt = f"run = {quoted(run.run)} AND a = {problem.a[0]} AND b = {problem.b[0]}"
    return f"heuristic IN (SELECT heuristic FROM prompt_heuristics WHERE {prompt})"


def _all(conditions: list[str]) -> str:
    return " AND ".join(conditions) or "true"
