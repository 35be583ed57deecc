"""Sums of activations over groups of prompts: all that labelling needs to know of a neuron.

A grouping is a partition of the prompts, such as "by the value of a". Any rule that is a union of one
grouping's groups has its sum of activations as a sum of those groups' sums.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from neuroncat.ingest.model.threads import map_pieces

PROMPTS_AT_ONCE = 2**17


@dataclass(frozen=True, eq=False)
class Grouping:
    codes: np.ndarray  # [prompts], from 0
    examples: np.ndarray  # [groups]: a prompt of each group

    @classmethod
    def by(cls, *columns: np.ndarray) -> Self:
        """Prompts share a group if they agree in every column."""
        key = np.zeros(len(columns[0]), dtype=np.int64)
        for column in columns:
            distinct, codes = _ranked(column)
            key = _ranked(key * distinct + codes)[1] if key.any() else codes
        examples = np.empty(key.max() + 1, dtype=np.int64)
        examples[key] = np.arange(len(key))
        return cls(key.astype(_holding(len(examples))), examples)

    def __len__(self) -> int:
        return len(self.examples)

    def commonest(self, most: int) -> Self:
        """With the rarest groups joined into one, so that there are at most so many."""
        if len(self) <= most:
            return self
        rank = np.argsort(-np.bincount(self.codes), kind="stable").argsort()
        return self.by(rank.clip(max=most - 1)[self.codes])

    def determines(self, values: np.ndarray) -> bool:
        """Whether the values are constant within each group."""
        typical = values[self.examples]
        steps = 97, 1  # most fail on a sample
        return all((typical[self.codes[::step]] == values[::step]).all() for step in steps)


@dataclass(frozen=True, eq=False)
class Sums:
    """Of activations less a centre near their mean, which keeps variances exact. Halves: fitting, held out."""

    groups: Tensor  # [halves, groups, neurons]
    squares: Tensor  # [halves, neurons], float64
    centre: Tensor  # [neurons]

    @classmethod
    def zeros(cls, groups: int, centre: Tensor) -> Self:
        return cls(
            centre.new_zeros(2, groups, len(centre)), centre.new_zeros(2, len(centre)).double(), centre
        )

    def add(self, bins: "Bins", activations: Tensor) -> None:
        """Add some prompts' activations [prompts, neurons]."""
        deviations = (activations - self.centre).contiguous()
        bins.add_to(self.groups.flatten(0, 1), deviations)
        self.squares.add_(bins.halves @ deviations.square_())

    @classmethod
    def cat(cls, parts: list[Self]) -> Self:
        columns = zip(*((part.groups, part.squares, part.centre) for part in parts), strict=True)
        return cls(*(torch.cat(column, dim=-1) for column in columns))

    def take(self, neurons: slice | Tensor) -> Self:
        return type(self)(self.groups[..., neurons], self.squares[:, neurons], self.centre[neurons])


@dataclass(frozen=True, eq=False)
class Bins:
    """Which of some prompts fall in each bin, in the form that `embedding_bag` sums.

    That kernel reads each activation once for each grouping and, unlike `index_add_` on a GPU, always
    adds in the same order, so a run can be repeated exactly.
    """

    bins: Tensor
    rows: Tensor
    offsets: Tensor
    halves: Tensor  # [halves, prompts], 0 or 1

    @classmethod
    def of(cls, bins: np.ndarray, held_out: np.ndarray, device: torch.device) -> Self:
        """From each prompt's bins, [prompts, groupings]."""
        flat = bins.reshape(-1).astype(np.min_scalar_type(bins.max()))  # numpy sorts 16 bits in linear time
        sizes = np.bincount(flat)
        order = np.argsort(flat, kind="stable")
        used = np.flatnonzero(sizes)
        halves = np.stack([~held_out, held_out]).astype(np.float32)
        order //= bins.shape[1]
        arrays = used, order.astype(np.int32), (sizes.cumsum() - sizes)[used].astype(np.int32), halves
        return cls(*(torch.as_tensor(array, device=device) for array in arrays))

    def add_to(self, totals: Tensor, values: Tensor, weights: Tensor | None = None) -> None:
        """totals[bin] += the sum of its prompts' values, each times its weight."""
        each = None if weights is None else weights[self.rows]
        summed = torch.nn.functional.embedding_bag(
            self.rows, values, self.offsets, mode="sum", per_sample_weights=each
        )
        totals.index_add_(0, self.bins, summed)


