"""The families of heuristics. A family is a function that lists its rules for a grid of problems.

Fitting, SQL, the app and export need nothing more than the definition here. Every neuron is tried on
every rule, except that `fine` rules, which are many, are tried only on neurons whose grid is kept.
A family may repeat a rule or list one that no prompt matches: the fitter drops those. It lists none for a task
that it makes no sense of, as carries make none of weekdays.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np

from neuroncat.catalog.heuristics import Digits, Heuristic, OneOf, Range, Residues, Term
from neuroncat.catalog.heuristics.vocabulary import (
    FEW,
    MOST_WAVE_MODULUS,
    PLAIN_VARIABLES,
    alike,
    columns,
    comparable,
    crests,
    cycles,
    exact_values,
    numerals,
    operand_ranges,
    operand_terms,
    quantities,
    repeating,
    spans,
    subsets,
    wave_cycles,
    windows,
)
from neuroncat.catalog.tasks.task import Problems
from neuroncat.catalog.tasks.variables import digit_column, endings, whole_units

Rules = Iterable[Heuristic | Term]


@dataclass(frozen=True)
class Family:
    name: str
    rules: Callable[[Problems], Rules]
    fine: bool = False

    def on(self, grid: Problems) -> list[Heuristic]:
        """Its rules, worded so that they are right wherever the task's values are negative."""
        task, rules = grid.task, list(map(Heuristic.of, self.rules(grid)))
        if min(task.a.codes[0], task.b.codes[0]) >= 0 and not (task.has_negative_results or task.variables):
            return rules
        every, used = task.problems(), {term.variable for rule in rules for term in rule.terms}
        negative = {variable for variable in used if every[variable].min() < 0}
        return [
            Heuristic(tuple(term.below_zero() if term.variable in negative else term for term in rule.terms))
            for rule in rules
        ]


FAMILIES: list[Family] = []


def family(name: str, fine: bool = False) -> Callable[[Callable[[Problems], Rules]], Family]:
    def register(rules: Callable[[Problems], Rules]) -> Family:
        FAMILIES.append(Family(name, rules, fine))
        return FAMILIES[-1]

    return register


@family("identical_operands")
def identical_operands(grid: Problems) -> Rules:
    """The two operands are equal."""
    if comparable(grid.task):
        yield Range("a - b", 0, 0)


@family("comparison")
def comparisons(grid: Problems) -> Rules:
    """One operand is the larger."""
    if comparable(grid.task):
        yield from (Range("a - b", None, -1), Range("a - b", 1, None))


@family("carry")
def carries(grid: Problems) -> Rules:
    """Adding the operands carries into a column."""
    for base in columns(grid.task)[1:]:
        yield Range(endings(base, "+"), base, None)
        yield Range(endings(base, "+"), None, base - 1)


@family("borrow")
def borrows(grid: Problems) -> Rules:
    """Subtracting b from a borrows from a column."""
    for base in columns(grid.task)[1:]:
        yield Range(endings(base, "-"), None, -1)
        yield Range(endings(base, "-"), 0, None)


@family("value")
def values(grid: Problems) -> Rules:
    """An operand, the result or a task's own variable has exactly one value."""
    return exact_values(grid, most=300)


@family("word_set")
def word_sets(grid: Problems) -> Rules:
    """An operand or the result is one of some words: any set of a few words, or two of a longer list."""
    for variable in PLAIN_VARIABLES:
        count = len(grid.task.words(variable))
        for size in range(2, count - 1 if count <= FEW else 3 if count <= 60 else 0):
            yield from (OneOf(variable, among) for among in combinations(range(count), size))


@family("range")
def ranges(grid: Problems) -> Rules:
    """An operand, the result or a task's own variable lies between two numbers, with or without its sign."""
    for variable in dict.fromkeys(quantities(grid.task) + numerals(grid)):
        yield from spans(grid, variable, bins=40 if variable == "result" else 30)


@family("modulo")
def modulos(grid: Problems) -> Rules:
    """An operand, the result or a task's own variable leaves one of a set of remainders."""
    of_task = [
        cycle for cycle in cycles(grid.task) if not 20 < cycle <= MOST_WAVE_MODULUS
    ]  # waves serve the rest
    for variable in quantities(grid.task):
        common = () if grid.task.words(variable) else repeating(grid, variable, (*range(2, 12), 13, 15))
        for modulus in sorted(
            {*common, *(cycle for cycle in of_task if cycle <= 2 * np.ptp(grid[variable]))}
        ):
            yield from (subsets if modulus <= FEW else windows)(variable, modulus)


