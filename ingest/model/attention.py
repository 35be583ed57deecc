"""Sites inside attention: each head's queries, keys, values and scores.

transformers lets a model call another attention function. This one computes what the eager one does, and
shows its tensors to hooks on the way. Grouped keys and values are repeated first, so each head has its own.

Scores are shown by the key's position, [slots, heads * span], whatever the packing: of the keys that a slot
can see, no two have the same position.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from neuroncat.ingest.model.architecture import Hook

NAME = "neuroncat"
KINDS = ("queries", "keys", "values", "scores")


@dataclass(frozen=True)
class _Taps:
    hooks: Mapping[tuple[nn.Module | None, str], Hook]
    positions: Tensor | None  # [rows, queries]; None where they count from 0
    span: int


_TAPS: ContextVar[_Taps] = ContextVar("taps")


@contextmanager
def tapped(
    hooks: Mapping[tuple[nn.Module | None, str], Hook], positions: Tensor | None, span: int
) -> Iterator[None]:
    """Hooks by (attention module, kind), for one forward pass."""
    token = _TAPS.set(_Taps(hooks, positions, span))
    try:
        yield
    finally:
        _TAPS.reset(token)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Query: [rows, heads, queries, d_head]. Key and value begin with the cached prefix, which has no slots."""
    taps = _TAPS.get()
    heads, queries = query.shape[1:3]

    def hooked(kind: str, tensor: Tensor) -> Tensor:
        tensor = tensor.repeat_interleave(heads // tensor.shape[1], dim=1)
        if (hook := taps.hooks.get((module, kind))) is None:
            return tensor
        return torch.cat([tensor[:, :, :-queries], _through(hook, tensor[:, :, -queries:])], dim=2)

    scores = hooked("queries", query) @ hooked("keys", key).mT * (scaling or query.shape[-1] ** -0.5)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + attention_mask
    if hook := taps.hooks.get((module, "scores")):
        index = _key_positions(taps.positions, scores).expand_as(scores)
        unseen = scores.new_full((*scores.shape[:3], taps.span), torch.finfo(scores.dtype).min)
        by_position = unseen.scatter_reduce(3, index, scores, "amax")
        scores = _through(hook, by_position).gather(3, index) + attention_mask
    pattern = scores.softmax(-1, dtype=torch.float32).to(value.dtype)
    return (pattern @ hooked("values", value)).transpose(1, 2).contiguous(), pattern


def _through(hook: Hook, tensor: Tensor) -> Tensor:
    """[rows, heads, queries, width], shown to the hook as [slots, heads * width]."""
    by_slot = tensor.transpose(1, 2)
    new = hook(by_slot.flatten(2).flatten(0, 1))
    return tensor if new is None else new.view(by_slot.shape).transpose(1, 2)


def _key_positions(positions: Tensor | None, scores: Tensor) -> Tensor:
    """[rows, 1, 1, keys]"""
    every = torch.arange(scores.shape[3], device=scores.device).repeat(len(scores), 1)
    if positions is not None:
        every[:, -positions.shape[1] :] = positions
    return every[:, None, None]


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, eager_mask)
