"""What a user asked to ingest, checked and split into runs before any model is touched."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from neuroncat.catalog.errors import NeuroncatError, check_count, check_seed, option
from neuroncat.catalog.heuristics import Heuristic
from neuroncat.catalog.heuristics.families import FAMILIES
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import METHOD, Run, identity_of
from neuroncat.catalog.tasks.arithmetic import Operator, Problems, find_operator, parse_operands
from neuroncat.catalog.tasks.templates import Template
from neuroncat.catalog.writer import check_name


@dataclass(frozen=True, eq=False)
class Like:
    """What one run lends to another."""

    run: Run
    held_out: np.ndarray
    grid_neurons: np.ndarray  # [(place, layer, neuron), grids]

    @classmethod
    def of(cls, catalog: Catalog, name: str) -> "Like":
        run = catalog.run(name)
        grids = catalog.arrays("SELECT place, layer, neuron FROM grids WHERE run = $run", run=run.run)
        return cls(run, catalog.problems(run)[1], np.stack(list(grids.values())))


@dataclass(frozen=True, eq=False)
class Job:
    """The settings of one run, apart from its model."""

    operator: Operator
    lo: int
    hi: int
    template: str | None  # None: try the built-ins
    chat: bool
    top: int
    seed: int
    revision: str | None
    name: str | None
    like: Like | None
    start_token: bool = True

    def __post_init__(self) -> None:
        check_count(self.top, option("top"))
        check_seed(self.seed)
        if self.chat and not self.start_token:
            raise NeuroncatError(
                f"with {option('chat')}, the model's chat template decides on the start token"
            )
        if self.name is not None:
            check_name(self.name, "run")
        if self.template is not None:
            Template.find(self.template, self.operator).check_suits(self.operator)
        if len(self.problems()) < 2:
            raise NeuroncatError(f"{self.operator.name} on {self.lo}-{self.hi} has fewer than two prompts")

    def problems(self) -> Problems:
        return Problems.grid(self.operator, self.lo, self.hi)

    def settings(self) -> dict[str, Any]:
        """The columns of `runs` that the job fixes and that affect results."""
        return {
            "operator": self.operator.name,
            "operand_lo": self.lo,
            "operand_hi": self.hi,
            "chat": self.chat,
            "top": self.top,
            "seed": self.seed,
            "like_identity": self.like and self.like.run.identity,
            "start_token": self.start_token,
            "method": METHOD,
        }

    @cached_property
    def families(self) -> str:
        """A hash of the rules that labels are chosen from, with any family that the user has added."""
        problems = self.problems()
        return identity_of(
            {family.name: [Heuristic.of(rule).sql for rule in family.rules(problems)] for family in FAMILIES}
        )


def plan(
    catalog: Catalog,
    ops: str | Sequence[str] | None,
    operands: str | tuple[int, int] | None,
    template: str | None,
    revision: str | Sequence[str] | None,
    chat: bool,
    top: int | None,
    seed: int,
    name: str | None,
    like: str | None,
    start_token: bool = True,
) -> list[Job]:
    """A job for each revision and operator."""
    lender = Like.of(catalog, like) if like is not None else None
    if lender:
        if ops or operands or template or chat or top is not None or not start_token:
            raise NeuroncatError(
                f"{option('like')} sets the operator, operands, template, chat, start token and top:"
                " give none of them"
            )
        run = lender.run
        ops, operands, chat, top = run.operator, (run.operand_lo, run.operand_hi), run.chat, run.top
        start_token = run.start_token
    operators = list(dict.fromkeys(map(find_operator, _listed(ops) or ["add"])))
    revisions: list[str | None] = [*_listed(revision)] or [None]
    lo, hi = parse_operands("0-99" if operands is None else operands)
    if (
        template is not None
        and len(operators) > 1
        and not Template.find(template, operators[0]).names_operator
    ):
        raise NeuroncatError("a template for several operators needs {op} or {word}")

    def run_name(operator: Operator, at: str | None) -> str | None:
        parts = [name, at if len(revisions) > 1 else None, operator.name if len(operators) > 1 else None]
        return name and "-".join(filter(None, parts))

    return [
        Job(
            operator,
            lo,
            hi,
            template,
            chat,
            200 if top is None else top,
            seed,
            at,
            run_name(operator, at),
            lender,
            start_token,
        )
        for at in revisions
        for operator in operators
    ]


def _listed(values: str | Sequence[str] | None) -> list[str]:
    items = values.split(",") if isinstance(values, str) else values or ()
    return list(dict.fromkeys(item.strip() for item in items if item.strip()))
