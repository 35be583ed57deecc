"""Packing token sequences so that each shared prefix is computed once.

Sorted, the sequences are a depth-first walk of their trie: each adds the tokens after the prefix that it
shares with the one before. The walk is cut into rows of `width` slots, and each row repeats the path to
its first sequence. In depth-first order a node's descendants are the slots that follow it, up to its
`end`, so the tree attention mask is just `key <= query < end[key]`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from neuroncat.catalog.errors import NeuroncatError

PAD = -1


@dataclass(frozen=True, eq=False)
class Sequences:
    """Token sequences, and where they must part although their tokens agree.

    Two sequences share a position only if their tokens and their branches agree up to it. So a position
    that a hook will rewrite needs a branch that is shared only by sequences that are rewritten alike.
    """

    tokens: np.ndarray  # [sequences, positions], PAD after the end
    first_hooked: int  # no hook needs an earlier position, so what all share before it can be cached
    branches: np.ndarray | None = None  # [sequences, positions], 0 where untouched

    @classmethod
    def of(cls, lists: Sequence[Sequence[int]], first_hooked: int = 0) -> Self:
        return cls(padded(lists), first_hooked)

    @property
    def lengths(self) -> np.ndarray:
        return (self.tokens != PAD).sum(1)

    def check_within(self, context: int | None) -> None:
        if context and (longest := self.lengths.max()) > context:
            raise NeuroncatError(
                f"a prompt has {longest:,} tokens, but the model's context holds {context:,}"
            )

    def take(self, which: np.ndarray) -> Self:
        branches = None if self.branches is None else self.branches[which]
        return type(self)(self.tokens[which], self.first_hooked, branches)

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True, eq=False)
class Packing:
    prefix: tuple[int, ...]  # shared by all, and left out of the rows
    tokens: np.ndarray  # [rows, width]
    positions: np.ndarray  # [rows, width]
    ends: np.ndarray | None  # [rows, width]: one past the slot's last descendant. None: plain rows
    order: np.ndarray  # [sequences], in the order in which the rows hold them
    row_starts: np.ndarray  # [rows + 1], indices into `order`
    columns: np.ndarray  # [sequences, positions after the prefix], in that order: each token's column


def padded(lists: Sequence[Sequence[int]]) -> np.ndarray:
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    array = np.full((len(lists), lengths.max(initial=0)), PAD, dtype=np.int32)
    array[np.arange(array.shape[1]) < lengths[:, None]] = [token for tokens in lists for token in tokens]
    return array


def plain(sequences: Sequences) -> Packing:
    """A row for each sequence, padded on the right: right for every causal model."""
    tokens = sequences.tokens[:, : sequences.lengths.max()]
    count, width = tokens.shape
    columns = np.broadcast_to(np.arange(width), tokens.shape)
    return Packing((), tokens.clip(min=0), columns, None, np.arange(count), np.arange(count + 1), columns)


def pack(sequences: Sequences, width: int) -> Packing:
    tokens, lengths = sequences.tokens[:, : sequences.lengths.max()], sequences.lengths
    agree = np.append((tokens == tokens[0]).all(0), False)
    cached = min(int(agree.argmin()), sequences.first_hooked, int(lengths.min()) - 1)

    keys = tokens[:, cached:].astype(np.int64)
    if sequences.branches is not None:
        branches = sequences.branches[:, cached : tokens.shape[1]].astype(np.int64)
        keys = np.where(keys == PAD, PAD, keys + (branches << 24))
    order = np.lexsort(keys.T[::-1])
    keys, lengths = keys[order], lengths[order] - cached
    shared = np.zeros(len(keys), dtype=np.int64)
    shared[1:] = np.minimum(np.logical_and.accumulate(keys[1:] == keys[:-1], axis=1).sum(1), lengths[1:])

    row_starts = _cut_rows(lengths, shared, max(width, 2 * keys.shape[1]))
    shared[row_starts[:-1]] = 0
    row = np.repeat(np.arange(len(row_starts) - 1), np.diff(row_starts))
    depth = np.arange(keys.shape[1])
    present = depth < lengths[:, None]
    new = present & (depth >= shared[:, None])

    # Nodes are numbered along the walk; a shared token is the latest node at its depth.
    nodes = np.maximum.accumulate(np.where(new, new.cumsum().reshape(new.shape) - 1, 0), axis=0)
    columns = np.where(present, nodes - nodes[row_starts[:-1], 0][row, None], 0)
    shape = (len(row_starts) - 1, int(columns.max()) + 1)
    rows = np.broadcast_to(row[:, None], new.shape)

    packed_tokens, positions = np.zeros(shape, np.int64), np.full(shape, cached)
    packed_tokens[rows[new], columns[new]] = tokens[order, cached:][new]
    positions[rows[new], columns[new]] = np.nonzero(new)[1] + cached
    ends = np.tile(np.arange(1, shape[1] + 1), (shape[0], 1))
    past_leaf = np.repeat(columns.max(1) + 1, lengths)
    np.maximum.at(ends.reshape(-1), (rows * shape[1] + columns)[present], past_leaf)
    prefix = tuple(tokens[0, :cached].tolist())
    return Packing(prefix, packed_tokens, positions, ends, order, row_starts, columns)


def _cut_rows(lengths: np.ndarray, shared: np.ndarray, width: int) -> np.ndarray:
    """The sequence that each row starts with: as many as fit, of which the first shares nothing."""
    used = np.cumsum(lengths - shared)
    starts = [0]
    while (first := starts[-1]) < len(lengths):
        starts.append(int(np.searchsorted(used, used[first] - lengths[first] + width, side="right")))
    return np.array(starts)
