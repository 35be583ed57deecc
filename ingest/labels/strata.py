"""Means over a place's prompts from a sample of them, without losing a narrow rule.

The prompts stand in a random order, and the sample is the first so many. A rule that holds on few of those can
be topped up with the first prompts on its rarer side, which are a random sample of that side. Each side's mean
then counts by the side's true share.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import stdtrit

LEAST_PER_SIDE = 10
MOST_PROMPTS = 5000  # of the random order, that are looked through


@dataclass(frozen=True, eq=False)
class Strata:
    holds: np.ndarray  # [rules, prompts]
    sampled: np.ndarray  # [rules, prompts]

    @classmethod
    def of(cls, holds: np.ndarray, sample: int) -> Self:
        sampled = np.zeros_like(holds)
        sampled[:, :sample] = True
        return cls(holds, sampled)

    @property
    def share(self) -> np.ndarray:
        """[rules, 1]"""
        return self.holds.mean(1, keepdims=True, dtype=np.float32)

    @property
    def prompts(self) -> np.ndarray:
        """Those that any rule's sample has."""
        return np.flatnonzero(self.sampled.any(0))

    @property
    def rarer(self) -> np.ndarray:
        """[rules]: how many sampled prompts are on the side that has fewer."""
        inside = np.count_nonzero(self.holds & self.sampled, axis=1)
        return np.minimum(inside, np.count_nonzero(self.sampled, axis=1) - inside)

    def top_up(self, rules: np.ndarray, most: int) -> None:
        """Bring these rules, in turn, to enough prompts on each side, while `most` more prompts in all allow it."""
        taken = np.asarray(self.sampled.any(0))
        most += taken.sum()
        for rule in rules:
            sides = self.holds[rule], ~self.holds[rule]
            needed = np.concatenate([np.flatnonzero(side)[:LEAST_PER_SIDE] for side in sides])
            if taken.sum() + (~taken[needed]).sum() <= most:
                self.sampled[rule, needed] = taken[needed] = True

    def sides(self) -> tuple[np.ndarray, np.ndarray]:
        """For the rules' insides, then outsides: the sample [2, rules, self.prompts], and the true share [2, rules, 1]."""
        holds, sampled = self.holds[:, self.prompts], self.sampled[:, self.prompts]
        return np.stack([holds & sampled, ~holds & sampled]), np.stack([self.share, 1 - self.share])

    def weights(self) -> np.ndarray:
        """[rules, self.prompts]: a mean is the sum of the values times these. NaN if a side has no sampled prompt."""
        members, shares = self.sides()
        with np.errstate(invalid="ignore"):
            return (members * shares / members.sum(2, keepdims=True, dtype=np.float32)).sum(0)

    def interval(self, values: np.ndarray) -> np.ndarray:
        """From values [rules, self.prompts]: each rule's mean, and the ends of its 95% interval."""
        members, shares = self.sides()
        by_side, counts = np.ma.array(np.stack([values, values]), mask=~members), members.sum(2)
        error = np.sqrt((shares[..., 0] ** 2 * by_side.var(2, ddof=1).filled(np.nan) / counts).sum(0))
        mean, half = (self.weights() * values).sum(1), stdtrit(counts.min(0) - 1, 0.975) * error
        return np.stack([mean, mean - half, mean + half])
