"""Resuming a sweep that was killed.

Between batches, all that a sweep has gathered is in a few arrays. Now and then they are written to a zip of their bytes,
named after the run's identity. A new attempt reads them back in place, and leaves out the prompts that are done. It makes
the same batches, and so the same sums, unless it has another device or less memory.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
from torch import Tensor

from neuroncat.catalog.errors import first_line
from neuroncat.ingest.model.batches import Batch, Runner
from neuroncat.ingest.model.packing import Sequences
from neuroncat.ingest.progress import QUIET, Advance, Progress

LEAST_SECONDS = 60.0  # between two checkpoints
TIME_SHARE = 0.03  # the most that writing them may take
BYTES_PER_SECOND = 500e6  # a guess, until one has been written
PIECE = 2**24  # values that go to the host at a time
Result = TypeVar("Result")


@dataclass
class Checkpoint:
    """Of one run, in a folder. With no folder it keeps nothing."""

    folder: Path | None = None
    identity: str = ""
    progress: Progress = QUIET
    reserved: float = 0  # bytes of the disk that the finished run needs
    _pieces: dict[str, Tensor] = field(default_factory=dict)
    _last: float = field(default_factory=time.monotonic)
    _write_seconds: float | None = None

    @property
    def path(self) -> Path:
        assert self.folder
        return self.folder / f"neuroncat-{self.identity}.checkpoint"

    def hold(self, name: str, arrays: Sequence[Tensor | np.ndarray]) -> None:
        """Keep these from now on. If an earlier attempt kept them, they all take its values."""
        pieces = {
            f"{name}/{number}-{array.dtype}-{'x'.join(map(str, array.shape))}/{at}": piece
            for number, array in enumerate(map(torch.as_tensor, arrays))
            if array.numel()
            for at, piece in enumerate(array.split(max(1, PIECE // array[0].numel())))
        }
        self._pieces |= pieces
        if not (self._earlier and self._pieces.keys() <= set(self._earlier.namelist())):
            return
        with torch.inference_mode():
            for key, piece in pieces.items():
                stored = torch.frombuffer(bytearray(self._earlier.read(key)), dtype=piece.dtype)
                piece.copy_(stored.view(piece.shape))

    def map(
        self,
        runner: Runner,
        sequences: Sequences,
        work: Callable[[Batch], Result],
        advance: Advance,
        gathered: Sequence[Tensor | np.ndarray],
    ) -> Iterator[Result]:
        """`runner.map` for a caller who adds each result to the `gathered` arrays, and to nothing else."""
        done = np.zeros(len(sequences), dtype=bool)
        self.hold("sweep", [done, *gathered])
        if self._earlier:
            self._earlier.close()
        if done.any():
            self.progress.say(f"Resuming from {self.path}: {done.sum():,} of {len(done):,} prompts are done.")

        def work_on_the_rest(batch: Batch) -> tuple[np.ndarray, Result] | None:
            new = ~done[batch.members]
            rest = replace(
                batch, members=batch.members[new], rows=batch.rows[new], columns=batch.columns[new]
            )
            return (rest.members, work(rest)) if new.any() else None

        for found in runner.map(sequences, work_on_the_rest, advance):
            if found:
                yield found[1]
                done[found[0]] = True
                del found  # before the next batch needs the memory
                self._write_if_due()
        self._pieces.clear()

    def remove(self) -> None:
        """Along with any that a kill left half written."""
        self._remove("*")

    def _remove(self, ending: str) -> None:
        for path in self.path.parent.glob(self.path.name + ending):
            with suppress(OSError):
                path.unlink()

    @cached_property
    def _earlier(self) -> ZipFile | None:
        if not self.folder or not self.path.exists():
            return None
        with suppress(OSError, BadZipFile, EOFError):
            if (archive := ZipFile(self.path)).testzip() is None:
                return archive
        self.progress.say(f"{self.path} is damaged, so the sweep starts again.")
        return None

    def _write_if_due(self) -> None:
        size, start = sum(piece.nbytes for piece in self._pieces.values()), time.monotonic()
        pause = max(LEAST_SECONDS, (self._write_seconds or size / BYTES_PER_SECOND) / TIME_SHARE)
        if not self.folder or start - self._last < pause:
            return
        self._remove(".*")
        try:
            self._write(size)
        except OSError as error:
            self.progress.say(
                f"The sweep goes on with no more checkpoints: {error.strerror or first_line(error)}."
            )
            self._remove(".*")
            self.folder = None
        self._last = time.monotonic()
        self._write_seconds = self._last - start

    def _write(self, size: int) -> None:
        if shutil.disk_usage(self.path.parent).free < size + self.reserved:
            raise OSError(f"one would take {size / 1e6:,.0f} MB, and {self.path.parent} has too little room")
        draft = Path(f"{self.path}.{os.getpid()}")
        with draft.open("wb") as stream:
            with ZipFile(stream, "w") as archive:
                for key, piece in self._pieces.items():
                    archive.writestr(
                        key, piece.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
                    )
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(self.path)