class Groups:
    """Several groupings of one place's prompts, laid side by side on one axis of groups.

    The last `written` of them group the prompts by the answer tokens that are already written. Those that
    `sampled` names group them by a variable whose held-out values fitting never sees.
    """

    def __init__(
        self,
        codes: list[np.ndarray],
        sizes: list[int],
        held_out: np.ndarray,
        device: torch.device,
        written: int = 1,
        sampled: Sequence[int] = (),
    ) -> None:
        self.held_out, self.device = held_out, device
        starts = np.cumsum([0, *sizes]).tolist()
        self.size = starts[-1]
        self.spans = [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
        self.sampled = [self.spans[grouping] for grouping in sampled]
        self.written = slice(starts[-1 - written], self.size)
        self.first_written = sizes[-written]  # how many groups the first of those has
        self.index = np.array(codes, dtype=_holding(self.size)).T  # [prompts, groupings]
        self.index += np.array(starts[:-1], dtype=self.index.dtype)
        counts = [
            np.bincount(own + size * held_out, minlength=2 * size).reshape(2, size)
            for own, size in zip(codes, sizes, strict=True)
        ]
        self.counts = torch.as_tensor(np.hstack(counts), device=device).float()  # [halves, groups]
        self.prompts = self.counts[:, self.spans[0]].sum(1).double()  # [halves]

    def bins(self, prompts: np.ndarray | slice) -> Bins:
        held_out = self.held_out[prompts]
        return Bins.of(self.index[prompts] + np.int32(self.size) * held_out[:, None], held_out, self.device)

    def sums(self, activations: Tensor) -> Sums:
        """From every prompt's activations, [prompts, neurons]."""
        every = self._all_bins

        def of(some: Tensor) -> Sums:
            some = some.contiguous().float()
            sums = Sums.zeros(self.size, some.mean(0))
            for bins, values in zip(every, some.split(PROMPTS_AT_ONCE), strict=True):
                sums.add(bins, values)
            return sums

        pieces = activations.split(neurons_at_once(len(activations), self.device), dim=1)
        return Sums.cat(map_pieces(of, pieces, self.device))

    @cached_property
    def _all_bins(self) -> list[Bins]:
        starts = range(0, len(self.index), PROMPTS_AT_ONCE)
        return [self.bins(slice(first, first + PROMPTS_AT_ONCE)) for first in starts]

    @cached_property
    def shared_counts(self) -> Tensor:
        """[halves, groups, groups]: how many prompts each two groups have in common."""
        codes = [
            torch.as_tensor(own - span.start, device=self.device)
            for own, span in zip(self.index.T, self.spans, strict=True)
        ]
        half = torch.as_tensor(self.held_out, device=self.device).int()
        counts = torch.empty(2, self.size, self.size, device=self.device)
        for at, rows in enumerate(self.spans):
            height = rows.stop - rows.start
            row = codes[at].int() + half * height
            for columns, column in zip(self.spans[at:], codes[at:], strict=True):
                width = columns.stop - columns.start
                table = (row * width + column).bincount(minlength=2 * height * width).view(2, height, width)
                counts[:, rows, columns], counts[:, columns, rows] = table, table.mT
        return counts

    def swapped(self) -> Self:
        """With the two halves in each other's roles."""
        other = copy(self)
        other.held_out, other.prompts = ~self.held_out, self.prompts.flip(0)
        other.counts, other.shared_counts = self.counts.flip(0), self.shared_counts.flip(0)
        vars(other).pop("_all_bins", None)
        return other


def neurons_at_once(prompts: int, device: torch.device) -> int:
    """How many whole grids to work on together: what suits a CPU's cache, or keeps a GPU busy."""
    return max(16, (2**21 if device.type == "cpu" else 2**25) // prompts)


def _holding(count: int) -> np.dtype:
    """The smallest integer type for codes below this. A million prompts have a code in each of fifty groupings."""
    return np.min_scalar_type(-count - 1)


def _ranked(values: np.ndarray) -> tuple[int, np.ndarray]:
    """How many distinct values there are, and each value's rank among them."""
    shifted = values.astype(np.int64) - values.min().astype(np.int64)
    if shifted.max() > 4 * len(values):
        distinct, ranks = np.unique(values, return_inverse=True)
        return len(distinct), ranks
    ranks = np.cumsum(np.bincount(shifted) > 0) - 1
    return int(ranks[-1]) + 1, ranks[shifted]
