"""What only a whole grid can tell: its bytes for storage, each label's overlap, and similar neurons."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from neuroncat.catalog.store.grids import LEVELS
from neuroncat.ingest.labels.groups import Groups, neurons_at_once
from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.model.threads import map_pieces

NEIGHBOURS = 8
NEIGHBOUR_SAMPLE = 2048


@dataclass(frozen=True, eq=False)
class Encoded:
    codes: Tensor  # [neurons, prompts], from 1
    low: Tensor
    step: Tensor

    @classmethod
    def of(cls, grids: Tensor) -> Self:
        """From activations [prompts, neurons]."""
        low = grids.amin(0).float()
        step = (grids.amax(0).float() - low) / (LEVELS - 1)

        def encode(some: slice) -> Tensor:
            levels = ((grids[:, some] - low[some]) / step[some]).nan_to_num_(0, 0, 0).round_().add_(1)
            return levels.byte().T.contiguous()

        return cls(_by_pieces(encode, len(low), len(grids), grids.device), low, step)


def overlap(book: Rulebook, groups: Groups, grids: Tensor, rule: Tensor, polarity: Tensor) -> Tensor:
    """[neurons, turns]: with k prompts matching a label, the share of the k most extreme that match.

    Prompts that tie for the k-th position share it.
    """
    prompts = len(grids)
    index = torch.as_tensor(groups.index.T, device=grids.device)

    def score(some: slice) -> Tensor:
        scores = torch.full(rule[some].shape, torch.nan, device=grids.device)
        values = grids[:, some].contiguous().T.float().contiguous()
        # numpy's sort is ten times faster than torch's on a CPU.
        ordered = torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values
        neuron, turn = (rule[some] >= 0).nonzero().T
        rows, grouping = (
            torch.as_tensor(x, device=grids.device) for x in book.rows(rule[some][neuron, turn].cpu().numpy())
        )
        mask, sign = rows.gather(1, index[grouping].long()).float(), polarity[some][neuron, turn]
        k = mask.sum(1).long()
        # +1 beyond the k-th value, 0 at it, -1 short of it.
        side = (
            (values[neuron] - ordered[neuron, torch.where(sign > 0, prompts - k, k - 1)][:, None])
            .sign_()
            .mul_(sign[:, None])
        )
        beyond, tied = side.clamp(min=0), side.eq_(0)
        share_of_ties = (k - beyond.sum(1)) / tied.sum(1)
        scores[neuron, turn] = (beyond.mul_(mask).sum(1) + share_of_ties * tied.mul_(mask).sum(1)) / k
        return scores

    return _by_pieces(score, len(rule), prompts, grids.device)


def neighbours(codes: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Each neuron's most alike others, found on a sample of prompts, and their correlation on all prompts."""
    count, prompts = codes.shape
    sample = torch.randperm(prompts, generator=torch.Generator().manual_seed(seed))[:NEIGHBOUR_SAMPLE]
    sketch = _standardised(codes[:, sample.to(codes.device)])

    def nearest(some: slice) -> Tensor:
        likeness = (sketch[some] @ sketch.T).abs_()
        likeness.diagonal(some.start).fill_(-1)
        return likeness.topk(min(NEIGHBOURS, count - 1)).indices

    def correlate(some: slice) -> Tensor:
        own = _standardised(codes[some])
        exact = own.new_empty(others[some].shape)
        for turn, other in enumerate(others[some].T):
            exact[:, turn] = _standardised(codes.index_select(0, other)).mul_(own).sum(1)
        return exact

    others = _by_pieces(nearest, count, count, codes.device)
    return others, _by_pieces(correlate, count, prompts, codes.device).clamp(-1, 1)


def _standardised(codes: Tensor) -> Tensor:
    values = codes.float()
    values -= values.mean(1, keepdim=True)
    return values.div_(values.norm(dim=1, keepdim=True).clamp(min=1e-6))


def _by_pieces(work: Callable[[slice], Tensor], neurons: int, width: int, device: torch.device) -> Tensor:
    """The rows that `work` gives for all the neurons, taken a few at a time. It holds `width` values for each."""
    step = neurons_at_once(width, device)
    return torch.cat(
        map_pieces(work, (slice(first, first + step) for first in range(0, neurons, step)), device)
    )
