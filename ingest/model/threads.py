"""Work that comes in independent pieces, such as labelling layer by layer."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

MOST_WORKERS = 8  # more would only wait for Python's lock
Piece = TypeVar("Piece")
Result = TypeVar("Result")


def map_pieces(
    work: Callable[[Piece], Result], pieces: Iterable[Piece], device: torch.device
) -> list[Result]:
    """On a CPU, each core takes whole pieces. Their operations are too small for torch to share out well."""
    pieces, threads = list(pieces), torch.get_num_threads()
    if device.type != "cpu" or (workers := min(threads, len(pieces), MOST_WORKERS)) < 2:
        return list(map(work, pieces))

    def start() -> None:
        torch.get_num_threads()  # a new thread's first call resets its count
        torch.set_num_threads(threads // workers)

    pool = ThreadPoolExecutor(workers, initializer=start)
    try:
        return list(pool.map(work, pieces))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
