"""Finding neurons and heuristics by filter and by search, a page at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from sqlalchemy import Select, and_, case, column, literal, select, table, true, tuple_
from sqlalchemy.types import Boolean, Float, Integer

from neuroncat.catalog.bags import Bag, Neuron, recipe_of
from neuroncat.catalog.browsing.search import HEURISTIC, LAYER, NEURON, Condition, Search, read_search
from neuroncat.catalog.errors import check_choice, check_count, option
from neuroncat.catalog.store import schema
from neuroncat.catalog.store.grids import Grid
from neuroncat.catalog.store.literals import as_text, listed
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.runs import Run

TURN = column("turn", Integer)
# Each order's key, largest first. Relevance is the contribution, unless a search has better and worse matches.
ORDERS = {
    "relevance": "[match, strength]",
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

    def rows(self, name: str, *columns: Any) -> Select[Any]:
        """From a table, the rows of this run and place."""
        return select(*columns).select_from(table(name)).where(self._of_run, column("place") == self.place)

    @property
    def _of_run(self) -> Condition:
        return column("run") == self.run.run

    def searched(self, catalog: Catalog) -> Search:
        """The whole filter, as conditions."""
        found = read_search(catalog, self.run, self.place, self.search)
        on_neurons, on_heuristics = list(found.on_neurons), list(found.on_heuristics)
        if self.layers and self.layers != (0, self.run.layers - 1):
            on_neurons.append(LAYER.between(*self.layers))
        if self.with_grid:
            on_neurons.append(tuple_(LAYER, NEURON).in_(self.rows("grids", LAYER, NEURON)))
        lists = {"family": self.families, "variable": self.variables}
        on_heuristics += [column(name).in_(values) for name, values in lists.items() if values]
        if self.heuristic is not None:
            on_heuristics.append(HEURISTIC == self.heuristic)  # noqa: SIM300
        on_fit = column("explained", Float) >= self.strength, TURN == 1, column("is_echo", Boolean)
        on_labels = *compress(on_fit, (self.strength, self.primary, self.echoes)), *found.on_labels
        return Search(tuple(on_neurons), tuple(on_heuristics), on_labels, found.matches)

    def labels(self, search: Search) -> str:
        """SQL for the matching rows of `stored_labels`, each with its `match`.

        The view `neuron_labels` would join a million to their heuristics.
        """
        kept = LAYER, NEURON, TURN, column("explained", Float), column("contribution", Float)
        found = self.rows("stored_labels", *kept)
        return self._of_rules(
            found.where(*search.on_labels, *search.on_neurons, column("is_echo") == self.echoes), search
        )

    def totals(self, search: Search) -> str:
        """SQL for each heuristic's sums over its matching labels. With no filter on those, an extract's are whole too."""
        if search.on_labels or search.on_neurons:
            return (
                "(SELECT heuristic, count(*) AS labels, max(explained) AS best, sum(contribution) AS contribution,"
                f" max(match) AS match FROM {self.labels(search)} GROUP BY heuristic)"
            )
        return self._of_rules(
            self.rows("label_totals", *map(column, ("labels", "best", "contribution"))), search
        )

    def _of_rules(self, found: Select[Any], search: Search) -> str:
        match = case(search.matches, value=HEURISTIC) if search.matches else literal(1.0)
        if search.on_heuristics:
            rules = select(HEURISTIC).select_from(table("heuristics"))
            found = found.where(HEURISTIC.in_(rules.where(self._of_run, *search.on_heuristics)))
        return f"({as_text(found.add_columns(HEURISTIC, match.label('match')))})"


def find_neurons(
    catalog: Catalog, wanted: NeuronFilter, order: str = "relevance", limit: int = 24, offset: int = 0
) -> tuple[Rows, int]:
    """A page of the matching neurons, each with its best matching label, and how many match in all.

    Of equal matches the earliest label is the best. A neuron's contribution is that of all its matching labels.
    """
    with catalog.session():
        found, total = _hits(catalog, wanted, order, limit, offset)
        rows = describe(catalog, wanted.run, neurons_in(found), [row["turn"] or 1 for row in found])
    for row, hit in zip(rows, found, strict=True):
        row["contribution"] = hit["contribution"]
    return rows, total


def _hits(
    catalog: Catalog, wanted: NeuronFilter, order: str, limit: int, offset: int
) -> tuple[list[Row], int]:
    check_choice(order, ORDERS, "the order")
    search = wanted.searched(catalog)
    key = ORDERS["contribution" if order == "relevance" and not search.matches else order]
    figures: list[Any] = [column(name) for name in ("place", "effect", "explained", "direct_logit")]
    neurons = wanted.rows("stored_neurons", LAYER, NEURON, *figures).where(*search.on_neurons)
    join = "JOIN" if search.asks_for_labels else "LEFT JOIN"
    by_key = "key DESC NULLS LAST, turn IS NULL, effect DESC, layer, neuron"
    page = catalog.sql(
        f"""
        WITH hits AS (
            SELECT layer, neuron, arg_min(turn, turn - 1e5 * match) AS turn, max(match) AS match,
                arg_min(explained, turn - 1e5 * match) AS strength, sum(contribution) AS contribution
            FROM {wanted.labels(search)} GROUP BY layer, neuron
        ), found AS MATERIALIZED (
            SELECT place, layer, neuron, turn, effect, contribution, {key} AS key
            FROM ({as_text(neurons)}) {join} hits USING (layer, neuron)
        )
        SELECT total, place, layer, neuron, turn, contribution FROM (SELECT count(*) AS total FROM found)
        LEFT JOIN (FROM found ORDER BY {by_key} LIMIT $limit OFFSET $offset) ON true ORDER BY {by_key}
        """,
        limit=limit,
        offset=offset,
    )
    return [row for row in page if row["layer"] is not None], page[0]["total"]


def describe(
    catalog: Catalog, run: Run, neurons: Sequence[Neuron], turns: Sequence[int] | None = None
) -> Rows:
    """These neurons in order, each with one label: the primary, or that of its turn."""
    wanted = [(*neuron, turn) for neuron, turn in zip(neurons, turns or [1] * len(neurons), strict=True)]
    return catalog.sql(
        f"""
        WITH wanted AS MATERIALIZED (
            SELECT position, place, layer, neuron, turn, explained, contribution, effect, rank, direct_logit, has_grid
            FROM (FROM stored_neurons WHERE run = $run AND list_contains($neurons::INT[], neuron))
            JOIN {listed("place, layer, neuron, turn", wanted)} USING (place, layer, neuron)
        ), labels AS (
            SELECT place, layer, neuron, turn, polarity, heuristic, explained AS strength, is_echo
            FROM stored_labels SEMI JOIN wanted USING (place, layer, neuron, turn, rank)
            WHERE run = $run AND list_contains($neurons::INT[], neuron)
        )
        SELECT place, layer, neuron, polarity, description, heuristic, family, strength,
            explained, contribution, effect, rank, direct_logit, has_grid, is_echo
        FROM wanted LEFT JOIN labels USING (place, layer, neuron, turn)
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
    """The most relevant of the matching neurons, each with its matching labels."""
    check_count(limit, option("limit"))
    with catalog.session():
        search, members = (
            wanted.searched(catalog),
            neurons_in(_hits(catalog, wanted, "relevance", limit, 0)[0]),
        )
        rows = catalog.sql(
            f"SELECT position, list(heuristic ORDER BY match DESC, turn) AS texts FROM {wanted.labels(search)}"
            f" JOIN {listed('place, layer, neuron', members)} USING (layer, neuron) GROUP BY position"
        )
    labels = {members[row["position"]]: tuple(row["texts"]) for row in rows}
    others = replace(wanted, search="").searched(catalog)
    conditions = [*others.on_heuristics, *others.on_labels, *others.on_neurons]
    said = [f"search {wanted.search.strip()!r}"] if wanted.search.strip() else []
    said += [f"where {as_text(and_(true(), *conditions))}"] if conditions or not said else []
    recipe = recipe_of(", ".join(said), wanted.place, limit)
    return Bag(wanted.run, {neuron: labels.get(neuron, ()) for neuron in members}, recipe)


