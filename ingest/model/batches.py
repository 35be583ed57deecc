"""Running many sequences through a network in packed batches. The sweep and all interventions use this."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.ingest.model import devices, offloading
from neuroncat.ingest.model.network import Hook, Network, Output, Site
from neuroncat.ingest.model.packing import Packing, Sequences, pack, plain
from neuroncat.ingest.model.readout import Readout
from neuroncat.ingest.model.units import Units
from neuroncat.ingest.progress import Advance

ROW_WIDTH = 192  # wider rows repeat fewer tokens, but attention grows with the width
Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Batch:
    """Some rows of a packing. `members` are the sequences in them; `local` arguments index `members`."""

    network: Network
    members: np.ndarray
    inputs: dict[str, Any]
    cached: int  # positions before this are in the cached prefix and have no slot
    rows: np.ndarray  # [members]
    columns: np.ndarray  # [members, positions after the prefix]

    def slots(self, local: np.ndarray, positions: np.ndarray) -> Tensor:
        """Where hooks find these tokens."""
        assert np.all(positions >= self.cached), "`first_hooked` promised that no hook needs these positions"
        width = self.inputs["input_ids"].shape[1]
        return self.tensor(self.rows[local] * width + self.columns[local, positions - self.cached])

    def keys(self, local: np.ndarray) -> np.ndarray:
        """[local, positions]: each token's index along the key axis of its row's attention pattern."""
        prefix = np.broadcast_to(np.arange(self.cached), (len(local), self.cached))
        return np.concatenate([prefix, self.columns[local] + self.cached], axis=1)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(np.ascontiguousarray(array)).to(self.network.device)

    def run(
        self,
        reads: Tensor,
        record: list[Site] | None = None,
        hooks: Mapping[Site, Hook] | None = None,
        scored: Tensor | None = None,
        tokens: np.ndarray | None = None,
    ) -> tuple[Output, dict[Site, Tensor]]:
        """The logits at the slots in `reads`, and each recorded site there, after its hook if it has one.

        With `scored`, the logits are at those slots instead, which saves unembedding the others. With `tokens`,
        only their logits are computed.
        """
        recorded: dict[Site, Tensor] = {}

        def recorder(site: Site, hook: Hook | None) -> Hook:
            def record_reads(tensor: Tensor) -> Tensor | None:
                new = hook(tensor) if hook else None
                seen = (tensor if new is None else new).detach()
                recorded[site] = seen.index_select(0, reads.to(seen.device)).to(reads.device)
                return new

            return record_reads

        hooks = dict(hooks or {})
        hooks |= {site: recorder(site, hooks.get(site)) for site in record or ()}
        needed = None if tokens is None else self.tensor(np.unique(tokens)).long()
        with offloading.reloading_in_backward(self.network.model):
            return self.network.forward(
                self.inputs, reads if scored is None else scored, hooks, needed
            ), recorded


class Runner:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.packed = False  # until `check_packing` has seen that it is right
        self.batch_tokens = devices.batch_tokens(network)
        self._prefix: tuple[tuple[int, ...], Cache] | None = None
        devices.announce(network)

    @cached_property
    def readout(self) -> Readout:
        return Readout(self.network)

    @contextmanager
    def using(self, units: Units) -> Iterator[None]:
        """Inside the block, these are the network's units."""
        network, before = self.network, (self.network.units, self.batch_tokens)
        if units is network.units:
            yield
            return
        network.units = units
        self.batch_tokens = devices.batch_tokens(network)
        try:
            yield
        finally:
            network.units, self.batch_tokens = before

    def map(
        self,
        sequences: Sequences,
        work: Callable[[Batch], Result],
        advance: Advance | None = None,
        weight: int = 1,
    ) -> Iterator[Result]:
        """`work` on each batch. Out of memory, the batch shrinks and is done again, so `work` must only
        return things. `weight` says how many times more memory it needs than a forward pass."""
        self.check_context(sequences)
        most = devices.fastest_batch(self.network.device) // min(weight, 2)  # a larger graph gains little
        tokens = min(max(1, self.batch_tokens // weight), most)
        packing, done = self._packing(sequences, np.arange(len(sequences)), tokens), 0
        while done < len(packing.tokens):
            rows, width = packing.tokens.shape
            upto = min(rows, done + max(1, tokens // width))
            try:
                result = work(self._batch(packing, done, upto))
            except (RuntimeError, MemoryError) as error:
                if not devices.out_of_memory(error):
                    raise
                if upto - done == 1 and tokens < width:
                    raise self._too_full() from error
                tokens = (upto - done) * width // 2
                self.batch_tokens = tokens * weight
                packing, done = self._packing(sequences, packing.order[packing.row_starts[done] :], tokens), 0
                continue
            yield result
            del result  # before the next batch needs the memory
            if advance:
                advance(int(packing.row_starts[upto] - packing.row_starts[done]))
            done = upto

    def _packing(self, sequences: Sequences, which: np.ndarray, tokens: int) -> Packing:
        """Some of the sequences, in rows no wider than a batch of so many tokens if they can be."""
        some = sequences.take(which)
        packed = self.packed and some.lengths.max() <= (self.network.anatomy.window or np.inf)
        packing = pack(some, min(ROW_WIDTH, tokens)) if packed else plain(some)
        return replace(packing, order=which[packing.order])

    def _too_full(self) -> NeuroncatError:
        return NeuroncatError(
            f"out of memory on {self.network.device} at the smallest batch: {devices.memory_advice()}"
        )

    def check_packing(self, sequences: Sequences) -> bool:
        """Pack from now on if a full packed row gives what a plain forward pass gives.

        ALiBi, sliding windows and state-space layers count slots rather than positions, and fail this.
        """
        self.check_context(sequences)
        lengths = sequences.lengths
        spread = np.linspace(0, len(sequences) - 1, 60).astype(int)
        sample = sequences.take(np.unique([*spread, lengths.argmax()]))
        self.packed = False
        if lengths.max() > (self.network.anatomy.window or np.inf):
            return False
        try:
            batch = self._batch(pack(sample, ROW_WIDTH), 0, 1)
            local = np.unique(np.linspace(0, len(batch.members) - 1, 3).astype(int))
            fast = self._last_neurons(batch, local, sample)
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            if devices.out_of_memory(error):
                raise self._too_full() from error
            return False  # the model takes no tree mask or no cache
        few = sample.take(batch.members[local])
        slow = self._last_neurons(self._batch(plain(few), 0, len(few)), np.arange(len(few)), few)
        tolerance = 1e-3 if torch.finfo(self.network.dtype).bits >= 32 else 0.08
        self.packed = bool(((fast - slow).norm(dim=-1) <= tolerance * slow.norm(dim=-1)).all())
        return self.packed

    def _last_neurons(self, batch: Batch, local: np.ndarray, sequences: Sequences) -> Tensor:
        sites = [Site("neurons", layer) for layer in range(self.network.layers)]
        with self.using(self.network.neurons):  # rounding alone can switch a feature on
            _, recorded = batch.run(batch.slots(local, sequences.lengths[batch.members[local]] - 1), sites)
        return torch.cat(list(recorded.values()), dim=-1).float()

    def check_context(self, sequences: Sequences) -> None:
        sequences.check_within(self.network.anatomy.context)

    def _batch(self, packing: Packing, first: int, upto: int) -> Batch:
        network = self.network

        def rows_of(array: np.ndarray) -> Tensor:
            return torch.tensor(array[first:upto], dtype=torch.long, device=network.device)

        inputs: dict[str, Any] = {"input_ids": rows_of(packing.tokens), "use_cache": False}
        if packing.ends is not None:
            inputs["position_ids"] = rows_of(packing.positions)
            inputs["attention_mask"] = _tree_mask(rows_of(packing.ends), len(packing.prefix), network.dtype)
        if packing.prefix:
            inputs |= {"past_key_values": self._cache(packing.prefix), "use_cache": True}
        starts = packing.row_starts[first : upto + 1]
        held = slice(starts[0], starts[-1])
        rows = np.repeat(np.arange(upto - first), np.diff(starts))
        return Batch(network, packing.order[held], inputs, len(packing.prefix), rows, packing.columns[held])

    def _cache(self, prefix: tuple[int, ...]) -> Cache:
        if self._prefix is None or self._prefix[0] != prefix:
            cache, ids = DynamicCache(), torch.tensor([prefix], device=self.network.device)
            with torch.no_grad():
                self.network.forward(
                    {"input_ids": ids, "past_key_values": cache, "use_cache": True}, ids[0, :1] * 0, {}
                )
            self._prefix = prefix, Cache(layers=[_SharedPrefix(layer) for layer in cache.layers])
        return self._prefix[1]


class _SharedPrefix(DynamicLayer):
    """One copy of a prefix's keys and values that serves every row and never grows."""

    def __init__(self, filled: DynamicLayer) -> None:
        super().__init__()
        self.__dict__.update(filled.__dict__)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return (
            torch.cat([self.keys.expand(len(keys), -1, -1, -1), keys], dim=-2),
            torch.cat([self.values.expand(len(keys), -1, -1, -1), values], dim=-2),
        )


def _tree_mask(ends: Tensor, cached: int, dtype: torch.dtype) -> Tensor:
    """[rows, 1, queries, cached + keys], additive: each slot sees the prefix, its ancestors and itself."""
    slot = torch.arange(ends.shape[1], device=ends.device)
    hidden = (slot[None, :] > slot[:, None]) | (slot[:, None] >= ends[:, None, :])
    hidden = torch.nn.functional.pad(hidden, (cached, 0))[:, None]
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
