"""The quantities that heuristics speak about on every task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from neuroncat.catalog.errors import NeuroncatError


class Quantities(Protocol):
    """What variables are computed from: `Problems`."""

    @property
    def a(self) -> np.ndarray: ...

    @property
    def b(self) -> np.ndarray: ...

    @property
    def result(self) -> np.ndarray: ...


@dataclass(frozen=True)
class Variable:
    words: str
    value: Callable[[Quantities], np.ndarray]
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


def value_of(variable: str, problems: Quantities) -> np.ndarray:
    if variable not in VARIABLES:
        raise NeuroncatError(f"this task has no variable {variable!r}")
    return VARIABLES[variable].value(problems)
