"""A task as data: two axes, and a result for each pair. `definitions.py` makes one, and a catalog stores it."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from neuroncat.catalog.store.rows import one_line
from neuroncat.catalog.tasks.axes import Axis
from neuroncat.catalog.tasks.built_in import OPERATORS, Operator
from neuroncat.catalog.tasks.variables import value_of

PLAIN_PAIR = "{a}, {b}"


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    name: str
    a: Axis
    b: Axis
    results: np.ndarray  # [a, b]
    defined: np.ndarray  # [a, b]: the pair has a result
    variables: Mapping[str, np.ndarray] = field(default_factory=dict)  # its own, each [a, b]
    answers: tuple[str, ...] | None = None  # the text of each result from 0; None: it is written in digits
    moduli: tuple[int, ...] = ()
    expression: str | None = None  # the SQL that gave the results; only ever shown
    question: str = PLAIN_PAIR  # a problem in short, for people to read and type
    templates: tuple[str, ...] = ()  # its own, in place of the built-in ones

    def __repr__(self) -> str:
        return one_line(f"Task {self}, {self.defined.sum():,} prompts")

    def __str__(self) -> str:
        return f"{self.name} on {self.operands}"

    @property
    def operands(self) -> str:
        """In words."""
        return str(self.a) if str(self.a) == str(self.b) else f"a: {self.a}; b: {self.b}"

    @property
    def sampled(self) -> bool:
        return self.a.sampled or self.b.sampled

    @property
    def operator(self) -> Operator | None:
        """None unless it is that built-in task. A user's may have the same name."""
        operator = OPERATORS.get(self.name)
        return operator if operator and operator.result == self.expression else None

    @cached_property
    def has_negative_results(self) -> bool:
        return bool((self.results[self.defined] < 0).any())

    @cached_property
    def identity(self) -> str:
        """A hash of its values, results and variables. Its name and its wording do not count."""
        described = [
            self.a.words,
            self.b.words,
            self.sampled,
            self.answers,
            self.moduli,
            sorted(self.variables),
        ]
        digest = hashlib.sha256(repr([*described, self.defined.shape]).encode())
        grids = [self.results, *(self.variables[name] for name in sorted(self.variables))]
        for numbers in (self.a.codes, self.b.codes, self.defined, *(grid[self.defined] for grid in grids)):
            digest.update(numbers.astype("<i8").tobytes())
        return digest.hexdigest()[:32]

    def problems(self) -> "Problems":
        """Every pair that has a result, ordered by a, then b."""
        rows, columns = np.nonzero(self.defined)
        return Problems(self, self.a.codes[rows], self.b.codes[columns])

    def answer_texts(self, results: np.ndarray) -> list[str]:
        return [self.answers[result] if self.answers else str(result) for result in results.tolist()]

    def words(self, variable: str) -> tuple[str, ...]:
        """The words that a variable's codes stand for; none if they are numbers."""
        texts = {"a": self.a.words, "b": self.b.words, "result": self.answers}.get(variable)
        return tuple(text.strip() for text in texts or ())

    def ask(self, a: str, b: str) -> str:
        """The question, from the texts of two values."""
        return b.join(part.replace("{a}", a) for part in self.question.split("{b}"))


@dataclass(frozen=True, eq=False)
class Problems:
    """Operand pairs of one task, as codes. `problems["a - b"]` gives a variable's value for each pair."""

    task: Task
    a: np.ndarray
    b: np.ndarray
    off_grid: np.ndarray | None = None  # the results of pairs that the task's axes need not have
    _values: dict[str, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def cells(self) -> np.ndarray:
        """Where each pair is in the task's grid, counted row by row."""
        return self.task.a.positions(self.a) * len(self.task.b) + self.task.b.positions(self.b)

    @cached_property
    def result(self) -> np.ndarray:
        return self.task.results.ravel()[self.cells] if self.off_grid is None else self.off_grid

    def take(self, which: np.ndarray | slice) -> Self:
        results = None if self.off_grid is None else self.off_grid[which]
        return type(self)(self.task, self.a[which], self.b[which], results)

    @property
    def pairs(self) -> frozenset[tuple[int, int]]:
        return frozenset(zip(self.a.tolist(), self.b.tolist(), strict=True))

    @property
    def operands(self) -> dict[str, int]:
        """Of a single problem, as the parameters of a query."""
        return {"a": self.a.item(), "b": self.b.item()}

    def among(self, pairs: Iterable[tuple[int, int]]) -> np.ndarray:
        """Which of the problems are these (a, b)."""
        return np.isin((self.a << 32) + self.b, [(a << 32) + b for a, b in pairs])

    def questions(self) -> list[str]:
        """Each as people write it, such as "36 + 59"."""
        return list(map(self.task.ask, self.task.a.texts(self.a), self.task.b.texts(self.b)))

    def answers(self) -> list[str]:
        """Each result as people write it."""
        return [text.strip() for text in self.task.answer_texts(self.result)]

    def __getitem__(self, variable: str) -> np.ndarray:
        if variable not in self._values:
            grid = self.task.variables.get(variable)
            self._values[variable] = value_of(variable, self) if grid is None else grid.ravel()[self.cells]
        return self._values[variable]

    def __len__(self) -> int:
        return len(self.a)
