"""Terms that come round again: sets of residues, and the crests of a wave.

SQL's remainder has the sign of the dividend, so `a % 10 = 3` does not hold for -7. A term's mask always follows its SQL.
A `signed` term is worded so that it carries on below zero, and a run uses that form wherever a variable goes negative.
"""

import math
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from neuroncat.catalog.heuristics.conditions import Term, either, number_columns, one_of
from neuroncat.catalog.tasks.variables import VARIABLES


@dataclass(frozen=True)
class Cyclic(Term):
    modulus: int
    signed: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_whole(self.modulus)
        self._require(2 <= self.modulus <= 10_000, "its modulus must be from 2 to 10,000")
        if self._is_difference:
            object.__setattr__(self, "signed", True)

    @property
    @abstractmethod
    def _members(self) -> np.ndarray:
        """[modulus]: whether it holds on each residue."""

    @property
    @abstractmethod
    def _window(self) -> tuple[int, int] | None:
        """The first and last remainder, if the SQL names a stretch of them. It may go round through 0."""

    def holds(self, values: np.ndarray) -> np.ndarray:
        # A negative remainder counts from the end of the table. Unsigned, only NOT BETWEEN is true of it.
        table = np.zeros(2 * self.modulus, dtype=bool)
        table[: self.modulus] = self._members
        if self.signed:
            table[self.modulus :] = table[: self.modulus]
        elif (window := self._window) and window[0] > window[1]:
            table[self.modulus :] = True
        return table[np.fmod(values, self.modulus)]

    def below_zero(self) -> Self:
        return replace(self, signed=True)

    @property
    def row(self) -> dict[str, Any]:
        """`residues` are the values of SQL's `variable % modulus` on which it holds."""
        remainders = np.arange(1 - self.modulus if self.signed else 0, self.modulus)
        residues = remainders[self.holds(remainders)].tolist()
        return {"variable": self.variable, "modulus": self.modulus, "residues": residues}

    @property
    def _dividend(self) -> str:
        return f"({self._bracketed} % {self.modulus} + {self.modulus})" if self.signed else self._bracketed

    def _between(self, left: str, first: int, last: int) -> str:
        if first <= last:
            return f"{left} BETWEEN {first} AND {last}"
        return f"{left} NOT BETWEEN {last + 1} AND {first - 1}"


@dataclass(frozen=True)
class Residues(Cyclic):
    """variable % modulus is one of the residues."""

    residues: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_whole(*self.residues)
        object.__setattr__(self, "residues", tuple(sorted(set(self.residues))))
        proper = 0 < len(self.residues) < self.modulus
        self._require(
            proper and self.residues[0] >= 0 and self.residues[-1] < self.modulus,
            "it needs some, but not all, of the residues from 0 to modulus - 1",
        )
        if self.residues == (0,):  # a multiple is one on either side of zero
            object.__setattr__(self, "signed", False)

    @property
    def _members(self) -> np.ndarray:
        members = np.zeros(self.modulus, dtype=bool)
        members[list(self.residues)] = True
        return members

    @cached_property
    def _starts(self) -> list[int]:
        """Where each stretch of neighbouring residues begins, going round the circle."""
        members = set(self.residues)
        return [residue for residue in self.residues if (residue - 1) % self.modulus not in members]

    @property
    def _window(self) -> tuple[int, int] | None:
        """Where the residues form one stretch that is too long to list."""
        if self.modulus <= 10 or len(self.residues) < 4 or len(self._starts) > 1:
            return None
        return self._starts[0], (self._starts[0] + len(self.residues) - 1) % self.modulus

    @cached_property
    def sql(self) -> str:
        left = f"{self._dividend} % {self.modulus}"
        return self._between(left, *self._window) if self._window else one_of(left, self.residues)

    @property
    def english(self) -> str:
        width = 0 if self.signed else {10: 1, 100: 2, 1000: 3}.get(self.modulus, 0)  # -7 does not end in 3
        if self.modulus == 2:
            return f"{self._words} is {'odd' if self.residues[0] else 'even'}"
        if self.residues == (0,) and not width:
            return f"{self._words} is a multiple of {self.modulus}"
        if self._window:
            first, last = self._window
            choices = f"{first:0{width or ''}} {'to' if first < last else 'round to'} {last:0{width or ''}}"
        else:
            choices = either(f"{residue:0{width or ''}}" for residue in self.residues)
        if width == 1 and self.variable in VARIABLES and (digit := VARIABLES[self.variable].last_digit):
            return f"{digit} is {choices}"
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
        modulus = terms[0].modulus
        every = np.r_[:modulus, -modulus:0] if values.min() < 0 else np.arange(modulus)
        return number_columns(np.array([term.holds(every) for term in terms]))[np.fmod(values, modulus)]


