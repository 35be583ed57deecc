"""A backward pass that leaves out the tokens which cannot matter.

Gradients are wanted at a prompt's last few tokens. The tokens before those do not depend on them, and they are most
of a batch. Autograd would still multiply their gradients by every matrix, so here it takes only the rows that matter.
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
    mode = _ShortProducts(batch.inputs["input_ids"].shape, slots)
    with mode, on_input(batch.network.anatomy.unembed, mode.stop):
        yield


class _ShortProducts(TorchFunctionMode):
    def __init__(self, shape: torch.Size, slots: Tensor) -> None:
        self.slots = slots
        self.shapes = [shape, (shape.numel(),)]  # of a tensor with a row for each slot, less its last axis

    def stop(self, _: Tensor) -> None:
        """From the unembedding on, a row is a read and not a slot."""
        self.shapes = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not linear or kwargs or not args[0].requires_grad or args[0].shape[:-1] not in self.shapes:
            return func(*args, **kwargs or {})
        if type(args[1].data) is not Tensor:  # a quantised weight has its own backward pass
            return func(*args)
        return _Product.apply(self.slots.to(args[0].device), *args)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, slots: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        ctx.save_for_backward(slots, weight)
        return linear(inputs, weight, bias).clone()  # not a view, which the model could not change in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (slots, weight), flat = ctx.saved_tensors, gradient.flatten(0, -2)
        passed = flat.new_zeros(len(flat), weight.shape[1]).index_copy_(
            0, slots, flat[slots] @ weight.to(flat)
        )
        return None, passed.unflatten(0, gradient.shape[:-1]), None, None
