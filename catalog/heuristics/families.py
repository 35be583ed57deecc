"""The families of heuristics. A family is a function that lists its rules for a grid of problems.

Fitting, SQL, the app and export need nothing more than the definition here. Every neuron is tried on
every rule, except that `fine` rules, which are many, are tried only on neurons whose grid is kept.
A family may repeat a rule or list one that no prompt matches: the fitter drops those.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np

from neuroncat.catalog.heuristics import Digits, Heuristic, OneOf, Range, Residues, Term
from neuroncat.catalog.tasks.task import Problems

Rules = Iterable[Heuristic | Term]
PLAIN_VARIABLES = ("a", "b", "result")


@dataclass(frozen=True)
class Family:
    name: str
    rules: Callable[[Problems], Rules]
    fine: bool = False


FAMILIES: list[Family] = []


def family(name: str, fine: bool = False) -> Callable[[Callable[[Problems], Rules]], Family]:
    def register(rules: Callable[[Problems], Rules]) -> Family:
        FAMILIES.append(Family(name, rules, fine))
        return FAMILIES[-1]

    return register


@family("identical_operands")
def identical_operands(grid: Problems) -> Rules:
    """The two operands are equal."""
    yield Range("a - b", 0, 0)


@family("comparison")
def comparisons(grid: Problems) -> Rules:
    """One operand is the larger."""
    return Range("a - b", None, -1), Range("a - b", 1, None)


@family("carry")
def carries(grid: Problems) -> Rules:
    """Adding the operands carries out of the units or the tens."""
    for base in (10, 100):
        if grid.a.max() >= base:
            yield Range(f"a % {base} + b % {base}", base, None)
            yield Range(f"a % {base} + b % {base}", None, base - 1)


@family("borrow")
def borrows(grid: Problems) -> Rules:
    """Subtracting b from a borrows for the units or the tens."""
    for base in (10, 100):
        if grid.a.max() >= base:
            yield Range(f"a % {base} - b % {base}", None, -1)
            yield Range(f"a % {base} - b % {base}", 0, None)


@family("value")
def values(grid: Problems) -> Rules:
    """An operand or the result is exactly one number."""
    return exact_values(grid, most=300)


@family("range")
def ranges(grid: Problems) -> Rules:
    """An operand or the result lies between two numbers."""
    for variable in PLAIN_VARIABLES:
        yield from spans(grid, variable, bins=40 if variable == "result" else 30)


@family("modulo")
def modulos(grid: Problems) -> Rules:
    """An operand or the result leaves one of a set of remainders."""
    for variable in PLAIN_VARIABLES:
        for modulus in repeating(grid, variable, (*range(2, 12), 13, 15)):
            yield from (subsets if modulus <= 10 else windows)(variable, modulus)


@family("digit_pattern")
def digit_patterns(grid: Problems) -> Rules:
    """An operand or the result has given digits in given columns, or its last digits lie in a range."""
    for variable in PLAIN_VARIABLES:
        for modulus in repeating(grid, variable, (20, 25, 50, 100, 1000)):
            yield from windows(variable, modulus)
        width = min(len(str(grid[variable].max())), 6)
        patterns = ["".join(pattern) for pattern in product("_0123456789", repeat=3) if "_" in pattern]
        patterns += [digit + "_" * power for power in range(3, width) for digit in "0123456789"]
        yield from (Digits(variable, pattern) for pattern in patterns if pattern != "___")


@family("multi_result")
def multi_results(grid: Problems) -> Rules:
    """The quotient is one of two to four numbers."""
    if grid.task.name == "div":
        found, counts = np.unique(grid.result, return_counts=True)
        common = found[np.argsort(-counts, kind="stable")[:14]].tolist()
        yield from (OneOf("result", among) for size in (2, 3, 4) for among in combinations(common, size))


@family("band")
def bands(grid: Problems) -> Rules:
    """The sum or the difference of the operands lies between two numbers: a diagonal band of the grid."""
    for variable in ("a + b", "a - b"):
        if not np.array_equal(grid[variable], grid.result):
            yield from spans(grid, variable, bins=40)


@family("both_operands")
def both_operands(grid: Problems) -> Rules:
    """Both operands lie in one range, or leave the same remainders."""
    for on_a, on_b in zip(operand_terms(grid, "a"), operand_terms(grid, "b"), strict=True):
        yield on_a & on_b


@family("value", fine=True)
def rare_values(grid: Problems) -> Rules:
    return exact_values(grid, most=1000)


@family("range", fine=True)
def sharp_ranges(grid: Problems) -> Rules:
    for variable in PLAIN_VARIABLES:
        yield from spans(grid, variable, bins=100)


@family("both_operands", fine=True)
def both_residues(grid: Problems) -> Rules:
    for modulus in (3, 4, 6, 7, 8, 9):
        yield from (Residues("a", modulus, (r,)) & Residues("b", modulus, (r,)) for r in range(modulus))


@family("lookup", fine=True)
def lookups(grid: Problems) -> Rules:
    """A condition on a together with one on b, like a cell of an addition table."""
    return (on_a & on_b for on_a, on_b in product(operand_terms(grid, "a"), operand_terms(grid, "b")))


@family("digit_sum", fine=True)
def digit_sums(grid: Problems) -> Rules:
    """The sum or difference of the units digits lies in a range: a stripe of results, with or without a carry."""
    return (*spans(grid, "a % 10 + b % 10", bins=20), *spans(grid, "a % 10 - b % 10", bins=20))


@family("either_order", fine=True)
def either_order(grid: Problems) -> Rules:
    """A condition on the smaller and the larger operand, so that the grid is mirrored in its diagonal."""
    for variable in ("least(a, b)", "greatest(a, b)", "abs(a - b)"):
        yield from spans(grid, variable, bins=20)
    pairs = product(operand_ranges(grid, "least(a, b)"), operand_ranges(grid, "greatest(a, b)"))
    yield from (smaller & larger for smaller, larger in pairs)


@family("segment", fine=True)
def segments(grid: Problems) -> Rules:
    """Part of a range of results: where one operand is in a range too, or the result has a given ending."""
    endings = (window for window in windows("result", 10) if len(window.residues) <= 3)
    parts = (*operand_ranges(grid, "a"), *operand_ranges(grid, "b"), *endings)
    return (stripe & part for stripe, part in product(spans(grid, "result", bins=10), parts))


def exact_values(grid: Problems, most: int) -> Iterator[Range]:
    """Each value that enough prompts share, for the variables that have at most `most` of them."""
    for variable in PLAIN_VARIABLES:
        found, counts = np.unique(grid[variable], return_counts=True)
        if len(common := found[counts >= 10]) <= most:
            yield from (Range(variable, value, value) for value in common.tolist())


def operand_terms(grid: Problems, variable: str) -> list[Term]:
    """The conditions on one operand that are worth pairing with another condition."""
    return [
        *operand_ranges(grid, variable),
        *windows(variable, 2),
        *(Residues(variable, 20, tuple(range(at, at + 10))) for at in (0, 10)),  # an even or odd tens digit
        *(Residues(variable, 5, (residue,)) for residue in range(5)),
        *(window for window in windows(variable, 10) if len(window.residues) <= 6),
    ]


def operand_ranges(grid: Problems, variable: str) -> list[Range]:
    """Wide ranges, with the same edges for either operand."""
    edges = cuts(np.concatenate([grid.a, grid.b]), bins=10)
    return [Range(variable, lo, past - 1) for lo, past in combinations(edges, 2)]


def spans(grid: Problems, variable: str, bins: int) -> Iterator[Range]:
    """Every range between two of the variable's cuts."""
    return (Range(variable, lo, past - 1) for lo, past in combinations(cuts(grid[variable], bins), 2))