@family("wave")
def waves(grid: Problems) -> Rules:
    """A quantity is near the crests of a wave that fits the task's modulus a whole number of times."""
    for variable in (*quantities(grid.task), "a + b", "a - b"):
        for modulus in wave_cycles(grid.task, grid[variable]):
            is_result = variable != "result" and not ((grid[variable] - grid.result) % modulus).any()
            if modulus > FEW and not is_result:
                yield from crests(variable, modulus)


@family("digit_pattern")
def digit_patterns(grid: Problems) -> Rules:
    """An operand or the result has given digits in given columns, or its last digits lie in a range."""
    patterns = ["".join(pattern) for pattern in product("_0123456789", repeat=3) if "_" in pattern]
    for variable in numerals(grid):
        units = () if variable in PLAIN_VARIABLES else (10,)  # of any other number, `modulo` has them
        for modulus in repeating(grid, variable, (*units, 20, 25, 50, 100, 1000)):
            yield from windows(variable, modulus)
        yield from (Digits(variable, pattern) for pattern in patterns if pattern != "___")
        for power in range(3, len(str(grid[variable].max()))):
            yield from windows(whole_units(variable, 10**power), 10)


@family("multi_result")
def multi_results(grid: Problems) -> Rules:
    """The quotient is one of two to four numbers."""
    if grid.task.operator and grid.task.name == "div":
        found, counts = np.unique(grid.result, return_counts=True)
        common = found[np.argsort(-counts, kind="stable")[:14]].tolist()
        yield from (OneOf("result", among) for size in (2, 3, 4) for among in combinations(common, size))


@family("band")
def bands(grid: Problems) -> Rules:
    """The sum or the difference of the operands lies between two numbers: a diagonal band of the grid."""
    # A day and a number of days have a sum, which says whether the week has turned, but no difference.
    for variable in ("a + b", "a - b") if comparable(grid.task) else ("a + b",) if grid.task.moduli else ():
        if not np.array_equal(grid[variable], grid.result):
            yield from spans(grid, variable, bins=40)


@family("both_operands")
def both_operands(grid: Problems) -> Rules:
    """Both operands lie in one range, or leave the same remainders."""
    if alike(grid.task):
        for on_a, on_b in zip(operand_terms(grid, "a"), operand_terms(grid, "b"), strict=True):
            yield on_a & on_b


@family("value", fine=True)
def rare_values(grid: Problems) -> Rules:
    return exact_values(grid, most=1000)


@family("range", fine=True)
def sharp_ranges(grid: Problems) -> Rules:
    for variable in quantities(grid.task):
        yield from spans(grid, variable, bins=100)


@family("both_operands", fine=True)
def both_residues(grid: Problems) -> Rules:
    for modulus in (3, 4, 6, 7, 8, 9) if alike(grid.task) else ():
        yield from (Residues("a", modulus, (r,)) & Residues("b", modulus, (r,)) for r in range(modulus))


@family("lookup", fine=True)
def lookups(grid: Problems) -> Rules:
    """A condition on a together with one on b, like a cell of an addition table, in any column of digits."""
    yield from (on_a & on_b for on_a, on_b in product(operand_terms(grid, "a"), operand_terms(grid, "b")))
    for unit in columns(grid.task)[1:-1]:  # the highest column's digits are ranges
        digits = ([w for w in windows(whole_units(name, unit), 10) if len(w.residues) <= 3] for name in "ab")
        yield from (on_a & on_b for on_a, on_b in product(*digits))


@family("digit_sum", fine=True)
def digit_sums(grid: Problems) -> Rules:
    """The sum or difference of one column's digits lies in a range: a stripe of results, with or without a carry."""
    units = columns(grid.task)
    for unit, sign in product(units if len(units) > 2 else units[:1], "+-"):
        yield from spans(grid, digit_column(unit, sign), bins=20)


@family("either_order", fine=True)
def either_order(grid: Problems) -> Rules:
    """A condition on the smaller and the larger operand, so that the grid is mirrored in its diagonal."""
    if alike(grid.task):
        for variable in ("least(a, b)", "greatest(a, b)", "abs(a - b)"):
            yield from spans(grid, variable, bins=20)
        pairs = product(operand_ranges(grid, "least(a, b)"), operand_ranges(grid, "greatest(a, b)"))
        yield from (smaller & larger for smaller, larger in pairs)


@family("segment", fine=True)
def segments(grid: Problems) -> Rules:
    """Part of a range of results: where one operand is in a range too, or the result has a given ending."""
    if not grid.task.words("result"):
        ends = (window for window in windows("result", 10) if len(window.residues) <= 3)
        parts = (*operand_ranges(grid, "a"), *operand_ranges(grid, "b"), *ends)
        yield from (stripe & part for stripe, part in product(spans(grid, "result", bins=10), parts))
