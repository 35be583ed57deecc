"""What labels say of their neuron: its activation, and the prompts on which it is active.

A label is an echo if it only repeats the answer tokens that are already written. At the units digit of 36 + 59
the model has been fed the 9, so a neuron that reads it seems to follow `result BETWEEN 90 AND 99`.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from neuroncat.catalog.heuristics import Heuristic
from neuroncat.catalog.tasks.task import Problems, Task

MOSTLY_WRITTEN = 0.8  # a rule is an echo if the written tokens account for this share of its own variance,
ADDS_NOTHING = 0.01  # or if, beyond them, it explains less than this share of the neuron's


def active_inside(mean: Any, coefficient: Any, share: Any) -> Any:
    """Whether a neuron is active where its rule holds, rather than where it does not. Takes arrays or tensors.

    It is active on the side where it is further from zero. Polarity cannot tell: a rule and its opposite are
    stored as one, and a gated neuron can fire downwards. `share` is the share of prompts that the rule holds on.
    """
    return abs(mean + coefficient * (1 - share)) >= abs(mean - coefficient * share)


@dataclass(frozen=True)
class Label:
    rule: Heuristic
    coefficient: float
    active_inside: bool
    is_echo: bool

    def active(self, problems: Problems) -> np.ndarray:
        return self.rule.mask(problems) == self.active_inside

    @property
    def side(self) -> "Label":
        """Without its size, so that it equals the labels of other neurons that are active on the same prompts."""
        return replace(self, coefficient=0)

    @property
    def active_when(self) -> str:
        return self.rule.sql if self.active_inside else f"NOT ({self.rule.sql})"

    def describe(self, task: Task) -> str:
        """From its active side: "high if a < b", or "low unless a is Monday". SQL is shorter, but shows no words."""
        rule = self.rule.describe(task) if task.a.words or task.b.words or task.answers else self.rule.sql
        direction = "high" if (self.coefficient > 0) == self.active_inside else "low"
        return f"{'echo: ' * self.is_echo}{direction} {'if' if self.active_inside else 'unless'} {rule}"


@dataclass(frozen=True)
class Fit:
    """All of one neuron's labels, in the order in which they were fitted."""

    baseline: float
    labels: list[Label]

    @property
    def real(self) -> list[Label]:
        return [label for label in self.labels if not label.is_echo]

    def predict(self, problems: Problems) -> np.ndarray:
        return sum(
            (label.coefficient * label.rule.mask(problems) for label in self.labels),
            np.full(len(problems), self.baseline),
        )

    def broken(self, problems: Problems, activations: np.ndarray) -> np.ndarray:
        """Where the activation is nearer to what the other side of its first real label predicts."""
        if not self.real:
            return np.zeros(len(problems), dtype=bool)
        first = self.real[0]
        crossing = np.where(first.rule.mask(problems), -first.coefficient, first.coefficient)
        return (activations - self.predict(problems)) / crossing > 0.5