def cuts(values: np.ndarray, bins: int) -> list[int]:
    """Round numbers that split the values into about `bins` bins, with more where the values crowd."""
    lo, past = int(values.min()), int(values.max()) + 1
    step = _round_step((past - lo) / bins)
    edges = {lo, past, *range(lo - lo % step + step, past, step)}
    quantiles = np.quantile(values, np.linspace(0, 1, bins + 1), method="lower")
    for edge, gap in zip(quantiles[1:].tolist(), np.diff(quantiles).tolist(), strict=True):
        if (finer := _round_step(gap)) * 3 <= step:
            edges.add(max(lo, edge - edge % finer))
    return sorted(edges)


def _round_step(at_least: float) -> int:
    return next(lead * 10**power for power in range(19) for lead in (1, 2, 5) if lead * 10**power >= at_least)


def repeating(grid: Problems, variable: str, moduli: Iterable[int]) -> list[int]:
    """The moduli whose residues come round again; with a larger one, a window is just a range."""
    return [modulus for modulus in moduli if np.ptp(grid[variable]) >= 1.5 * modulus]


def subsets(variable: str, modulus: int) -> Iterator[Residues]:
    """Every set of residues."""
    for size in range(1, modulus):
        yield from (Residues(variable, modulus, chosen) for chosen in combinations(range(modulus), size))


def windows(variable: str, modulus: int) -> Iterator[Residues]:
    """Stretches of neighbouring residues round the circle; for a large modulus, in 20 steps or fewer."""
    step = 1 if modulus <= 20 else 5 if modulus <= 100 else modulus // 20
    for start, length in product(range(0, modulus, step), range(step, modulus, step)):
        yield Residues(variable, modulus, tuple((start + offset) % modulus for offset in range(length)))