@dataclass(frozen=True)
class Wave(Cyclic):
    """The crests of a wave of period modulus / frequency: (frequency * variable) % modulus is from first to last.

    If first is above last, the stretch goes round through 0.
    """

    frequency: int
    first: int
    last: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_whole(self.frequency, self.first, self.last)
        self._require(
            0 < self.frequency < self.modulus and math.gcd(self.frequency, self.modulus) == 1,
            "its frequency must be below its modulus, and share no factor with it",
        )
        self._require(
            0 <= self.first < self.modulus and 0 <= self.last < self.modulus and self._length < self.modulus,
            "first to last must be some, but not all, of the residues from 0 to modulus - 1",
        )

    @classmethod
    def through(cls, residues: Residues, frequency: int) -> Self:
        """The wave of this frequency whose crests are these residues."""
        residues._require_whole(frequency)
        turned = replace(
            residues, residues=tuple(frequency * each % residues.modulus for each in residues.residues)
        )
        residues._require(len(turned._starts) == 1, f"it is no wave of frequency {frequency}")
        [first] = turned._starts
        last = (first + len(turned.residues) - 1) % turned.modulus
        return cls(turned.variable, turned.modulus, frequency, first, last, signed=turned.signed)

    @property
    def _length(self) -> int:
        return (self.last - self.first) % self.modulus + 1

    @property
    def _members(self) -> np.ndarray:
        return (np.arange(self.modulus) * self.frequency - self.first) % self.modulus < self._length

    @property
    def _window(self) -> tuple[int, int]:
        return self.first, self.last

    @property
    def row(self) -> dict[str, Any]:
        return super().row | {"frequency": self.frequency}

    @property
    def in_task_vocabulary(self) -> bool:
        return self.frequency > 1 or super().in_task_vocabulary  # one crest is said better as a range

    @cached_property
    def sql(self) -> str:
        dividend = self._bracketed if self._window == (0, 0) else self._dividend
        if "//" in dividend and not dividend.startswith("("):
            dividend = f"({dividend})"
        turned = f"({self.frequency} * {dividend})" if self.frequency > 1 else dividend
        return self._between(f"{turned} % {self.modulus}", *self._window)

    @property
    def english(self) -> str:
        crest = (self.first + (self._length - 1) / 2) % self.modulus / self.frequency
        period = f"{self.modulus}/{self.frequency}".removesuffix("/1")
        return (
            f"{self._words} is in the top {self._length / self.modulus:.0%} of a wave of period {period}"
            f" that peaks at {round(crest, 2):g}"
        )

    @property
    def complexity(self) -> float:
        return 1

    @property
    def shape(self) -> Hashable:
        return Wave, self.variable, self.modulus, self.frequency

    @classmethod
    def cells(cls, terms: Sequence[Self], values: np.ndarray) -> np.ndarray:
        """Every residue apart, so that all frequencies can share their groups."""
        modulus = terms[0].modulus
        return values % modulus if all(term.signed for term in terms) else np.fmod(values, modulus)
