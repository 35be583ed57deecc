"""What a task gives rules to speak of, and the lists of terms that families are made from."""

import math
from collections.abc import Iterable, Iterator
from itertools import combinations, product

import numpy as np

from neuroncat.catalog.heuristics import Range, Residues, Term, Wave
from neuroncat.catalog.tasks.task import Problems, Task

PLAIN_VARIABLES = ("a", "b", "result")
FEW = 10  # every set of so many words or residues is tried
MOST_WAVE_MODULUS = 1024  # a wave needs a group of prompts for each residue


def quantities(task: Task) -> list[str]:
    """The operands, the result and the task's own variables, except those that are a few words."""
    return [name for name in (*PLAIN_VARIABLES, *task.variables) if not 0 < len(task.words(name)) <= FEW]


def numerals(grid: Problems) -> list[str]:
    """What is written in digits, without its sign."""
    written = (name for name in PLAIN_VARIABLES if not grid.task.words(name))
    return [f"abs({name})" if grid[name].min() < 0 else name for name in written]


def comparable(task: Task) -> bool:
    """The operands are both numbers, or words from one list."""
    return task.a.words == task.b.words


def alike(task: Task) -> bool:
    """The operands are numbers of about the same range, so that one condition can suit either."""
    both = np.ptp(np.concatenate([task.a.codes, task.b.codes]))
    return (
        not task.a.words and comparable(task) and 2 * min(np.ptp(task.a.codes), np.ptp(task.b.codes)) >= both
    )


def columns(task: Task) -> list[int]:
    """1, 10, 100, ...: the digit columns of the operands, if they can be set under each other and added."""
    if task.a.words or task.b.words or min(task.a.codes[0], task.b.codes[0]) < 0:
        return []
    return [10**power for power in range(len(str(max(task.a.codes[-1], task.b.codes[-1]))))]


def cycles(task: Task) -> list[int]:
    """The task's moduli and their divisors. Each wave that fits a modulus is in lowest terms over one of these."""
    return sorted({part for modulus in task.moduli for part in range(2, modulus + 1) if modulus % part == 0})


def wave_cycles(task: Task, values: np.ndarray) -> list[int]:
    """The cycles that waves are tried on: those that these values go at least half way round."""
    return [cycle for cycle in cycles(task) if cycle <= min(MOST_WAVE_MODULUS, 2 * np.ptp(values))]


def frequencies(modulus: int) -> list[int]:
    """In lowest terms. On whole numbers, a higher one looks like one of these."""
    return [frequency for frequency in range(1, modulus // 2 + 1) if math.gcd(frequency, modulus) == 1]


def crests(variable: str, modulus: int) -> Iterator[Wave]:
    """For each frequency, stretches of up to half a period, at 20 phases. A large modulus gets 8."""
    steps = min(modulus, 20 if modulus <= 256 else 8)
    lengths = range(1, steps // 2 + 1) if steps == modulus else range(2, steps // 2 + 1, 2)
    for frequency, start, length in product(frequencies(modulus), range(steps), lengths):
        first, past = (step * modulus // steps for step in (start, start + length))
        yield Wave(variable, modulus, frequency, first, (past - 1) % modulus)


def exact_values(grid: Problems, most: int) -> Iterator[Range]:
    """Each value that enough prompts share, for the variables that have at most `most` of them."""
    for variable in (*PLAIN_VARIABLES, *grid.task.variables):
        found, counts = np.unique(grid[variable], return_counts=True)
        if len(common := found[counts >= 10]) <= most:
            yield from (Range(variable, value, value) for value in common.tolist())


def operand_terms(grid: Problems, variable: str) -> list[Term]:
    """The conditions on one operand that are worth pairing with another condition."""
    short = (cycle for cycle in cycles(grid.task) if cycle <= 20)
    residues = [Residues(variable, cycle, (residue,)) for cycle in short for residue in range(cycle)]
    if grid.task.words(variable):
        return [*operand_ranges(grid, variable), *residues]
    return [
        *operand_ranges(grid, variable),
        *windows(variable, 2),
        *(Residues(variable, 20, tuple(range(at, at + 10))) for at in (0, 10)),  # an even or odd tens digit
        *(Residues(variable, 5, (residue,)) for residue in range(5)),
        *(window for window in windows(variable, 10) if len(window.residues) <= 6),
        *residues,
    ]


def operand_ranges(grid: Problems, variable: str) -> list[Range]:
    """Wide ranges, with the same edges for either operand if they are alike."""
    values = np.concatenate([grid.a, grid.b]) if alike(grid.task) else grid[variable]
    return _between(variable, cuts(values, 10, grid.task.sampled))


def spans(grid: Problems, variable: str, bins: int) -> list[Range]:
    """Every range between two of the variable's cuts."""
    return _between(variable, cuts(grid[variable], bins, grid.task.sampled))


def _between(variable: str, edges: list[int]) -> list[Range]:
    return [Range(variable, lo, past - 1) for lo, past in combinations(edges, 2)]


def cuts(values: np.ndarray, bins: int, sampled: bool = False) -> list[int]:
    """Round numbers that split the values into about `bins` bins, with more where the values crowd."""
    lo, past = int(values.min()), int(values.max()) + 1
    step = _round_step((past - lo) / bins)
    if sampled:  # its least and greatest values are accidents
        lo, past = lo - lo % step, past + -past % step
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
