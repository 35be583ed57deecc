"""Which prompts are fitted on, and which are held out.

On a whole grid, a seeded half of the prompts is held out. A sampled axis has too few of its range's values for
that: a rule could fit them by luck, and prompts with the same values would confirm it. So there each value belongs
to one half, on either axis, and a pair that mixes the halves is no prompt of the task.
"""

from typing import TYPE_CHECKING

import numpy as np

from neuroncat.catalog.errors import NeuroncatError

if TYPE_CHECKING:
    from neuroncat.catalog.tasks.axes import Axis
    from neuroncat.catalog.tasks.task import Problems

BALANCED_MODULI = (2, 3, 4, 5, 7, 8, 9)
PASSES = 4


def split(problems: "Problems", seed: int) -> np.ndarray:
    """Which problems are held out."""
    a, b = problems.task.a, problems.task.b
    if not (a.sampled or b.sampled):
        return np.random.default_rng(seed).permutation(len(problems)) % 2 == 1
    return np.isin(problems.a if a.sampled else problems.b, _held_out_values(a, b))


def check_halves(problems: "Problems", held_out: np.ndarray) -> None:
    """A split of the user's own must keep the sampled values apart too."""
    if held_out.dtype != bool or held_out.shape != (len(problems),):
        raise NeuroncatError(f"held_out must be True or False for each of the {len(problems):,} prompts")
    task = problems.task
    sampled = np.array(
        [values for axis, values in ((task.a, problems.a), (task.b, problems.b)) if axis.sampled]
    )
    if task.sampled and len(shared := np.intersect1d(sampled[:, held_out], sampled[:, ~held_out])):
        raise NeuroncatError(
            f"the operands are sampled, so no value may be in both halves, and {shared[0]} is"
        )


def in_one_half(a: "Axis", b: "Axis") -> np.ndarray:
    """[a, b]: the pairs that do not mix a fitting value with a held-out one."""
    if not (a.sampled and b.sampled):
        return np.ones((len(a), len(b)), dtype=bool)
    held_out = _held_out_values(a, b)
    return np.isin(a.codes, held_out)[:, None] == np.isin(b.codes, held_out)


def _held_out_values(a: "Axis", b: "Axis") -> np.ndarray:
    """One of each two neighbouring values, chosen so that the halves share out every digit and residue.

    It takes no seed, since the sample is already random. So a task has the same halves wherever it is rebuilt.
    """
    axes = [axis.codes for axis in (a, b) if axis.sampled]
    values = np.unique(np.concatenate(axes))
    on_axis = np.stack([np.isin(values, codes) for codes in axes], axis=1)
    columns = [np.abs(values) // 10**power % 10 for power in range(len(str(np.abs(values).max())))]
    traits = np.hstack(
        [np.eye(10, dtype=int)[each] for each in (*columns, *(values % m for m in BALANCED_MODULI))]
    )
    traits = (traits[:, :, None] * on_axis[:, None]).reshape(len(values), -1)  # counted on each axis apart

    kinds = (np.flatnonzero((on_axis == kind).all(1)) for kind in np.unique(on_axis, axis=0))
    pairs = np.concatenate([kind[: len(kind) // 2 * 2].reshape(-1, 2) for kind in kinds])
    differences = traits[pairs[:, 0]] - traits[pairs[:, 1]]
    signs, surplus = np.zeros(len(pairs), dtype=int), np.zeros(traits.shape[1], dtype=int)
    for at in [*range(len(pairs))] * PASSES:
        surplus -= signs[at] * differences[at]
        signs[at] = -np.sign(surplus @ differences[at]) or (-1) ** at
        surplus += signs[at] * differences[at]
    return values[np.where(signs > 0, *pairs.T)]
