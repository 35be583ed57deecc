"""What a run will cost in time, memory and disk, worked out before the weights are read."""

import shutil
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest.labels import control
from neuroncat.ingest.labels.rules import MOST_VALUES
from neuroncat.ingest.model import devices
from neuroncat.ingest.model.architecture import dissect
from neuroncat.ingest.model.batches import ROW_WIDTH
from neuroncat.ingest.model.loading import Source
from neuroncat.ingest.model.packing import pack
from neuroncat.ingest.prompts.tokens import tokenize
from neuroncat.ingest.run import ranking
from neuroncat.ingest.run.settings import Job

ROW_BYTES = 110  # of a neuron's statistics and labels at one place, once compressed
PROMPT_BYTES = 2000  # its text, tokens, and group in each grouping
WORKSPACE = {True: 5e8, False: 4e9}  # for a batch, or for labelling: on a CPU, and on a GPU
BEYOND_PRODUCTS = 1.6  # a whole run, relative to the model's matrix products at full speed


@dataclass(frozen=True)
class Cost:
    prompts: int
    seconds: float
    memory: int  # beyond what is in use now
    disk: int

    def __str__(self) -> str:
        duration = (
            f"{self.seconds / 3600:.1f} h"
            if self.seconds > 5400
            else f"{max(1, round(self.seconds / 60))} min"
        )
        space = f"{_size(self.memory)} of memory and {_size(self.disk)} of disk"
        return f"{self.prompts:,} prompts: roughly {duration}, {space}"

    def check_fits(self, source: Source, folder: Path) -> None:
        for what, needed, free in (
            (f"memory on {source.device}", self.memory, devices.free_bytes(source.device)),
            (f"disk in {folder.resolve()}", 2 * self.disk, shutil.disk_usage(folder).free),  # with its log
        ):
            if needed > free:
                raise NeuroncatError(
                    f"this run needs {_size(needed)} of {what}, and {_size(free)} is free:"
                    " use fewer operands, a lower --top or, for the weights, --device auto"
                )


def estimate(source: Source, job: Job, template: Template) -> Cost:
    model, problems = source.skeleton(), job.problems()
    anatomy, itemsize = dissect(model), devices.DTYPES[source.dtype].itemsize
    hidden = model.config.get_text_config().hidden_size
    layers = len(anatomy.layers)
    width = max(part.numel() for part in anatomy.layers[0].down.parameters()) // hidden

    spread = tokenize(
        source.tokenizer, template, problems.take(np.linspace(0, len(problems) - 1, 499).astype(int))
    )
    spread.sequences().check_within(anatomy.context)
    run_of_rows = tokenize(
        source.tokenizer, template, problems.take(slice(len(problems) // 2, len(problems) // 2 + 500))
    )
    tokens = len(problems) * pack(run_of_rows.sequences(), ROW_WIDTH).tokens.size / len(run_of_rows)
    tokens += 40 * min(len(problems), 2 * ranking.SAMPLE)  # ranking, and trying templates

    weights = sum(part.numel() for part in model.parameters())
    reads = len(problems) * spread.answer_lengths.mean()
    grids = layers * min(job.top, width)
    distinct = [len(np.unique(problems[variable])) for variable in ("a", "b", "result")]
    groups = 200 + sum(count if count <= MOST_VALUES else 1000 for count in distinct)
    disk = spread.places * (grids * (job.hi - job.lo + 1) ** 2 + layers * width * ROW_BYTES)
    memory = (
        (weights * itemsize if source.model is None and not source.spread else 0)
        + spread.places * (2 * groups + len(spread.answer_tokens())) * layers * width * 4
        + (reads * (grids + control.drawn_neurons(len(problems))) + len(problems) * grids) * itemsize
        + len(problems) * PROMPT_BYTES
        + disk
        + WORKSPACE[source.device.type == "cpu"] * min(1, layers * width / 80_000)
    )
    seconds = BEYOND_PRODUCTS * 2 * weights * tokens / _flops(source.device, devices.DTYPES[source.dtype])
    return Cost(len(problems), seconds, int(memory), disk)


@cache
def _flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best of a quarter of a second's tries: the first ones wait for threads and clocks to wake."""
    side = 768 if device.type == "cpu" else 4096
    matrix, times = torch.ones(side, side, device=device, dtype=dtype), list[float]()
    while len(times) < 2 or sum(times) < 0.25:
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(1, round(count / 1e6))} MB"
