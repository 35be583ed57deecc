"""How long an ingest will take, from the size of its work and from two speeds that are measured on the device.

Matrix products go at the device's speed for those. The rest of its work mostly moves bytes, and the host's own work is
taken to go as on an ordinary core. The constants are fitted to the ingests of `bench/scaling.py` and the demo.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from neuroncat.ingest.model import devices
from neuroncat.ingest.run import contributions, ranking

BEYOND_PRODUCTS = 1.5  # a model's own products are smaller than the one that is timed, and not in the cache
RACED = 500  # prompts, over all the templates that are tried
# Bytes that are moved for each ...
PER_ACTIVATION = 150  # neuron at a token
PER_GRID_CELL = 500
PER_GROUP_SUM = 600  # group of prompts, for a neuron at a place
PER_GRID = 5e6  # which is tried on every rule
# Seconds of the host, for each ...
PER_PROMPT = 40e-6
PER_READ = 30e-6
PER_PLACE = 1.5


@dataclass(frozen=True)
class Work:
    prompts: int
    places: int
    reads: float  # answer tokens, over all prompts
    swept_tokens: float
    own_tokens: float  # of a prompt, after the beginning that all share
    racing: bool  # several templates are tried first
    block_weights: int
    unembedding_weights: int
    neurons: int
    grids: int  # at each place
    groups: int
    loaded_bytes: float

    def seconds(self, device: torch.device, dtype: torch.dtype) -> float:
        tokens = self.swept_tokens + self._sampled_tokens()
        unembedded = self.reads + self.prompts + self.places * self.grids
        products = 2 * (self.block_weights * tokens + self.unembedding_weights * unembedded)
        moved = (
            PER_ACTIVATION * tokens * self.neurons
            + PER_GRID_CELL * self.reads * self.grids
            + self.places * (PER_GROUP_SUM * self.groups * self.neurons + PER_GRID * self.grids)
        )
        host = (
            PER_PROMPT * self.prompts
            + PER_READ * self.reads
            + PER_PLACE * self.places
            + self.loaded_bytes / 5e8
        )
        return BEYOND_PRODUCTS * products / flops(device, dtype) + moved / bandwidth(device) + host

    def _sampled_tokens(self) -> float:
        """Of the steps that run a few hundred prompts, which share little. A backward pass counts as a token more."""
        length, half = self.own_tokens, self.prompts / 2
        ranked = 2 * min(half, ranking.SAMPLE) * (length + 2 * self.places)
        topped_up = min(half, contributions.MOST_TOPPED_UP) * length
        measured = min(half, contributions.MEASURING_PROMPTS) * 2 * (length + contributions.MEASURED)
        return ranked + self.places * (topped_up + measured) + self.racing * min(4 * half, RACED) * length


@cache
def flops(device: torch.device, dtype: torch.dtype) -> float:
    return _speed(device, dtype, lambda matrix: matrix @ matrix, lambda side: 2 * side**3)


@cache
def bandwidth(device: torch.device) -> float:
    """Bytes a second, read and written."""
    return _speed(device, torch.float32, lambda matrix: matrix.mul_(-1), lambda side: 8 * side**2)


def _speed(
    device: torch.device, dtype: torch.dtype, work: Callable[[Tensor], Tensor], amount: Callable[[int], int]
) -> float:
    """The best of five tries on a square matrix, which first grows until it keeps the device busy."""
    side, largest = 128, min(8192, math.isqrt(devices.free_bytes(device) // 16))

    def best(tries: int) -> float:
        matrix, times = torch.ones(side, side, device=device, dtype=dtype), []
        for _ in range(tries):
            start = time.perf_counter()
            work(matrix)[0, 0].item()
            times.append(time.perf_counter() - start)
        return min(times)

    while best(3) < 0.002 and 2 * side <= largest:
        side *= 2
    return amount(side) / best(5)
