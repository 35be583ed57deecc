"""Heuristics: a few validated terms joined by AND. Mask, SQL and English all derive from the terms.

    Range("a", 150, 180) & Residues("result", 10, (2, 3, 4))

Stored text is only ever shown. What is evaluated is rebuilt from the terms, which check themselves.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import groupby
from typing import Any

from neuroncat.catalog.heuristics.conditions import Heuristic, Term
from neuroncat.catalog.heuristics.cycles import Residues, Wave
from neuroncat.catalog.heuristics.plain_terms import Digits, OneOf, Range

__all__ = [
    "Digits",
    "Heuristic",
    "OneOf",
    "Range",
    "Residues",
    "Term",
    "Wave",
    "from_term_rows",
    "term_from_row",
]


def term_from_row(row: Mapping[str, Any]) -> Term:
    """The term that a row of `heuristic_terms` stores."""
    residues, among = row.get("residues") or (), row.get("among")
    plain = map(row.get, ("lo", "hi", "modulus", "pattern", "frequency"))
    return _term(row["variable"], tuple(residues), None if among is None else tuple(among), *plain)


@lru_cache(maxsize=2**14, typed=True)  # a run's heuristics share most of their terms, and each checks itself
def _term(
    variable: str,
    remainders: tuple[int, ...],
    among: tuple[int, ...] | None,
    lo: int | None,
    hi: int | None,
    modulus: int | None,
    pattern: str | None,
    frequency: int | None,
) -> Term:
    if modulus is not None:
        residues = tuple(each for each in remainders if each >= 0)
        term = Residues(variable, modulus, residues, signed=len(residues) < len(remainders))
        return term if frequency is None else Wave.through(term, frequency)
    if pattern is not None:
        return Digits(variable, pattern)
    return Range(variable, lo, hi) if among is None else OneOf(variable, among)


def from_term_rows(rows: Iterable[Mapping[str, Any]]) -> dict[str, Heuristic]:
    """Heuristics by their text, from rows of `heuristic_terms` in order of heuristic and term."""
    by_text = groupby(rows, key=lambda row: row["heuristic"])
    return {text: Heuristic(tuple(map(term_from_row, terms))) for text, terms in by_text}
