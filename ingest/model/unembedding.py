"""Logits in float32 from a model in half precision, and for only the tokens that are needed.

Above 16, bfloat16 moves in steps of 0.125, which ties answers and rounds small effects to nothing. Only the
unembedding's product is replaced, so the model's own code still loads offloaded weights, adds an adapter,
and scales or caps the result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

ROWS = 2048  # of the matrix that are held in float32 at once, where the device has no mixed product


class Unembedding(TorchFunctionMode):
    """Inside the block, linear layers give float32. With `tokens`, the logits of all other tokens are NaN."""

    def __init__(self, tokens: Tensor | None, vocabulary: int) -> None:
        self.tokens, self.vocabulary = tokens, vocabulary

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (self._for_tokens if func is linear else func)(*args, **kwargs or {})

    def _for_tokens(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.tokens is None or len(weight) != self.vocabulary or type(weight.data) is not Tensor:
            return _linear(inputs, weight, bias)
        tokens = self.tokens.to(weight.device)
        some = _linear(inputs, weight[tokens], None if bias is None else bias[tokens])
        return some.new_full((*some.shape[:-1], len(weight)), torch.nan).index_copy_(-1, tokens, some)


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dtype == torch.float32 or type(weight.data) is not Tensor:  # a quantised tensor has its own
        return linear(inputs.to(weight.dtype), weight, bias).float()
    flat = inputs.detach().flatten(0, -2)
    if weight.is_cuda:
        exact = torch.mm(flat.to(weight.dtype), weight.T, out_dtype=torch.float32)
    else:
        exact = torch.cat([linear(flat.float(), rows.float()) for rows in weight.split(ROWS)], dim=1)
    exact = exact.unflatten(0, inputs.shape[:-1])
    if inputs.requires_grad:  # the rounded product carries the gradient, and adds nothing to the value
        rounded = linear(inputs.to(weight.dtype), weight)
        exact = exact + (rounded - rounded.detach())
    return exact if bias is None else exact + bias
