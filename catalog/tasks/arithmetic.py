"""The four operators, grids of operand pairs, and the quantities that heuristics speak about."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from neuroncat.catalog.errors import NeuroncatError

MAX_OPERAND = 999_999_999  # so that every product fits a 64-bit integer
MAX_SIDE = 2_000


@dataclass(frozen=True)
class Operator:
    name: str
    symbol: str
    word: str
    spellings: tuple[str, ...]
    apply: Callable[[np.ndarray, np.ndarray], np.ndarray]  # negative where there is no answer


OPERATORS = {
    operator.name: operator
    for operator in (
        Operator("add", "+", "plus", (), np.add),
        Operator("sub", "-", "minus", ("−", "–"), np.subtract),
        Operator("mul", "*", "times", ("×", "x", "·"), np.multiply),
        Operator("div", "/", "divided by", ("÷", "//"), lambda a, b: np.where(b, a // np.maximum(b, 1), -1)),
    )
}


def find_operator(text: str) -> Operator:
    """The operator with this name or sign."""
    for operator in OPERATORS.values():
        if text.strip().lower() in (operator.name, operator.symbol, operator.word, *operator.spellings):
            return operator
    raise NeuroncatError(f"unknown operator {text!r}: choose from {', '.join(OPERATORS)}")


@dataclass(frozen=True)
class Variable:
    words: str
    value: Callable[["Problems"], np.ndarray]
    signed: bool = False


# Each key is the variable's SQL. The view `prompt_heuristics` in schema.sql lists them too.
VARIABLES = {
    "a": Variable("a", lambda p: p.a),
    "b": Variable("b", lambda p: p.b),
    "result": Variable("the result", lambda p: p.result),
    "a + b": Variable("a plus b", lambda p: p.a + p.b),
    "a - b": Variable("a minus b", lambda p: p.a - p.b, signed=True),
    "abs(a - b)": Variable("the gap between a and b", lambda p: np.abs(p.a - p.b)),
    "least(a, b)": Variable("the smaller operand", lambda p: np.minimum(p.a, p.b)),
    "greatest(a, b)": Variable("the larger operand", lambda p: np.maximum(p.a, p.b)),
    "a % 10 + b % 10": Variable("the sum of the units digits", lambda p: p.a % 10 + p.b % 10),
    "a % 10 - b % 10": Variable("a's units digit minus b's", lambda p: p.a % 10 - p.b % 10, signed=True),
    "a % 100 + b % 100": Variable("the sum of the two-digit endings", lambda p: p.a % 100 + p.b % 100),
    "a % 100 - b % 100": Variable("a's two-digit ending minus b's", lambda p: p.a % 100 - p.b % 100, True),
}


@dataclass(frozen=True, eq=False)
class Problems:
    """Operand pairs under one operator. `problems["a - b"]` gives a variable's value for each pair."""

    operator: Operator
    a: np.ndarray
    b: np.ndarray
    _values: dict[str, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def grid(cls, operator: Operator, lo: int, hi: int) -> Self:
        """Every pair of lo..hi that has an answer, ordered by a, then b."""
        side = np.arange(lo, hi + 1, dtype=np.int64)
        square = cls(operator, np.repeat(side, len(side)), np.tile(side, len(side)))
        return square.take(square.result >= 0)

    @property
    def result(self) -> np.ndarray:
        if "result" not in self._values:
            self._values["result"] = self.operator.apply(self.a, self.b)
        return self._values["result"]

    def take(self, which: np.ndarray | slice) -> Self:
        return type(self)(self.operator, self.a[which], self.b[which])

    def among(self, pairs: Iterable[tuple[int, int]]) -> np.ndarray:
        """Which of the problems are these (a, b)."""
        return np.isin(self.a << 32 | self.b, [a << 32 | b for a, b in pairs])

    def __getitem__(self, variable: str) -> np.ndarray:
        if variable not in self._values:
            self._values[variable] = VARIABLES[variable].value(self)
        return self._values[variable]

    def __len__(self) -> int:
        return len(self.a)


def parse_operands(operands: str | tuple[int, int]) -> tuple[int, int]:
    """The ends, both included, of a range such as "0-99"."""
    text = operands if isinstance(operands, str) else "-".join(map(str, operands))
    match = re.fullmatch(r"\s*(\d{1,30})\s*(?:-|–|\.\.|:|to)\s*(\d{1,30})\s*", text)
    if not match:
        raise NeuroncatError(f"operands {text!r} are not a range of non-negative whole numbers such as 0-99")
    lo, hi = map(int, match.groups())
    if lo > hi:
        raise NeuroncatError(f"the operand range {lo}-{hi} is reversed: did you mean {hi}-{lo}?")
    if hi > MAX_OPERAND or hi - lo >= MAX_SIDE:
        raise NeuroncatError(
            f"the operand range {lo}-{hi} is too large: at most {MAX_SIDE:,} values, up to {MAX_OPERAND:,}"
        )
    return lo, hi


def parse_problem(text: str) -> Problems:
    """One problem as people type it: "36+59", "36 + 59 =", "6 × 7"."""
    match = re.fullmatch(r"\s*(\d{1,9})([^\d=]{1,20})(\d{1,9})\s*=?\s*\??\s*", text)
    if not match:
        raise NeuroncatError(
            f"{text!r} is not a problem such as '36 + 59', with operands of at most 9 digits"
        )
    problem = Problems(find_operator(match[2].strip()), np.array([int(match[1])]), np.array([int(match[3])]))
    if problem.result[0] < 0:
        raise NeuroncatError(f"{text.strip()!r} has no non-negative answer, so no run covers it")
    return problem
