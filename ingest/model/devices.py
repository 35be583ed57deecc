"""Devices, precision and memory: what this machine offers."""

import atexit
import ctypes
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import psutil
import torch

from neuroncat.catalog.errors import NeuroncatError, first_line

if TYPE_CHECKING:
    from neuroncat.ingest.model.network import Network

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPE_NICKNAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def find_device(name: str | None) -> torch.device:
    """The device asked for; by default, and for "auto", CUDA where there is one."""
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.zeros(1, device=str(name).lower()).device
        torch.zeros(1, device=device, dtype=torch.float64).item()  # labels are fitted in double precision
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise NeuroncatError(f"device {name!r} cannot be used here: {first_line(error)[:120]}") from error
    return device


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


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + reusable


def placement(
    device: torch.device, spread: bool, max_memory: dict[int | str, str] | None, reserved: int
) -> dict[str, Any]:
    """Where `from_pretrained` is to put the weights. A spread model leaves `reserved` bytes free on `device`."""
    if not spread:
        return {"device_map": device}
    from accelerate.utils import get_max_memory

    room = get_max_memory()
    room[device.index if device.type == "cuda" else "cpu"] -= reserved
    folder = tempfile.TemporaryDirectory(prefix="neuroncat-offload-")
    atexit.register(folder.cleanup)
    return {"device_map": "auto", "max_memory": max_memory or room, "offload_folder": folder.name}


def batch_tokens(network: "Network") -> int:
    """How many tokens a batch takes: a power of two, so that a little more free memory changes no sum."""
    per_token = network.dtype.itemsize * (
        network.layers * network.width + network.vocabulary + 16 * network.width
    )
    fitting = max(1, free_bytes(network.device) // 3 // per_token)
    # A CPU is fastest while a layer's activations stay in its cache; a GPU needs large batches.
    return min(1 << (fitting.bit_length() - 1), 1024 if network.device.type == "cpu" else 16_384)


def return_freed_memory() -> None:
    """glibc keeps what one phase freed, which the next phase's larger tensors cannot use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def refusing_when_full() -> Iterator[None]:
    """For the work that a smaller batch does not shrink."""
    try:
        yield
    except RuntimeError as error:
        if out_of_memory(error):
            raise NeuroncatError(
                "out of memory: use fewer operands, a lower --top, or --device auto"
            ) from error
        raise


def out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
