"""Traces: small graphs of how one token of one answer came about. `ingest.trace` makes them, and this reads them."""

from dataclasses import dataclass, fields, replace
from math import nan
from textwrap import fill
from typing import Literal, Self

from neuroncat.catalog.bags import Bag, Neuron
from neuroncat.catalog.compose import of_neurons
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.explain import rival_of
from neuroncat.catalog.places import place_names
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Row, Rows, one_line, printable
from neuroncat.catalog.store.runs import Run, for_unit

NodeKind = Literal["token", "head", "unit"]  # a unit is a neuron, or whatever else the run has labelled
LOGIT = "logit"  # the node that every path ends in: the traced token's lead
ACCOUNTS = 0.25  # of a unit's swing, which a label must predict to speak for it
EDGES_SHOWN = 15
CHECKS = {
    "removed": "its nodes are removed",
    "kept": "only its nodes are kept",
    "kept_last": "only its nodes are kept at the last token, and earlier tokens are intact",
}
NAMING = (
    "T3 is the token at position 3, H24.2 is head 2 of layer 24, and N24:16 is neuron 16 of layer 24. @3 puts either at"
    " position 3, and not at the last. Neurons that follow one heuristic share a fold."
)
READING = (
    "To remove a node is to set it to its mean. Its effect is the fall in the lead when it alone is removed, and"
    " an edge is the same fall by one direct path. Both are measured, and neither adds up to the lead."
)


def node_name(kind: NodeKind, layer: int, number: int) -> str:
    return f"H{layer}.{number}" if kind == "head" else f"N{layer}:{number}"


def visible(token: str) -> str:
    return printable(token).replace(" ", "␣")


@dataclass(frozen=True)
class Node:
    """A row of `trace_nodes`."""

    node: str
    kind: NodeKind
    layer: int | None
    number: int | None
    position: int
    place: int | None
    fold: str
    effect: float = nan
    fold_effect: float = nan
    activation: float | None = None
    mean_activation: float | None = None
    heuristic: str | None = None
    holds: bool | None = None
    is_echo: bool | None = None
    accounted: float | None = None
    attention: list[float] | None = None
    reads: int | None = None
    description: str | None = None  # the heuristic's, from `heuristics`

    @property
    def neuron(self) -> Neuron | None:
        """As the catalog knows it. It knows no unit at a position that predicts no token of the answer."""
        if self.kind != "unit" or self.place is None:
            return None
        return Neuron.of((self.place, self.layer, self.number))

    @property
    def speaks(self) -> bool:
        """Whether its label accounts for what it does on this prompt."""
        return self.accounted is not None and self.accounted >= ACCOUNTS


