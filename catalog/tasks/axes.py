"""An axis: the values that one operand takes, and how people write them down."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from neuroncat.catalog.errors import NeuroncatError

MAX_OPERAND = 999_999_999  # so that every product fits a 64-bit integer
MAX_SIDE = 2_000
_RANGE = re.compile(
    r"(?P<lo>-?\d{1,30})(?:\s*(?:-|–|\.\.|:|to)\s*(?P<hi>-?\d{1,30})(?:\s*(?:by|step)\s*(?P<step>\d{1,30}))?)?"
)

# Text such as "0-99", "0-990 by 10" or "1,2,5"; both ends as a tuple; a range; or a list of numbers or of words.
Values = str | Sequence[int] | Sequence[str] | np.ndarray


@dataclass(frozen=True, eq=False)
class Axis:
    codes: np.ndarray  # ascending. A number is its own code, and a word's is its position
    words: tuple[str, ...] | None = None
    sampled: bool = False  # the values were drawn from a larger range

    def __len__(self) -> int:
        return len(self.codes)

    def __str__(self) -> str:
        first, last = self.texts(self.codes[[0, -1]])
        if len(self) == 1:
            return first
        if self.words:
            return f"{first} to {last}"
        if not self.consecutive:
            return f"{len(self):,} {'sampled ' * self.sampled}values from {first} to {last}"
        return f"{first}-{last}" if self.codes[0] >= 0 else f"{first} to {last}"

    @property
    def consecutive(self) -> bool:
        return bool(self.codes[-1] - self.codes[0] + 1 == len(self))

    def texts(self, codes: np.ndarray) -> list[str]:
        return [self.words[code] if self.words else str(code) for code in codes.tolist()]

    def has(self, codes: np.ndarray) -> np.ndarray:
        return np.isin(codes, self.codes)

    def positions(self, codes: np.ndarray) -> np.ndarray:
        found = np.searchsorted(self.codes, codes).clip(max=len(self) - 1)
        if (strange := self.codes[found] != codes).any():
            raise NeuroncatError(f"{codes[strange][0]} is not among this task's values, which are {self}")
        return found


def read_values(given: Values, name: str) -> range | list[int] | list[str]:
    """Numbers in ascending order, or words. A range stays a range, so it may be of any size."""
    if isinstance(given, tuple) and len(given) == 2 and all(map(_is_whole, given)):
        given = f"{given[0]} to {given[1]}"
    values: Any = _read_text(given, name) if isinstance(given, str) else given
    if isinstance(values, range):
        values = values[::-1] if values.step < 0 else values
    elif isinstance(values, list | tuple | np.ndarray):
        values = _read_list(list(values), name)
    else:
        raise NeuroncatError(f"{name} must be a range such as '0-99', or a list, not {given!r}")
    if not values:
        raise NeuroncatError(f"{name} has no values")
    if not isinstance(values[0], str) and max(-values[0], values[-1]) > MAX_OPERAND:
        raise NeuroncatError(f"{name} {given} is too large: an operand has at most 9 digits")
    return values


def _read_text(text: str, name: str) -> range | list[int]:
    parts = [_RANGE.fullmatch(part.strip()) for part in text.replace("−", "-").split(",")]
    # In "1,000-9,999" the commas are not meant as a list's.
    if not all(parts) or re.search(r",0\d", text):
        raise NeuroncatError(
            f"{name} {text!r} is not a range of whole numbers such as 0-99, -9 to 9 or 0-990 by 10,"
            " nor a list such as 2,3,5"
        )
    ranges = []
    for part in filter(None, parts):
        lo, hi, step = int(part["lo"]), int(part["hi"] or part["lo"]), int(part["step"] or 1)
        if lo > hi:
            raise NeuroncatError(f"the operand range {lo}-{hi} is reversed: did you mean {hi}-{lo}?")
        if not step or (len(parts) > 1 and hi - lo >= MAX_SIDE * step):
            raise NeuroncatError(f"{name} {text!r} has too many values for a list: at most {MAX_SIDE:,}")
        ranges.append(range(lo, hi + 1, step))
    return ranges[0] if len(ranges) == 1 else [value for each in ranges for value in each]


def _read_list(values: list[Any], name: str) -> list[int] | list[str]:
    if all(map(_is_whole, values)):
        values = sorted(map(int, values))
    elif not all(isinstance(value, str) and value.strip() and value.isprintable() for value in values):
        raise NeuroncatError(f"{name} must list either whole numbers or words, each word on one line")
    elif all(re.fullmatch(r"\s*-?\d{1,18}\s*", value) for value in values) and not _count_from_zero(values):
        raise NeuroncatError(
            f"{name} lists numbers in quotes, whose codes would be their positions: drop the quotes"
        )
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise NeuroncatError(f"{name} lists {repeated[0]!r} twice")
    return [str(value) if isinstance(value, str) else value for value in values]


def _count_from_zero(texts: list[str]) -> bool:
    """As 00, 01, 02 and 0, 1, 10 do. Each such text's code is the number that it spells."""
    spelt = [str(int(text)) for text in texts]
    return any(spelt == [np.base_repr(code, base) for code in range(len(texts))] for base in range(2, 11))


def _is_whole(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)
