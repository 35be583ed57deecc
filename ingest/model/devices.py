"""Devices, precision and memory: what this machine offers."""

import ctypes
import gc
import logging
import os
import platform
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from neuroncat.catalog.errors import NeuroncatError, first_line, option
from neuroncat.ingest.model import host_memory, offloading

if TYPE_CHECKING:
    from neuroncat.ingest.model.network import Network

CPU = torch.device("cpu")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
WEIGHTS_SHARE = 0.8  # of each device's free memory, at most, for a spread model; batches need the rest
_DTYPE_NICKNAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# The words of a GPU's driver, of cuBLAS, and of the host's allocator on Unix, on Windows and in C++.
_OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED|can't allocate memory|not enough memory|bad.alloc")
_LOG = logging.getLogger(__name__)
_warn_once = cache(_LOG.warning)


def find_device(name: str | None) -> torch.device:
    """The device asked for; by default, and for "auto", the GPU if torch can use one."""
    if name not in (None, "auto"):
        return _tested(str(name))
    if gpu := torch.accelerator.current_accelerator(check_available=True):
        try:
            return _tested(gpu.type)
        except NeuroncatError as error:
            obstacle: str | None = str(error)
    else:
        obstacle = _cuda_obstacle()
    if obstacle:
        _warn_once(f"There is a GPU, but the CPU will do the work: {obstacle}")
    return CPU


def _tested(name: str) -> torch.device:
    try:
        # Labels are fitted in double precision, which Apple's GPUs lack.
        probe = torch.ones(1, device=name.lower(), dtype=torch.float64)
        probe.item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        obstacle = (name.lower().startswith("cuda") and _cuda_obstacle()) or first_line(error)[:120]
        raise NeuroncatError(f"device {name!r} cannot be used here: {obstacle}") from error
    return probe.device


def _cuda_obstacle() -> str | None:
    """Why torch does not see an NVIDIA GPU that the driver does, unless the user has hidden it."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        cards = subprocess.check_output(query, stderr=subprocess.DEVNULL, text=True, timeout=20)
        card, driver = cards.splitlines()[0].rsplit(", ", 1)
    except (OSError, subprocess.SubprocessError, IndexError, ValueError):
        return None
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
    return (
        f"this torch is built for {build}, and cannot use the {card} with driver {driver}."
        " Install a build of torch that suits the driver."
    )


def announce(network: "Network") -> None:
    """Say where a loaded model runs. The command line shows it; in Python it is logged at level INFO."""
    weights = list(network.model.parameters())
    used = sorted({network.device, *(weight.device for weight in weights if not weight.is_meta)}, key=str)
    offloaded = sum(weight.nbytes for weight in weights if weight.is_meta)
    _LOG.info(
        f"Running on {' and '.join(map(device_name, used))} in {dtype_name(network.dtype)}"
        + (f", with {size_text(offloaded)} of weights offloaded." if offloaded else ".")
    )


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def find_dtype(name: str) -> str:
    found = _DTYPE_NICKNAMES.get(name.lower(), name.lower())
    if found not in DTYPES:
        raise NeuroncatError(f"unknown dtype {name!r}: choose from {', '.join(DTYPES)}")
    return found


def default_dtype(stored: object, device: torch.device) -> str:
    """bfloat16 only for weights that are stored so, on hardware that is fast at it."""
    if device.type == "cuda":
        fast = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        fast = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if fast and stored == torch.bfloat16 else "float32"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def size_text(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(1, round(count / 1e6))} MB"


def free_bytes(device: torch.device) -> int:
    """What new tensors can take, counting what torch has cached for reuse."""
    backend = torch.get_device_module(device)
    if not hasattr(backend, "mem_get_info"):  # the CPU, or a GPU that shares its memory
        return host_memory.available()
    return (
        backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)
    )


def placement(
    device: torch.device, spread: bool, max_memory: dict[int | str, str] | None, reserved: int
) -> dict[str, Any]:
    """Where `from_pretrained` is to put the weights.

    A spread model fills each GPU, then the host, then the disk, and leaves at least `reserved` bytes on `device`.
    """
    if not spread:
        return {"device_map": device}
    drop_unused_models()

    def room(on: torch.device) -> int:
        free = free_bytes(on)
        return max(0, min(int(WEIGHTS_SHARE * free), free - reserved * (on == device)))

    # Asking a GPU for its free memory takes some of it, so ask only if the user has not said what to use.
    gpus = range(0 if device == CPU or max_memory else torch.accelerator.device_count())
    rooms: dict[int | str, int] = {gpu: room(torch.device(device.type, gpu)) for gpu in gpus}
    return {
        "device_map": "auto",
        "max_memory": dict(max_memory) if max_memory else rooms | {"cpu": room(CPU)},
        "offload_folder": str(offloading.scratch_folder()),
    }


def batch_tokens(network: "Network") -> int:
    """How many tokens there is room for at once: a power of two, so that a little more free memory changes no sum."""
    units = network.units
    itemsize = network.dtype.itemsize if units is network.neurons else 4
    values = len(units.layers) * units.width + 16 * max(units.computed, network.neurons.width)
    per_token = itemsize * values + 4 * network.vocabulary
    fitting = max(1, free_bytes(network.device) // 3 // per_token)
    return 1 << (fitting.bit_length() - 1)


def fastest_batch(device: torch.device) -> int:
    """In tokens. A CPU is fastest while a layer's activations stay in its cache; a GPU needs large batches."""
    return 1024 if device.type == "cpu" else 16_384


def drop_unused_models() -> None:
    """Such as the revision before this one: hooks tie a model into cycles, and torch caches what it frees."""
    gc.collect()
    torch.cuda.empty_cache()
    return_freed_memory()


def return_freed_memory() -> None:
    """glibc keeps what one phase freed, which the next phase's larger tensors cannot use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def refusing_when_full() -> Iterator[None]:
    """For the work that a smaller batch does not shrink."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if out_of_memory(error):
            raise NeuroncatError(f"out of memory: {memory_advice()}") from error
        raise


def out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def memory_advice() -> str:
    return (
        f"use fewer prompts or a lower {option('top')}, or set {option('device')} to auto to offload weights"
    )