@dataclass(frozen=True, eq=False)
class Trace:
    """A row of `traces`, with its rows in the other tables."""

    experiment: str
    run: Run
    prompt: str
    a: int
    b: int
    place: int
    place_name: str  # such as "units digit"
    tokens: list[str]
    token: str
    right_token: str
    lead: float
    nodes: list[Node]  # the tokens in order, then the largest effect first
    edges: Rows  # source, target, weight: the largest first
    checks: Rows

    @classmethod
    def load(cls, catalog: Catalog, experiment: str) -> Self:
        with catalog.session():
            found = catalog.sql("FROM traces WHERE experiment = $experiment", experiment=experiment)
            if not found:
                raise NeuroncatError(f"{catalog.path} has no trace {experiment!r}")
            nodes, edges, checks = (
                catalog.sql(
                    f"SELECT * EXCLUDE (experiment, run, turn) FROM {table} WHERE experiment = $experiment ORDER BY turn",
                    experiment=experiment,
                )
                for table in (
                    "trace_nodes LEFT JOIN (SELECT run, heuristic, description FROM heuristics) USING (run, heuristic)",
                    "trace_edges",
                    "trace_checks",
                )
            )
            parts = {"nodes": [Node(**node) for node in nodes], "edges": edges, "checks": checks}
            run = catalog.run(found[0]["run"])
            given: Row = (
                found[0] | parts | {"run": run, "place_name": place_names(catalog, run)[found[0]["place"]]}
            )
        return cls(**{field.name: given[field.name] for field in fields(Trace)})

    @property
    def is_right(self) -> bool:
        return self.token == self.right_token

    @property
    def rival(self) -> str:
        return rival_of(self.token, self.right_token)

    @property
    def headline(self) -> str:
        said = f"the model predicts {self.token!r}, with a lead of {self.lead:.2f} over {self.rival}"
        return printable(f"{self.prompt}, {self.place_name}: {said}")

    def __repr__(self) -> str:
        return one_line(f"Trace of {self.headline}")

    def folds(self) -> dict[str, list[Node]]:
        """The nodes as they are drawn, by fold."""
        folds: dict[str, list[Node]] = {}
        for node in self.nodes:
            folds.setdefault(node.fold, []).append(node)
        return folds

    def words(self, node: Node) -> str:
        """What the node stands for on this prompt."""
        if node.kind == "token":
            return f"the token {self.tokens[node.position]!r}"
        where = "" if node.position == len(self.tokens) - 1 else f"at {self._token_name(node.position)}"
        if node.attention and node.reads is not None:
            what = f"reads {self._token_name(node.reads)}, {node.attention[node.reads]:.0%}"
        elif node.heuristic:
            what = f"{'echo: ' * bool(node.is_echo)}{'not: ' * (not node.holds)}{node.description or node.heuristic}"
            what = what if node.speaks else f"[{what}]"
        else:
            what = "no label" if node.neuron else ""
        return ", ".join(filter(None, [where, what]))

    def node_rows(self) -> Rows:
        """The members of a fold come together. Where it has several, its effect is that of removing them all."""
        return Rows(
            {
                "node": node.node,
                "effect": node.effect,
                "fold": node.fold if len(members) > 1 else None,
                "fold_effect": node.fold_effect if len(members) > 1 else None,
                "meaning": self.words(node),
            }
            for members in self.folds().values()
            for node in members
        )

    def check_rows(self) -> Rows:
        """The lead under each check: with the trace's nodes, with as many random ones, and with no nodes."""
        return Rows(
            {
                "lead when": CHECKS.get(row["arm"], row["arm"]),
                "trace": row["lead"],
                "random nodes": sum(row["random_leads"]) / len(row["random_leads"]),
                "no nodes": row["empty_lead"],
            }
            for row in self.checks
        )

    def describe(self) -> str:
        edges = Rows(self.edges[:EDGES_SHOWN], self.edges.columns)
        tables = map(_table, (self.check_rows(), self.node_rows(), edges))
        return "\n".join(
            [f"{self.headline}\n{fill(f'{for_unit(NAMING, self.run.unit)} {READING}', 110)}\n", *tables]
        ) + (
            f"The strongest {len(edges)} of {len(self.edges)} edges.\n"
            if len(edges) < len(self.edges)
            else ""
        )

    def as_bag(self, catalog: Catalog) -> Bag:
        """Its units at the positions that predict the answer, the largest effect first. A bag can hold nothing else."""
        members = {node.neuron: node for node in self.nodes if node.neuron}
        bag = of_neurons(catalog, members, self.run, f"trace of {self.prompt}, place {self.place}")
        for neuron, node in members.items():
            if node.heuristic and node.speaks and not node.is_echo:
                bag.neurons[neuron] = (node.heuristic,)
        return replace(bag, target=self.prompt, target_pairs=frozenset({(self.a, self.b)}))

    def _token_name(self, position: int) -> str:
        return f"'{visible(self.tokens[position])}' (T{position})"


def _table(rows: Rows) -> str:
    def cell(value: object) -> object:
        return round(value, 2) + 0.0 if isinstance(value, float) else value

    return Rows(({key: cell(value) for key, value in row.items()} for row in rows), rows.columns).to_table()
