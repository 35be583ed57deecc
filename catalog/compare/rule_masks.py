"""Rules as the prompts that they cover, a bit a prompt, and which of them are the same rule.

Thousands of rules against thousands, on thousands of prompts, would be a very large matrix product. So each
centred mask is also projected onto a few random directions, which nearly keeps its correlations. Only the pairs that
come close in that sketch are correlated exactly. A pair at the threshold is missed less than once in a billion times.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Self

import numpy as np

SAME_RULE = 0.9  # correlation over the prompts; its negative is the same rule in the other polarity
DIRECTIONS, CLOSE = 96, 0.65  # of the sketch, and the correlation in it that earns an exact one
AT_ONCE = 256  # rules; their work stays in the processor's cache


@dataclass(frozen=True, eq=False)
class RuleMasks:
    """The prompts come in parts, one for each task.

    A mask is centred part by part, or all rules that merely tell two operators apart would look alike.
    """

    bits: np.ndarray  # [rules, words of 64 prompts]
    means: np.ndarray  # [rules, parts]: the length of the mask along each part's constant
    lengths: np.ndarray  # [rules]: of the centred mask; 0 if the rule splits no part
    sketch: np.ndarray  # [rules, directions], of length 1 or 0

    @classmethod
    def of(cls, masks: np.ndarray, parts: Sequence[int]) -> Self:
        """From masks [rules, prompts], and the number of prompts in each part."""
        projection, sums = (
            _projection(tuple(parts)),
            np.empty((len(masks), DIRECTIONS + len(parts)), np.float32),
        )
        for first in range(0, len(masks), AT_ONCE):
            sums[first : first + AT_ONCE] = masks[first : first + AT_ONCE].astype(np.float32) @ projection
        counts = sums[:, DIRECTIONS:].astype(float)
        lengths = np.sqrt((counts * (1 - counts / parts)).sum(1))
        sketch = sums[:, :DIRECTIONS] * (lengths > 0)[:, None]
        sketch /= np.linalg.norm(sketch, axis=1, keepdims=True).clip(min=1e-9)
        octets = np.packbits(masks, axis=1)
        bits = np.pad(octets, ((0, 0), (0, -octets.shape[1] % 8))).view(np.uint64)
        return cls(bits, counts / np.sqrt(parts), lengths, sketch)

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, rules: np.ndarray | list[int]) -> Self:
        return type(self)(*(getattr(self, field.name)[rules] for field in fields(self)))

    @property
    def splits(self) -> np.ndarray:
        """[rules]: it says something about the prompts."""
        return self.lengths > 0

    def signs(self, rules: np.ndarray, other: Self, others: np.ndarray) -> np.ndarray:
        """For pairs of a rule and one of the other's: +1 if they are the same, -1 in the other polarity, else 0."""
        shared = np.einsum(
            "ij->i", np.bitwise_count(self.bits.take(rules, 0) & other.bits.take(others, 0)), dtype=np.int32
        )
        product = shared - (self.means[rules] * other.means[others]).sum(1)
        lengths = self.lengths[rules] * other.lengths[others]
        same = (lengths > 0) & (np.abs(product) >= (SAME_RULE - 1e-9) * lengths)
        return np.sign(product).astype(np.int8) * same

    def matches(self, other: Self) -> np.ndarray:
        """[rules, the other's rules]: the `signs` of every pair."""
        found = np.zeros((len(self), len(other)), np.int8)
        for first in range(0, len(self), AT_ONCE):
            near = self.sketch[first : first + AT_ONCE] @ other.sketch.T
            rules, others = np.divmod(np.flatnonzero(np.abs(near, out=near) >= CLOSE), max(len(other), 1))
            found[first + rules, others] = self.signs(first + rules, other, others)
        return found


@lru_cache(maxsize=4)
def _projection(parts: tuple[int, ...]) -> np.ndarray:
    """[prompts, directions + parts]: random directions that are centred in each part, then each part's constant."""
    random = np.random.default_rng(0)
    directions = [random.standard_normal((size, DIRECTIONS), np.float32) for size in parts]
    centred = np.vstack([some - some.mean(0) for some in directions])
    return np.hstack([centred, np.eye(len(parts), dtype=np.float32).repeat(parts, axis=0)])
