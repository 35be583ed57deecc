"""Terms on a variable's size, its digits and its exact values. Those that repeat are in `cycles.py`."""

import operator
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np

from neuroncat.catalog.heuristics.conditions import Term, either, one_of
from neuroncat.catalog.tasks.variables import DIGIT_NAMES, VARIABLES


@dataclass(frozen=True)
class Range(Term):
    """lo <= variable <= hi. An end that is None is open."""

    lo: int | None
    hi: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        ends = [end for end in (self.lo, self.hi) if end is not None]
        self._require_whole(*ends)
        self._require(bool(ends) and ends[0] <= ends[-1], "it needs an end, and lo at most hi")

    def holds(self, values: np.ndarray) -> np.ndarray:
        if self.lo is None:
            return values <= self.hi
        return values >= self.lo if self.hi is None else (values >= self.lo) & (values <= self.hi)

    @property
    def _comparison(self) -> str | None:
        """The sign that says it shorter, where the term only asks for the sign of a difference."""
        signs = {(0, 0): "=", (None, -1): "<", (1, None): ">", (None, 0): "<=", (0, None): ">="}
        return signs.get((self.lo, self.hi)) if self._is_difference else None

    @cached_property
    def sql(self) -> str:
        if self._comparison:
            return self.variable.replace("-", self._comparison)
        if self.lo is None or self.hi is None:
            return f"{self._value} <= {self.hi}" if self.lo is None else f"{self._value} >= {self.lo}"
        if self.lo == self.hi:
            return f"{self._value} = {self.lo}"
        return f"{self._value} BETWEEN {self.lo} AND {self.hi}"

    @property
    def english(self) -> str:
        if self._comparison:
            verbs = {"=": "equals", "<": "is below", ">": "is above", "<=": "is at most", ">=": "is at least"}
            return self._words.replace("minus", verbs[self._comparison])
        if self.lo is None or self.hi is None:
            return f"{self._words} is " + (f"at most {self.hi}" if self.lo is None else f"at least {self.lo}")
        return f"{self._words} is " + (f"{self.lo}" if self.lo == self.hi else f"from {self.lo} to {self.hi}")

    @property
    def _edges(self) -> list[int]:
        return [end + past for end, past in ((self.lo, 0), (self.hi, 1)) if end is not None]

    @cached_property
    def complexity(self) -> float:
        if self._comparison or self.lo == self.hi:
            return 0
        # Round edges win unless the neuron's own edge is sharp, so that a run has few near-copies.
        return 1 + sum(0 if edge % 10 == 0 else 1 if edge % 5 == 0 else 3 for edge in self._edges)

    @classmethod
    def cells(cls, terms: Sequence[Self], values: np.ndarray) -> np.ndarray:
        return np.searchsorted(sorted({edge for term in terms for edge in term._edges}), values, side="right")


@dataclass(frozen=True)
class Digits(Term):
    """The variable's last digits, padded with zeros, match a pattern such as "1_2"; "_" is any digit."""

    pattern: str

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(not self._is_difference, "its variable can be negative")
        valid = re.fullmatch(r"[0-9_]{1,6}", self.pattern) and self.pattern.strip("_")
        self._require(bool(valid), "its pattern must be up to 6 digits and underscores, with a digit")

    @property
    def _fixed(self) -> list[tuple[int, int]]:
        """(power of ten, digit) for each digit that is not a wildcard, highest first."""
        top = len(self.pattern) - 1
        return [(top - index, int(digit)) for index, digit in enumerate(self.pattern) if digit != "_"]

    def holds(self, values: np.ndarray) -> np.ndarray:
        return self.cells([self], values) == int(self.pattern.replace("_", "0"))

    def below_zero(self) -> Self:
        size = f"abs({self.variable})"
        self._require(size in VARIABLES, "its variable can be negative")
        return replace(self, variable=size)

    @property
    def sql(self) -> str:
        width = len(self.pattern)
        return f"printf('%0{width}d', {self._bracketed} % {10**width}) LIKE '{self.pattern}'"

    @property
    def english(self) -> str:
        digits = " and ".join(f"{DIGIT_NAMES[power]} digit {digit}" for power, digit in self._fixed)
        return f"{self._words} has {digits}"

    @property
    def complexity(self) -> float:
        return 1 + len(self._fixed)

    @property
    def shape(self) -> Hashable:
        return Digits, self.variable, tuple(power for power, _ in self._fixed)

    @classmethod
    def cells(cls, terms: Sequence[Self], values: np.ndarray) -> np.ndarray:
        sizes = np.abs(values)
        return reduce(operator.add, (sizes // 10**power % 10 * 10**power for power, _ in terms[0]._fixed))


@dataclass(frozen=True)
class OneOf(Term):
    """The variable takes one of a few values."""

    among: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_whole(*self.among)
        self._require(len(self.among) > 0, "it needs a value")
        object.__setattr__(self, "among", tuple(sorted(set(self.among))))

    def holds(self, values: np.ndarray) -> np.ndarray:
        return (values[..., None] == np.array(self.among)).any(-1)

    @property
    def sql(self) -> str:
        return one_of(self._value, self.among)

    @property
    def english(self) -> str:
        return f"{self._words} is {either(map(str, self.among))}"

    @property
    def complexity(self) -> float:
        return len(self.among)

    @classmethod
    def cells(cls, terms: Sequence[Self], values: np.ndarray) -> np.ndarray:
        named = sorted({value for term in terms for value in term.among})
        return np.where(np.isin(values, named), values, named[0] - 1)
