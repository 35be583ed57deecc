"""A backward pass that leaves out the tokens which cannot matter.

Gradients are wanted at a prompt's last few tokens. The tokens before those do not depend on them, and they are most
of a batch. Autograd would still multiply their gradients by every matrix, so here they pass each one outside the graph.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from neuroncat.ingest.model.architecture import on_input
from neuroncat.ingest.model.batches import Batch


@contextmanager
def only_through(batch: Batch, slots: Tensor) -> Iterator[None]:
    """For a forward pass of the batch, whose gradients then pass the blocks' linear layers at these slots alone."""
    mode = _SplitProducts(batch.inputs["input_ids"].shape, slots)
    with mode, on_input(batch.network.anatomy.unembed, mode.stop):
        yield


class _SplitProducts(TorchFunctionMode):
    def __init__(self, shape: torch.Size, slots: Tensor) -> None:
        inside = torch.zeros(shape.numel(), dtype=torch.bool, device=slots.device).index_fill_(0, slots, True)
        self.inside, self.outside = inside.nonzero()[:, 0], (~inside).nonzero()[:, 0]
        self.shapes = [shape, (shape.numel(),)]  # of a tensor with a row for each slot, less its last axis

    def stop(self, _: Tensor) -> None:
        """From the unembedding on, a row is a read and not a slot."""
        self.shapes = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not linear or kwargs or not args[0].requires_grad or args[0].shape[:-1] not in self.shapes:
            return func(*args, **kwargs or {})
        inputs, *weights = args
        flat, inside, outside = (
            inputs.flatten(0, -2),
            self.inside.to(inputs.device),
            self.outside.to(inputs.device),
        )
        rest = linear(flat.detach().index_select(0, outside), *weights)
        outputs = rest.new_empty(len(flat), rest.shape[1]).index_copy_(0, outside, rest)
        outputs.index_copy_(0, inside, linear(flat.index_select(0, inside), *weights))
        return outputs.unflatten(0, inputs.shape[:-1])
