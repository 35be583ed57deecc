"""What a user asked to ingest, checked and split into runs before any model is touched."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from neuroncat.catalog.errors import NeuroncatError, check_count, check_seed, option
from neuroncat.catalog.heuristics.families import FAMILIES
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import METHOD, Run, identity_of
from neuroncat.catalog.tasks.axes import Values
from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.expressions import Expression
from neuroncat.catalog.tasks.task import Problems, Task
from neuroncat.catalog.tasks.templates import BUILT_IN, Template
from neuroncat.catalog.writer import check_name


@dataclass(frozen=True, eq=False)
class Like:
    """What one run lends to another."""

    run: Run
    held_out: np.ndarray
    grid_neurons: np.ndarray  # [(place, layer, neuron), grids]

    @classmethod
    def of(cls, catalog: Catalog, name: str) -> "Like":
        catalog.check_whole(run := catalog.run(name))
        grids = catalog.arrays("SELECT place, layer, neuron FROM grids WHERE run = $run", run=run.run)
        return cls(run, catalog.problems(run)[1], np.stack(list(grids.values())))


@dataclass(frozen=True, eq=False)
class Job:
    """The settings of one run, apart from its model."""

    task: Task
    template: str | None  # None: try the task's own, or else the built-ins
    chat: bool
    top: int
    seed: int
    revision: str | None
    name: str | None
    like: Like | None
    start_token: bool = True
    trained: tuple[Run, ...] = ()  # for a twin: the runs of this task, whose template it may take

    def __post_init__(self) -> None:
        check_count(self.top, option("top"))
        check_seed(self.seed)
        if self.chat and not self.start_token:
            raise NeuroncatError(
                f"with {option('chat')}, the model's chat template decides on the start token"
            )
        if self.name is not None:
            check_name(self.name, "run")
        borrows = self.like or (self.trained and self.wordings == BUILT_IN)
        for text in () if borrows else self.wordings:
            Template.find(text, self.task).check_suits(self.task)

    @property
    def wordings(self) -> Sequence[str]:
        """The templates to choose from, by name or as text."""
        return (self.task.templates or BUILT_IN) if self.template is None else [self.template]

    def problems(self) -> Problems:
        return self.task.problems()

    def settings(self) -> dict[str, Any]:
        """The columns of `runs` that the job fixes and that affect results."""
        return {
            "operator": self.task.name,
            "operand_lo": int(min(self.task.a.codes[0], self.task.b.codes[0])),
            "operand_hi": int(max(self.task.a.codes[-1], self.task.b.codes[-1])),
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
        return identity_of({family.name: [rule.sql for rule in family.on(problems)] for family in FAMILIES})


@dataclass(frozen=True)
class TaskRequest:
    """The options that say which tasks to run."""

    ops: str | Sequence[str] | None = None
    task: str | Path | Task | None = None
    result: Expression | None = None
    operands: Values | None = None
    sample: int | None = None

    @property
    def given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]

    def tasks(self, seed: int) -> list[Task]:
        if len(ways := [name for name in self.given if name in ("ops", "task", "result")]) > 1:
            raise NeuroncatError(f"give {option(ways[0])} or {option(ways[1])}, not both")
        if isinstance(self.task, Task):
            if len(self.given) > 1:
                raise NeuroncatError(
                    f"this task has its values already: give {option(self.given[1])} to `make_task`"
                )
            return [self.task]
        make = partial(make_task, operands=self.operands, sample=self.sample, seed=seed)
        if self.result is not None:
            return [make(result=self.result)]
        names = [self.task] if self.task is not None else [*_listed(self.ops)] or ["add"]
        return list({task.name: task for task in map(make, names)}.values())


def plan(
    catalog: Catalog,
    request: TaskRequest,
    template: str | None,
    revision: str | Sequence[str] | None,
    chat: bool,
    top: int | None,
    seed: int,
    name: str | None,
    like: str | None,
    start_token: bool = True,
    trained: Sequence[Run] = (),
) -> list[Job]:
    """A job for each revision and task. A twin is given the runs that may be of its `trained` model."""
    lender = Like.of(catalog, like) if like is not None else None
    if lender:
        if request.given or template or chat or top is not None or not start_token:
            raise NeuroncatError(
                f"{option('like')} sets the task, operands, template, chat, start token and top: give none of them"
            )
        chat, top, start_token = lender.run.chat, lender.run.top, lender.run.start_token
    tasks = [catalog.task(lender.run)] if lender else request.tasks(seed)
    revisions: list[str | None] = [*_listed(revision)] or [None]
    if template is not None and len(tasks) > 1:
        found = Template.find(template, tasks[0])
        if not found.name and not found.names_operator:
            raise NeuroncatError("a template for several operators needs {op} or {word}")

    def job(task: Task, at: str | None) -> Job:
        parts = [name, at if len(revisions) > 1 else None, task.name if len(tasks) > 1 else None]
        wording = task.templates[0] if template is None and len(task.templates) == 1 else template
        named = name and "-".join(filter(None, parts))
        of_task = tuple(
            run for run in trained if run.operator == task.name and _asks_the_same(catalog.task(run), task)
        )
        return Job(
            task, wording, chat, 200 if top is None else top, seed, at, named, lender, start_token, of_task
        )

    return [job(task, at) for at in revisions for task in tasks]


def _asks_the_same(task: Task, other: Task) -> bool:
    """On any operands. A Python function is known only by its results."""
    return task.expression == other.expression and (bool(task.expression) or task.identity == other.identity)


def _listed(values: str | Sequence[str] | None) -> list[str]:
    items = values.split(",") if isinstance(values, str) else values or ()
    return list(dict.fromkeys(item.strip() for item in items if item.strip()))
