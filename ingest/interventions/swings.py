"""What many labels predict at once. A label's swing is its coefficient times (its mask - the mask's mean)."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array


@dataclass(frozen=True, eq=False)
class LabelList:
    """Labels of one place, each an element of these arrays."""

    neuron: np.ndarray  # layer * width + neuron
    rule: np.ndarray  # a row of the masks
    coefficient: np.ndarray

    def __len__(self) -> int:
        return len(self.neuron)

    def take(self, which: np.ndarray | slice) -> Self:
        return type(self)(self.neuron[which], self.rule[which], self.coefficient[which])

    def swings(self, centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From centred masks [rules, prompts]: the labels' neurons, and each one's summed swings [prompts, neurons]."""
        neurons, row = np.unique(self.neuron, return_inverse=True)
        weights = csr_array((self.coefficient, (row, self.rule)), shape=(len(neurons), len(centred)))
        return neurons, (weights @ centred).T.astype(np.float32)
