"""What a run will cost in time, memory and disk, worked out before the weights are read."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest.labels import control
from neuroncat.ingest.labels.rules import MOST_VALUES
from neuroncat.ingest.model import devices
from neuroncat.ingest.model.architecture import Anatomy, dissect
from neuroncat.ingest.model.batches import ROW_WIDTH
from neuroncat.ingest.model.devices import size_text
from neuroncat.ingest.model.loading import Source
from neuroncat.ingest.model.packing import pack
from neuroncat.ingest.prompts.tokens import tokenize
from neuroncat.ingest.run.duration import Work
from neuroncat.ingest.run.settings import Job

ROW_BYTES = 110  # of a neuron's statistics and labels at one place, once compressed
PROMPT_BYTES = 2000  # its text, tokens, and group in each grouping
WORKSPACE = {True: 1.5e9, False: 4e9}  # for a batch, or for labelling: on a CPU, and on a GPU


@dataclass(frozen=True)
class Cost:
    prompts: int
    seconds: float
    memory: int  # on the model's device, beyond what is in use now
    host_memory: int  # beside that, if the device is a GPU
    disk: int

    def __str__(self) -> str:
        memory = f"{size_text(self.memory)} of memory"
        if self.host_memory:
            memory += f" on the GPU, {size_text(self.host_memory)} on the host"
        return f"{self.prompts:,} prompts: roughly {_time_text(self.seconds)}, {memory} and {size_text(self.disk)} of disk"

    def check_fits(self, source: Source, folder: Path) -> None:
        if self._shortage(source.device, folder):
            devices.drop_unused_models()  # which takes a moment, so only now
            if shortage := self._shortage(source.device, folder):
                raise NeuroncatError(f"this run needs {shortage}: {devices.memory_advice()}")

    def _shortage(self, device: torch.device, folder: Path) -> str | None:
        for what, needed, free in (
            (f"memory on {device}", self.memory, devices.free_bytes(device)),
            ("memory on the host", self.host_memory, devices.free_bytes(devices.CPU)),
            (f"disk in {folder.resolve()}", 2 * self.disk, shutil.disk_usage(folder).free),  # with its log
        ):
            if needed > free:
                return f"{size_text(needed)} of {what}, and {size_text(free)} is free"
        return None


def _time_text(seconds: float) -> str:
    if seconds < 120:
        return f"{max(5, 5 * round(seconds / 5))} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def estimate(source: Source, job: Job, template: Template) -> Cost:
    model, problems = source.skeleton(), job.problems()
    anatomy, itemsize = dissect(model), devices.DTYPES[source.dtype].itemsize
    hidden = model.config.get_text_config().hidden_size
    layers, down = len(anatomy.layers), anatomy.layers[0].down
    # A quantised layer packs several weights into each element, but still states its width.
    width = getattr(down, "in_features", None) or max(part.numel() for part in down.parameters()) // hidden
    if source.dictionary:  # a guess, since only the first of its two passes finds which features live
        coders = source.dictionary.coders.values()
        layers, width = len(coders), min(width, max(len(coder.directions) for coder in coders))

    spread = tokenize(
        source.tokenizer, template, problems.take(np.linspace(0, len(problems) - 1, 499).astype(int))
    )
    spread.sequences().check_within(anatomy.context)
    run_of_rows = tokenize(
        source.tokenizer, template, problems.take(slice(len(problems) // 2, len(problems) // 2 + 500))
    )
    tokens = len(problems) * pack(run_of_rows.sequences(), ROW_WIDTH).tokens.size / len(run_of_rows)

    reads = len(problems) * spread.answer_lengths.mean()
    grids = layers * min(job.top, width)
    distinct = [len(np.unique(problems[variable])) for variable in ("a", "b", "result")]
    groups = 200 + sum(count if count <= MOST_VALUES else 1000 for count in distinct)
    disk = spread.places * (grids * job.task.defined.size + layers * width * ROW_BYTES)
    unloaded = _weight_bytes(model, anatomy, itemsize) if source.model is None else 0
    memory = (
        (0 if source.spread else unloaded)
        + spread.places * (2 * groups + len(spread.answer_tokens())) * layers * width * 4
        + (reads * (grids + control.drawn_neurons(len(problems))) + len(problems) * grids) * itemsize
        + WORKSPACE[source.device.type == "cpu"] * min(1, layers * width / 80_000)
    )
    on_host = len(problems) * PROMPT_BYTES + disk  # the tables wait there to be written
    if source.device == devices.CPU:
        memory, on_host = memory + on_host, 0
    work = Work(
        prompts=len(problems),
        places=spread.places,
        reads=reads,
        swept_tokens=tokens * (2 if source.dictionary else 1),
        own_tokens=spread.lengths.mean() - (spread.tokens == spread.tokens[0]).all(0).argmin(),
        racing=len(job.wordings) > 1 and not job.like,
        block_weights=_block_weights(anatomy),
        unembedding_weights=sum(part.numel() for part in anatomy.unembed.parameters()),
        neurons=layers * width,
        grids=grids,
        groups=groups,
        loaded_bytes=unloaded,
    )
    seconds = work.seconds(source.device, devices.DTYPES[source.dtype])
    return Cost(len(problems), seconds, int(memory), on_host, disk)


def _block_weights(anatomy: Anatomy) -> int:
    return sum(part.numel() for layer in anatomy.layers for part in layer.block.parameters())


def _weight_bytes(skeleton: Any, anatomy: Anatomy, itemsize: int) -> float:
    """Once loaded. Quantising shrinks the blocks, and leaves the embeddings as they are."""
    every = sum(part.numel() for part in skeleton.parameters())
    if not (quantised := getattr(skeleton.config, "quantization_config", None)):
        return every * itemsize
    in_blocks = _block_weights(anatomy)
    eight_bits = quantised.get("load_in_8bit") or quantised.get("quant_method") == "fp8"
    return (every - in_blocks) * itemsize + in_blocks * quantised.get("bits", 8 if eight_bits else 4) / 8
