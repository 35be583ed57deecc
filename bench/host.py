"""The host's share of an ingest on a GPU, with the device's work taken out. It needs no GPU.

The prompts and layers are those of the Llama-3-8B case, but the model is thin, and runs on the tests' stand-in for a GPU.
Time inside torch's functions counts as the device's. Rows are repeated up to the real model's before they are stored.
"""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pyarrow as pa
import torch
from baselines import timed
from shapes import SHAPES, random_llama
from torch.overrides import TorchFunctionMode

from neuroncat.catalog.store.rows import Rows
from neuroncat.ingest import ingest
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.run import checkpoints, ingestion, measure, pipeline

TOP = 10
REPEATS = dict.fromkeys(("stored_neurons", "stored_labels"), SHAPES["llama-8b"][2] // SHAPES["thin"][2])
REPEATS |= dict.fromkeys(("grids", "stored_gradients", "similar_neurons", "neuron_outputs"), 200 // TOP)
STEPS = {
    "reading the task": (pipeline, "plan"),
    "the estimate": (ingestion, "estimate"),
    "listing the rules, while the weights load": (ingestion, "Rulebook"),
    "tokenising, while the weights load": (ingestion, "tokenize"),
    "ranking, sweep, labels and tables": (ingestion, "measure"),
    "of which, the sweep": (measure, "sweep"),
    "writing, once the device is done": (pipeline, "write_run"),
}


class DeviceClock(TorchFunctionMode):
    seconds = overhead = 0.0  # the second is the clock's own cost for a call

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        start = time.perf_counter()
        result = func(*args, **kwargs or {})
        self.seconds += time.perf_counter() - start + self.overhead
        return result

    def host_seconds(self, work: Callable[[], object]) -> float:
        before = self.seconds
        return timed(work) - (self.seconds - before)


def main() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import fake_device  # noqa: F401

    model, tokenizer = random_llama("thin")
    clock, spent, probe = DeviceClock(), Counter[str](), torch.zeros(1)

    def clocked(step: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            if function.__name__ == "write_run":
                args[2].update({name: pa.concat_tables([args[2][name]] * REPEATS[name]) for name in REPEATS})
            results = []
            spent[step] += clock.host_seconds(lambda: results.append(function(*args)))
            return results[0]

        return call

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        settings: dict[str, Any] = {"tokenizer": tokenizer, "template": "bare", "top": TOP, "progress": QUIET}
        ingest(model.to("fake:0"), Path(folder) / "warm.duckdb", operands="0-9", **settings)
        stack.enter_context(
            patch.object(checkpoints, "LEAST_SECONDS", 1e9)
        )  # a GPU's sweep ends before the first
        stack.enter_context(clock)
        clock.overhead = clock.host_seconds(lambda: [probe.dim() for _ in range(10**5)]) / 10**5
        for step, (module, name) in STEPS.items():
            stack.enter_context(patch.object(module, name, clocked(step, getattr(module, name))))
        ingest(model, db := Path(folder) / "c.duckdb", operands="0-299", **settings)
        print(Rows({"step": step, "host seconds": spent[step]} for step in STEPS).to_table())
        print(f"The catalog has {db.stat().st_size / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
