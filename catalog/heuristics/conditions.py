"""What every term can do, and a heuristic: a few terms joined by AND."""

import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cache, reduce
from itertools import repeat
from typing import Any, Self

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.tasks.task import Problems, Task
from neuroncat.catalog.tasks.variables import VARIABLES

MAX_TERMS = 4
OWN_VARIABLE = re.compile(r"[a-z][a-z0-9_]*")
WHOLE = int, np.integer
MOST_LISTED = 6  # words; a longer stretch is told by its ends


@dataclass(frozen=True)
class Term(ABC):
    """One condition on one variable: a built-in one, or one that the task names."""

    variable: str

    def __post_init__(self) -> None:
        if self.variable not in VARIABLES:
            named = isinstance(self.variable, str) and OWN_VARIABLE.fullmatch(self.variable)
            self._require(
                bool(named), "its variable must be a built-in one, such as 'a - b', or a task's own"
            )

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

    @property
    def row(self) -> dict[str, Any]:
        """Its columns of `stored_terms`."""
        return asdict(self)

    @property
    def in_task_vocabulary(self) -> bool:
        """It says something that only its task would: of two wordings of one rule, this is the telling one."""
        return self.variable not in VARIABLES

    def below_zero(self) -> "Term":
        """The wording that it needs where its variable takes negative values."""
        return self

    def describe(self, task: Task) -> str:
        """In English, with the task's words where its variable's values are words."""
        words = task.words(self.variable)
        codes = np.flatnonzero(self.holds(np.arange(len(words)))).tolist() if words else []
        if not codes:
            return self.english
        if len(codes) > MOST_LISTED and codes[-1] - codes[0] + 1 == len(codes):
            return f"{self._words} is from {words[codes[0]]} to {words[codes[-1]]}"
        return f"{self._words} is {either(words[code] for code in codes)}"

    def __and__(self, other: "Term | Heuristic") -> "Heuristic":
        return Heuristic((self, other) if isinstance(other, Term) else (self, *Heuristic.of(other).terms))

    @property
    def _words(self) -> str:
        return VARIABLES[self.variable].words if self.variable in VARIABLES else self.variable

    @property
    def _value(self) -> str:
        """The variable in SQL on `prompts`."""
        return self.variable if self.variable in VARIABLES else f"variables['{self.variable}']"

    @property
    def _bracketed(self) -> str:
        """The same, ready for a multiplication or a remainder."""
        adds = not self.variable.endswith(")") and (" + " in self.variable or " - " in self.variable)
        return f"({self._value})" if adds else self._value

    @property
    def _is_difference(self) -> bool:
        return self.variable in VARIABLES and VARIABLES[self.variable].is_difference

    def _require(self, condition: bool, reason: str) -> None:
        if not condition:
            raise NeuroncatError(f"{self!r} is not a valid term: {reason}")

    def _require_whole(self, *numbers: object) -> None:
        whole = all(map(isinstance, numbers, repeat(WHOLE)))
        self._require(whole, "it needs whole numbers")


@dataclass(frozen=True)
class Heuristic:
    """A condition on a, b, the result and a task's own variables."""

    terms: tuple[Term, ...]

    def __post_init__(self) -> None:
        if not 1 <= len(self.terms) <= MAX_TERMS:
            raise NeuroncatError(f"a heuristic has 1 to {MAX_TERMS} terms, not {len(self.terms)}")

    @classmethod
    def of(cls, rule: "Heuristic | Term") -> "Heuristic":
        if not isinstance(rule, (Heuristic, Term)):
            raise NeuroncatError(
                f"{rule!r} is not a rule: build one from Range, Residues, Wave, Digits or OneOf"
            )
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

    def describe(self, task: Task) -> str:
        """As `english`, but with the task's words: "a is Monday or Tuesday"."""
        return " and ".join(term.describe(task) for term in self.terms)

    @property
    def variable(self) -> str:
        """What it reads: "a", "b", "result", "a, b", and so on."""
        return _read_by(tuple([term.variable for term in self.terms]))

    def reads_only_operands(self, problems: Problems) -> bool:
        """It does none of the model's arithmetic: it names neither the result nor a sum or a difference.

        A task's own variable may be either, so it does not count as an operand. Nor does the result by another name,
        as the larger operand is when the task asks for it.
        """
        return all(
            term.variable in VARIABLES
            and not re.search(r"result|[-+]", term.variable)
            and not np.array_equal(problems[term.variable], problems.result)
            for term in self.terms
        )

    @property
    def complexity(self) -> float:
        return sum(term.complexity for term in self.terms) + 2 * (len(self.terms) - 1)


def number_columns(masks: np.ndarray) -> np.ndarray:
    """For masks [rules, cases], a number for each case that it shares with those that no rule tells from it."""
    numbers: dict[bytes, int] = {}
    return np.array(
        [numbers.setdefault(case.tobytes(), len(numbers)) for case in np.packbits(masks, axis=0).T]
    )


def one_of(left: str, values: Sequence[int]) -> str:
    return f"{left} = {values[0]}" if len(values) == 1 else f"{left} IN ({', '.join(map(str, values))})"


def either(choices: Iterable[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last


@cache
def _read_by(variables: tuple[str, ...]) -> str:
    names = (re.findall(r"\b(?:a|b|result)\b", each) or [each] for each in variables)
    return ", ".join(sorted({name for some in names for name in some}))
