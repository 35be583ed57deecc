"""Heuristics: a few validated terms joined by AND. Mask, SQL and English all derive from the terms.

    Range("a", 150, 180) & Residues("result", 10, (2, 3, 4))

Stored text is only ever shown. What is evaluated is rebuilt from the terms, which check themselves.
"""

from collections.abc import Iterable, Mapping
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
    if row.get("modulus") is not None:
        remainders = row["residues"] or ()
        residues = tuple(each for each in remainders if each >= 0)
        term = Residues(row["variable"], row["modulus"], residues, signed=len(residues) < len(remainders))
        return term if row.get("frequency") is None else Wave.through(term, row["frequency"])
    if row.get("pattern") is not None:
        return Digits(row["variable"], row["pattern"])
    if row.get("among") is not None:
        return OneOf(row["variable"], tuple(row["among"]))
    return Range(row["variable"], row.get("lo"), row.get("hi"))


def from_term_rows(rows: Iterable[Mapping[str, Any]]) -> dict[str, Heuristic]:
    """Heuristics by their text, from rows of `heuristic_terms` in order of heuristic and term."""
    by_text = groupby(rows, key=lambda row: row["heuristic"])
    return {text: Heuristic(tuple(map(term_from_row, terms))) for text, terms in by_text}
