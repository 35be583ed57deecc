"""Heuristics: a few validated terms joined by AND. Mask, SQL and English all derive from the terms.

    Range("a", 150, 180) & Residues("result", 10, (2, 3, 4))

Stored text is only ever shown. What is evaluated is rebuilt from the terms, which check themselves.
"""

import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from itertools import groupby
from typing import Any, Self

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.tasks.task import Problems
from neuroncat.catalog.tasks.variables import VARIABLES

MAX_TERMS = 4
DIGIT_NAMES = ("units", "tens", "hundreds", "thousands", "ten-thousands", "hundred-thousands")


@dataclass(frozen=True)
class Term(ABC):
    """One condition on one variable."""

    variable: str

    def __post_init__(self) -> None:
        self._require(self.variable in VARIABLES, f"its variable must be one of: {'; '.join(VARIABLES)}")

    @abstractmethod
    def holds(self, values: np.ndarray) -> np.ndarray: ...

    @property
    @abstractmethod
    def sql(self) -> str: ...

    @property
    @abstractmethod
    def english(self) -> str: ...

    @property
    @abstractmethod
    def complexity(self) -> float:
        """How much there is to say. Each point must buy about 1% more variance to be preferred."""

    @property
    def shape(self) -> Hashable:
        """Terms of one shape split the values along the same few lines."""
        return type(self), self.variable

    @classmethod
    @abstractmethod
    def cells(cls, terms: Sequence[Self], values: np.ndarray) -> np.ndarray:
        """A code for each value, such that no term of this shape tells two values of one code apart."""

    def __and__(self, other: "Term | Heuristic") -> "Heuristic":
        return Heuristic((self, *Heuristic.of(other).terms))

    @property
    def _words(self) -> str:
        return VARIABLES[self.variable].words

    @property
    def _bracketed(self) -> str:
        return self.variable if self.variable.isalpha() or "(" in self.variable else f"({self.variable})"

    def _require(self, condition: bool, reason: str) -> None:
        if not condition:
            raise NeuroncatError(f"{self!r} is not a valid term: {reason}")

    def _require_whole(self, *numbers: object) -> None:
        whole = all(isinstance(number, int | np.integer) for number in numbers)
        self._require(whole, "it needs whole numbers")

    def _require_unsigned(self) -> None:
        self._require(not VARIABLES[self.variable].signed, "its variable can be negative")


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
        return signs.get((self.lo, self.hi)) if VARIABLES[self.variable].signed else None

    @cached_property
    def sql(self) -> str:
        if self._comparison:
            return self.variable.replace("-", self._comparison)
        if self.lo is None or self.hi is None:
            return f"{self.variable} <= {self.hi}" if self.lo is None else f"{self.variable} >= {self.lo}"
        if self.lo == self.hi:
            return f"{self.variable} = {self.lo}"
        return f"{self.variable} BETWEEN {self.lo} AND {self.hi}"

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
class Residues(Term):
    """variable % modulus is one of the residues."""

    modulus: int
    residues: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_whole(self.modulus, *self.residues)
        self._require_unsigned()
        object.__setattr__(self, "residues", tuple(sorted(set(self.residues))))
        self._require(2 <= self.modulus <= 10_000, "its modulus must be from 2 to 10,000")
        proper = 0 < len(self.residues) < self.modulus
        self._require(
            proper and self.residues[0] >= 0 and self.residues[-1] < self.modulus,
            "it needs some, but not all, of the residues from 0 to modulus - 1",
        )

    def holds(self, values: np.ndarray) -> np.ndarray:
        member = np.zeros(self.modulus, dtype=bool)
        member[list(self.residues)] = True
        return member[values % self.modulus]

    @cached_property
    def _starts(self) -> list[int]:
        """Where each stretch of neighbouring residues begins, going round the circle."""
        members = set(self.residues)
        return [residue for residue in self.residues if (residue - 1) % self.modulus not in members]

    @property
    def _window(self) -> tuple[int, int] | None:
        """First and last residue, where they form one stretch that is too long to list."""
        if len(self._starts) > 1 or self.modulus <= 10 or len(self.residues) < 4:
            return None
        return self._starts[0], (self._starts[0] + len(self.residues) - 1) % self.modulus

    @cached_property
    def sql(self) -> str:
        left = f"{self._bracketed} % {self.modulus}"
        if not self._window:
            return _one_of(left, self.residues)
        first, last = self._window
        if first < last:
            return f"{left} BETWEEN {first} AND {last}"
        return f"{left} NOT BETWEEN {last + 1} AND {first - 1}"

    @property
    def english(self) -> str:
        width = {10: 1, 100: 2, 1000: 3}.get(self.modulus, 0)
        if self.modulus == 2:
            return f"{self._words} is {'odd' if self.residues[0] else 'even'}"
        if self.residues == (0,) and not width:
            return f"{self._words} is a multiple of {self.modulus}"
        if self._window:
            first, last = self._window
            choices = f"{first:0{width}} {'to' if first < last else 'round to'} {last:0{width}}"
        else:
            choices = _either(f"{residue:0{width}}" for residue in self.residues)
        return (
            f"{self._words} ends in {choices}" if width else f"{self._words} mod {self.modulus} is {choices}"
        )

    @cached_property
    def complexity(self) -> float:
        return len(self._starts) + (0 if 10 % self.modulus == 0 else 1)

    @property
    def shape(self) -> Hashable:
        return Residues, self.variable, self.modulus

    @classmethod
    def cells(cls, terms: Sequence[Self], values: np.ndarray) -> np.ndarray:
        every = np.arange(terms[0].modulus)
        return number_columns(np.array([term.holds(every) for term in terms]))[values % len(every)]


