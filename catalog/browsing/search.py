"""What a search asks for: some neurons, a modulus, a number, a problem, a condition on prompts, or else words.

A condition finds rules by the prompts that they cover, not by their text. A rule's *match* is the correlation
of its prompts with the condition's: 1 for the same prompts, and about 0.5 for "ends in 2, 6 or 7" against "ends in 7".
"""

import re
from dataclasses import dataclass
from functools import cache, lru_cache, reduce

import numpy as np
from sqlalchemy import ColumnElement, and_, column, func, literal, or_, select, table, true, tuple_
from sqlalchemy.types import Boolean, Integer, String

from neuroncat.catalog import compose
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.heuristics import Term
from neuroncat.catalog.heuristics.vocabulary import PLAIN_VARIABLES
from neuroncat.catalog.store import console
from neuroncat.catalog.store.paths import stamp
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.tasks import asking, phrases
from neuroncat.catalog.tasks.task import Problems

LAYER, NEURON, HEURISTIC = column("layer", Integer), column("neuron", Integer), column("heuristic", String)
Condition = ColumnElement[bool]

CLOSE = 0.75  # a rule with this match is found,
LOOSE = 0.45  # and one with this match too, if it is a wider or a narrower form of the condition:
INSIDE = 0.95  # this share of the smaller set of prompts lies in the larger


@dataclass(frozen=True)
class Search:
    """Conditions on `stored_neurons`, `heuristics` and `stored_labels`."""

    on_neurons: tuple[Condition, ...] = ()
    on_heuristics: tuple[Condition, ...] = ()
    on_labels: tuple[Condition, ...] = ()
    matches: dict[str, float] | None = None  # by heuristic, if the search is a condition on prompts

    @property
    def asks_for_labels(self) -> bool:
        return bool(self.on_heuristics or self.on_labels)


def read_search(catalog: Catalog, run: Run, place: int, text: str) -> Search:
    return _read(catalog, stamp(catalog.path), run, place, text.strip()) if text.strip() else Search()


@lru_cache(maxsize=16)
def _read(catalog: Catalog, _stamp: object, run: Run, place: int, text: str) -> Search:
    if (neurons := _neurons(text)) is not None:
        return Search(on_neurons=(neurons,))
    if (terms := _modulus_or_number(" ".join(text.lower().split()))) is not None:
        having = select(HEURISTIC).select_from(table("heuristic_terms")).where(terms)
        return Search(on_heuristics=(HEURISTIC.in_(having),))
    if problem := _problem(catalog, run, text):
        here = (column(name) == value for name, value in {"run": run.run, **problem.operands}.items())
        holding = select(HEURISTIC).select_from(table("prompt_heuristics")).where(*here)
        return Search(on_labels=(HEURISTIC.in_(holding).self_group() == column("active_inside"),))
    if (wanted := _prompts(catalog, run, place, text)) is not None:
        return _by_meaning(rule_matches(catalog, run, place, wanted), phrases.direction(text))
    words = func.lower(func.concat_ws("; ", column("description"), HEURISTIC, column("family")))
    return Search(on_heuristics=(func.contains(words, " ".join(text.lower().split())),))


def rule_matches(catalog: Catalog, run: Run, place: int, wanted: np.ndarray) -> dict[str, float]:
    """The rules that mean `wanted`, a mask of the place's prompts. One that means its opposite has a negative match."""
    problems, _ = catalog.problems(run, place)
    everything, asked, packed = len(wanted), int(wanted.sum()), np.packbits(wanted)
    distinct = cache(lambda variable: np.unique(problems[variable], return_inverse=True))

    @cache
    def bits(term: Term) -> np.ndarray:
        values, inverse = distinct(term.variable)
        return np.packbits(term.holds(values)[inverse])

    matches = {}
    for text, rule in catalog.heuristics(run).items():
        mask = reduce(np.bitwise_and, map(bits, rule.terms))
        covered, both = int(np.bitwise_count(mask).sum()), int(np.bitwise_count(mask & packed).sum())
        if spread := covered * (everything - covered) * asked * (everything - asked):
            match = (both * everything - covered * asked) / spread**0.5
            if match < 0:
                covered, both = everything - covered, asked - both
            if abs(match) >= (LOOSE if both >= INSIDE * min(covered, asked) else CLOSE):
                matches[text] = round(match, 3)
    return matches


def _by_meaning(matches: dict[str, float], direction: int) -> Search:
    """A rule and its opposite are stored as one, so "low when even" is found by "high when odd".

    With no direction, an opposite counts only for a neuron that is active outside it.
    """
    same, opposite = (
        HEURISTIC.in_([text for text, match in matches.items() if match * sign > 0]) for sign in (1, -1)
    )
    polarity = column("polarity", Integer)
    if direction:
        found = or_(and_(same, polarity == direction), and_(opposite, polarity == -direction))
    else:
        found = or_(same, and_(opposite, ~column("active_inside", Boolean)))
    return Search(on_labels=(found,), matches={text: abs(match) for text, match in matches.items()})


def _prompts(catalog: Catalog, run: Run, place: int, text: str) -> np.ndarray | None:
    """Which of the place's prompts meet the text, if it is a condition. Half a phrase is only words."""
    sql = phrases.as_sql(text, catalog.task(run))
    if not re.search(r"[<>=]|\b(?:in|between|like)\s*[-('\d]|\bcorrect$", sql, re.IGNORECASE):
        return None
    try:
        console.try_condition(catalog, text, "prompts", run.run)
    except NeuroncatError:
        if re.search("[<>=]", text):
            raise
        return None
    return catalog.matching(sql, run, place)


def _problem(catalog: Catalog, run: Run, text: str) -> Problems | None:
    task = catalog.task(run)
    if not (pair := asking.read_pair(task, text)):
        if operator := asking.operator_in(text):
            raise NeuroncatError(f"run {run.run} is of {run.operator}, not of {operator}")
        return None
    if not asking.in_grid(problem := Problems(task, np.array(pair[:1]), np.array(pair[1:]))):
        raise asking.outside(text, run, task)
    return problem


def _neurons(text: str) -> Condition | None:
    """For "L31 N12", a list of such, "L31" or "N12"."""
    if alone := re.fullmatch(r"(l|layer|n|neuron|f|feature)\s*(\d{1,9})", text, re.IGNORECASE):
        return (LAYER if alone[1][0] in "lL" else NEURON) == int(alone[2])
    try:
        return tuple_(LAYER, NEURON).in_([neuron[1:] for neuron in compose.parse_neurons(text)])
    except NeuroncatError:
        return None


def _modulus_or_number(text: str) -> Condition | None:
    """On `heuristic_terms`: a modulus, or a number that a range or a value covers."""
    variable = column("variable", String)
    if modulo := re.fullmatch(r"(a|b|result)? ?(?:mod|modulo|%) ?(\d{1,9})", text):
        return and_(column("modulus") == int(modulo[2]), variable == modulo[1] if modulo[1] else true())
    if not re.fullmatch(r"-?\d{1,18}", text):
        return None
    number, lo, hi = literal(int(text)), column("lo", Integer), column("hi", Integer)
    in_range = and_(
        number.between(func.coalesce(lo, number), func.coalesce(hi, number)),
        func.coalesce(lo, hi).is_not(None),
    )
    return and_(variable.in_(PLAIN_VARIABLES), or_(in_range, func.list_contains(column("among"), number)))