def neurons_in(rows: Sequence[Row]) -> list[Neuron]:
    return [Neuron(row["place"], row["layer"], row["neuron"]) for row in rows]


def find_heuristics(catalog: Catalog, wanted: NeuronFilter) -> Rows:
    """The heuristics of the matching labels, first the best matches, then those that carry the most lead.

    Nearly equal rules share a line, as in `heuristic_contributions`, under the matching one that carries most.
    A measurement is of a whole line, so a line that the filter cuts has none.
    """
    # The view is spelled out, so that it shares one pass over the labels with the lines.
    contributions = schema.definitions("VIEW")["heuristic_contributions"].removeprefix("AS")
    return catalog.sql(
        f"""
        WITH label_totals AS MATERIALIZED (FROM main.label_totals WHERE run = $run AND place = $place),
        heuristic_contributions AS ({contributions}
        ), lines AS (
            SELECT coalesce(leader, heuristic) AS line, count(*) AS rules, sum(labels)::BIGINT AS labels,
                first(heuristic ORDER BY match DESC, leader IS NOT NULL, contribution DESC NULLS LAST, heuristic)
                    AS heuristic,
                max(best) AS best, sum(contribution) AS contribution, max(match) AS match
            FROM {wanted.totals(wanted.searched(catalog))}
            LEFT JOIN (FROM heuristic_leaders WHERE run = $run AND place = $place AND NOT $echoes) USING (heuristic)
            GROUP BY 1
        ), whole AS (
            SELECT heuristic AS line, labels, measured, low, high, control FROM heuristic_contributions
            WHERE run = $run AND place = $place AND NOT $echoes
        )
        SELECT description, heuristic, family, variable, prompts, rules, labels, best, contribution,
            measured, low, high, control
        FROM lines LEFT JOIN whole USING (line, labels) JOIN (FROM heuristics WHERE run = $run) USING (heuristic)
        ORDER BY match DESC, contribution DESC NULLS LAST, labels DESC, heuristic
        """,
        run=wanted.run.run,
        place=wanted.place,
        echoes=wanted.echoes,
    )


def vocabulary(catalog: Catalog, run: Run) -> tuple[list[str], list[str]]:
    """The families and the variables of a run's heuristics."""
    rows = catalog.sql("SELECT DISTINCT family, variable FROM heuristics WHERE run = $run", run=run.run)
    return sorted({row["family"] for row in rows}), sorted({row["variable"] for row in rows})
