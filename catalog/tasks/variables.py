"""The quantities that heuristics speak about on every task. Each is named by its SQL."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Protocol

import numpy as np

from neuroncat.catalog.errors import NeuroncatError

DIGIT_NAMES = (
    *("units", "tens", "hundreds"),
    *(
        f"{prefix}{name}"
        for name in ("thousands", "millions", "billions", "trillions", "quadrillions")
        for prefix in ("", "ten-", "hundred-")
    ),
    "quintillions",
)
OPERAND_DIGITS = 9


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
    is_difference: bool = False
    last_digit: str | None = None  # what to call it, where that is a higher digit of a longer number


def whole_units(number: str, unit: int) -> str:
    """A number without the digits below a column."""
    return f"{number} // {unit}"


def endings(base: int, sign: str) -> str:
    """The sum or difference of the operands' digits below a column."""
    return f"a % {base} {sign} b % {base}"


def digit_column(unit: int, sign: str) -> str:
    """The sum or difference of the operands' digits in one column."""
    return f"a // {unit} % 10 {sign} b // {unit} % 10" if unit > 1 else endings(10, sign)


def _divided(values: np.ndarray, unit: int) -> np.ndarray:
    """Towards zero, as SQL divides. Likewise `np.fmod` is SQL's remainder, which keeps the sign."""
    return np.sign(values) * (np.abs(values) // unit)


def _shifted(number: Variable, power: int) -> Variable:
    name, owner = DIGIT_NAMES[power], number.words.removesuffix(" without its sign")
    return Variable(
        f"the number of whole {name} in {number.words}",
        lambda p: _divided(number.value(p), 10**power),
        last_digit=f"{owner}'s {name} digit",
    )


def _combined(sign: str, part: str, unit: int, base: int) -> Variable:
    """The sum or difference of `operand // unit % base`."""
    return Variable(
        f"the sum of the {part}s" if sign == "+" else f"a's {part} minus b's",
        lambda p: np.fmod(_divided(p.a, unit), base) + int(f"{sign}1") * np.fmod(_divided(p.b, unit), base),
        is_difference=sign == "-",
    )


def _by_column() -> Iterator[tuple[str, Variable]]:
    for (name, number), power in product(_NUMBERS.items(), range(1, len(DIGIT_NAMES))):
        yield whole_units(name, 10**power), _shifted(number, power)
    for power, sign in product(range(OPERAND_DIGITS), "+-"):
        yield digit_column(10**power, sign), _combined(sign, f"{DIGIT_NAMES[power]} digit", 10**power, 10)
    lengths = ("two", "three", "four", "five", "six", "seven", "eight")
    for (power, length), sign in product(enumerate(lengths, start=2), "+-"):
        yield endings(10**power, sign), _combined(sign, f"{length}-digit ending", 1, 10**power)


_NUMBERS = {
    "a": Variable("a", lambda p: p.a),
    "b": Variable("b", lambda p: p.b),
    "result": Variable("the result", lambda p: p.result),
    "abs(a)": Variable("a without its sign", lambda p: np.abs(p.a)),
    "abs(b)": Variable("b without its sign", lambda p: np.abs(p.b)),
    "abs(result)": Variable("the result without its sign", lambda p: np.abs(p.result)),
}
# The view `prompt_heuristics` in schema.sql computes them too.
VARIABLES = {
    **_NUMBERS,
    "a + b": Variable("a plus b", lambda p: p.a + p.b),
    "a - b": Variable("a minus b", lambda p: p.a - p.b, is_difference=True),
    "abs(a - b)": Variable("the gap between a and b", lambda p: np.abs(p.a - p.b)),
    "least(a, b)": Variable("the smaller operand", lambda p: np.minimum(p.a, p.b)),
    "greatest(a, b)": Variable("the larger operand", lambda p: np.maximum(p.a, p.b)),
    **dict(_by_column()),
}


def value_of(variable: str, problems: Quantities) -> np.ndarray:
    if variable not in VARIABLES:
        raise NeuroncatError(f"this task has no variable {variable!r}")
    return VARIABLES[variable].value(problems)
