"""A few values that stand for a large range.

Each axis gets a list of values, and the prompts are pairs from the two lists. So a sample is still a grid,
and prompts with one `a` still share their first tokens. A plain random list would miss some endings and crowd
others. Here each value is the one, of a random pool, whose digits and residues have so far been taken least.
"""

import math
from collections.abc import Sequence

import numpy as np

MODULI = (*range(3, 14), 15, 20, 25, 50, 100)  # those that rules use, beyond what the digits settle
POOL = 8192


def side_lengths(sample: int, a: int, b: int) -> tuple[int, int]:
    """How many of `a` and `b` values give about `sample` prompts. A short axis stays whole."""
    side = math.ceil(
        math.sqrt(2 * sample)
    )  # of two sampled axes, only half the pairs are prompts: see `halves`
    if min(a, b) > side:
        return side, side
    longer = min(max(a, b), max(2, round(sample / min(a, b))))
    return (a, longer) if a <= b else (longer, b)


def draw(values: Sequence[int], count: int, moduli: Sequence[int], random: np.random.Generator) -> np.ndarray:
    """So many of the values, ascending. It reads only a pool of them, however long their range."""
    pool = np.array([values[at] for at in random.choice(len(values), min(len(values), POOL), replace=False)])
    digits = [np.abs(pool) // 10**power % 10 for power in range(len(str(np.abs(pool).max())))]
    classes = np.array([*digits, pool < 0, *(pool % modulus for modulus in sorted({*MODULI, *moduli}))])
    # A class of a tenth of the pool should get a tenth of the list, so each value that it gets counts ten times.
    weights = np.array([len(pool) / np.bincount(row)[row] for row in classes])
    crowding, taken = np.zeros(len(pool)), []
    for _ in range(count):
        taken.append(best := crowding.argmin())
        crowding += weights[:, best] @ (classes == classes[:, best, None])
        crowding[best] = np.inf
    return np.sort(pool[taken])
