"""Units are what gets a grid and labels: what `Site("neurons", layer)` reads and edits.

MLP neurons are the plain case. `dictionaries/features.py` has the other.
"""

from contextlib import AbstractContextManager
from typing import Any, Literal

from torch import nn

from neuroncat.ingest.model.architecture import Anatomy, Hook, by_slot, on_input

# Points in a block, in order. "normalised" is the output of the norm before the MLP, without its gain.
# "mlp_joined" is what the MLP adds to the residual stream: its output, after any norm of its own.
Stage = Literal[
    "block_input", "norm_input", "normalised", "mlp_input", "mlp_output", "mlp_joined", "block_output"
]


class Units:
    rescaled: tuple[int, ...] = ()  # the layers where each token scales the units' directions in its own way

    def __init__(self, anatomy: Anatomy, counts: dict[int, int]) -> None:
        """`counts` has the layers that have units. Each site is as wide as the widest, and filled up with zeros."""
        self.anatomy, self.counts = anatomy, counts
        self.layers, self.width = list(counts), max(counts.values())
        self.computed = self.width  # how many values a layer works out for each token

    def attach(self, kind: str, layer: int, hook: Hook) -> AbstractContextManager[Any]:
        return on_input(self.anatomy.layers[layer].down, by_slot(hook))

    def projection(self, layer: int) -> nn.Module:
        """From a layer's units to what they write."""
        return self.anatomy.layers[layer].down

    def reads(self, layer: int) -> Stage:
        return "mlp_input"

    def writes(self, layer: int) -> tuple[int, Stage]:
        """In which of the model's layers, and where in it."""
        return layer, "mlp_output"
