"""Checking a device: the same ingest and ablation of a small random model there and on the CPU.

The CPU works in float32, on weights that the device's precision holds exactly. Each figure's error is the
norm of its differences from the CPU's values, over the norm of those values. Labels are the exception: the
least rounding can tip one over its threshold, so their error is the share of neurons that are fitted differently.
"""

import string
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from neuroncat.catalog.bags import save_bag
from neuroncat.catalog.compose import of_neurons
from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.ingest.interventions.ablation import ablate
from neuroncat.ingest.model import devices
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.run.duration import flops
from neuroncat.ingest.run.pipeline import ingest

LAYERS, NEURONS = 2, 64
# The largest errors that pass, for values and for labels. Products in TF32, with its 10 bits, fail as float32.
TOLERANCES = {"float32": (1e-4, 0.05), "float16": (0.02, 0.1), "bfloat16": (0.1, 0.25)}
SAME_FIT = 0.02  # of a neuron's variance
LABELS = "labels: explained variance"
_BY_NEURON = "FROM neurons ORDER BY place, layer, neuron"
FIGURES = {
    "sweep: answer logits": "SELECT answer_logit FROM predictions ORDER BY place, a, b",
    "sweep: mean activations": f"SELECT mean_activation {_BY_NEURON}",
    "sweep: direct logits": f"SELECT direct_logit {_BY_NEURON}",
    "gradients: neuron effects": f"SELECT effect {_BY_NEURON}",
    "gradients: head effects": "SELECT effect FROM heads ORDER BY place, layer, head",
    LABELS: "SELECT coalesce(explained, 0) FROM neurons WHERE place = 0 ORDER BY layer, neuron",
    "ablation: logit changes": "SELECT logit_change FROM ablation_results WHERE arm = 'bag' ORDER BY size, a, b",
}


@dataclass(frozen=True)
class DeviceCheck:
    device: str
    dtype: str
    figures: Rows  # figure, error, tolerance, agrees
    flops: float  # of matrix products, in `dtype`
    cpu_flops: float  # in float32

    @property
    def failed(self) -> list[str]:
        return [row["figure"] for row in self.figures if not row["agrees"]]

    def __str__(self) -> str:
        return (
            f"{self.figures.to_table()}\n{self.device} multiplies matrices at {self.flops / 1e12:.3g} TFLOP/s in"
            f" {self.dtype}, which is {self.flops / self.cpu_flops:.3g} times the CPU's speed in float32."
        )


def check_device(device: str | None = None, dtype: str = "float32") -> DeviceCheck:
    """Compare a device's results with the CPU's, and measure its speed. It needs no download and no catalog."""
    where, dtype = devices.find_device(device), devices.find_dtype(dtype)
    if where == devices.CPU and device in (None, "auto"):  # the CPU would pass, in the name of a GPU
        raise NeuroncatError(f"torch finds no GPU to check: set {option('device')} to cpu to check the CPU")
    with tempfile.TemporaryDirectory(prefix="neuroncat-check-") as scratch:
        folder = Path(scratch)
        _save_random_model(folder, dtype)
        found = _figures(folder, Catalog(folder / "device.duckdb"), device, dtype)
        expected = _figures(folder, Catalog(folder / "cpu.duckdb"), "cpu", "float32")
    rows = Rows(_compared(name, found[name], expected[name], dtype) for name in FIGURES)
    speeds = flops(where, devices.DTYPES[dtype]), flops(devices.CPU, torch.float32)
    return DeviceCheck(devices.device_name(where), dtype, rows, *speeds)


def _compared(figure: str, found: np.ndarray, expected: np.ndarray, dtype: str) -> Row:
    for_values, for_labels = TOLERANCES[dtype]
    if figure == LABELS:
        error, tolerance = float(np.mean(abs(found - expected) > SAME_FIT)), for_labels
    else:
        error, tolerance = float(np.linalg.norm(found - expected) / np.linalg.norm(expected)), for_values
    return {"figure": figure, "error": error, "tolerance": tolerance, "agrees": error <= tolerance}


def _figures(model: Path, catalog: Catalog, device: str | None, dtype: str) -> dict[str, np.ndarray]:
    # Every neuron is a top neuron, so that rounding cannot change which ones get the finer labels.
    ingest(
        model,
        catalog,
        operands="0-9",
        template="bare",
        top=NEURONS,
        device=device,
        dtype=dtype,
        progress=QUIET,
    )
    neurons = [(0, layer, neuron) for layer in range(LAYERS) for neuron in range(NEURONS // 4)]
    bag = save_bag(catalog, "check", of_neurons(catalog, neurons))
    ablate(catalog, bag, on="a < b", mode="zero", device=device, progress=QUIET)
    columns = {name: catalog.arrays(query).popitem()[1] for name, query in FIGURES.items()}
    return {name: np.ma.filled(values, np.nan) for name, values in columns.items()}


def _save_random_model(folder: Path, dtype: str) -> None:
    """A Llama, with a token for each character."""
    vocabulary = {piece: index for index, piece in enumerate(["<s>", *string.printable])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<s>"))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"),
        decoders.Fuse(),
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>").save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=128,
        intermediate_size=NEURONS,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.08,
        bos_token_id=0,
        eos_token_id=0,
    )
    with torch.random.fork_rng(devices=[]), devices.CPU:
        torch.default_generator.manual_seed(0)
        transformers.LlamaForCausalLM(config).to(devices.DTYPES[dtype]).save_pretrained(folder)