@dataclass(frozen=True)
class Digits(Term):
    """The variable's last digits, padded with zeros, match a pattern such as "1_2"; "_" is any digit."""

    pattern: str

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_unsigned()
        valid = re.fullmatch(r"[0-9_]{1,6}", self.pattern) and self.pattern.strip("_")
        self._require(bool(valid), "its pattern must be up to 6 digits and underscores, with a digit")

    @property
    def _fixed(self) -> list[tuple[int, int]]:
        """(power of ten, digit) for each digit that is not a wildcard, highest first."""
        top = len(self.pattern) - 1
        return [(top - index, int(digit)) for index, digit in enumerate(self.pattern) if digit != "_"]

    def holds(self, values: np.ndarray) -> np.ndarray:
        return self.cells([self], values) == int(self.pattern.replace("_", "0"))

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
        return reduce(operator.add, (values // 10**power % 10 * 10**power for power, _ in terms[0]._fixed))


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
        return _one_of(self.variable, self.among)

    @property
    def english(self) -> str:
        return f"{self._words} is {_either(map(str, self.among))}"

    @property
    def complexity(self) -> float:
        return len(self.among)

    @classmethod
    def cells(cls, terms: Sequence[Self], values: np.ndarray) -> np.ndarray:
        named = sorted({value for term in terms for value in term.among})
        return np.where(np.isin(values, named), values, named[0] - 1)


@dataclass(frozen=True)
class Heuristic:
    """A condition on a, b and the result."""

    terms: tuple[Term, ...]

    def __post_init__(self) -> None:
        if not 1 <= len(self.terms) <= MAX_TERMS:
            raise NeuroncatError(f"a heuristic has 1 to {MAX_TERMS} terms, not {len(self.terms)}")

    @classmethod
    def of(cls, rule: "Heuristic | Term") -> "Heuristic":
        if not isinstance(rule, (Heuristic, Term)):
            raise NeuroncatError(f"{rule!r} is not a rule: build one from Range, Residues, Digits or OneOf")
        return rule if isinstance(rule, Heuristic) else cls((rule,))

    def __and__(self, other: "Term | Heuristic") -> "Heuristic":
        return Heuristic(self.terms + Heuristic.of(other).terms)

    def mask(self, problems: Problems) -> np.ndarray:
        return reduce(operator.and_, (term.holds(problems[term.variable]) for term in self.terms))

    @property
    def sql(self) -> str:
        return " AND ".join(term.sql for term in self.terms)

    @property
    def english(self) -> str:
        return " and ".join(term.english for term in self.terms)

    @property
    def variable(self) -> str:
        """What it reads: "a", "b", "result", "a, b", and so on."""
        return _operands_in(" ".join([term.variable for term in self.terms]))

    @property
    def reads_only_operands(self) -> bool:
        """It does none of the model's arithmetic: it names neither the result nor a sum or a difference."""
        return not any(re.search(r"result|[-+]", term.variable) for term in self.terms)

    @property
    def complexity(self) -> float:
        return sum(term.complexity for term in self.terms) + 2 * (len(self.terms) - 1)


def term_from_row(row: Mapping[str, Any]) -> Term:
    """The term that a row of `heuristic_terms` stores."""
    if row.get("modulus") is not None:
        return Residues(row["variable"], row["modulus"], tuple(row["residues"] or ()))
    if row.get("pattern") is not None:
        return Digits(row["variable"], row["pattern"])
    if row.get("among") is not None:
        return OneOf(row["variable"], tuple(row["among"]))
    return Range(row["variable"], row.get("lo"), row.get("hi"))


def from_term_rows(rows: Iterable[Mapping[str, Any]]) -> dict[str, Heuristic]:
    """Heuristics by their text, from rows of `heuristic_terms` in order of heuristic and term."""
    by_text = groupby(rows, key=lambda row: row["heuristic"])
    return {text: Heuristic(tuple(map(term_from_row, terms))) for text, terms in by_text}


def number_columns(masks: np.ndarray) -> np.ndarray:
    """For masks [rules, cases], a number for each case that it shares with those that no rule tells from it."""
    numbers: dict[bytes, int] = {}
    return np.array(
        [numbers.setdefault(case.tobytes(), len(numbers)) for case in np.packbits(masks, axis=0).T]
    )


@cache
def _operands_in(sql: str) -> str:
    return ", ".join(sorted(set(re.findall(r"\b(?:a|b|result)\b", sql))))


def _one_of(left: str, values: tuple[int, ...]) -> str:
    return f"{left} = {values[0]}" if len(values) == 1 else f"{left} IN ({', '.join(map(str, values))})"


def _either(choices: Iterable[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last
