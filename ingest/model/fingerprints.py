"""Telling one model in memory from another, by all that decides what it computes.

A fingerprint is `weights~rest`. The first part covers the configuration, parameters and tokenizer, and is
all that a run of method 1 has. The second covers buffers, the modules themselves, and the user's hooks.
Neither depends on the device, unless hooks change the model's output, and saving the model changes neither.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from neuroncat.catalog.store.runs import METHOD
from neuroncat.ingest.model.network import Network

SAMPLE = [f"What is {number} + {number * 7}= {number}" for number in range(1100)]


def of_model(model: Any, tokenizer: Any, method: int = METHOD) -> str:
    from accelerate.utils import align_module_device

    settings = {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
    settings["transformers_version"] = None
    lasting = json.dumps(_lasting(settings), sort_keys=True, default=str)
    weights = xxhash.xxh3_128((repr(sorted(settings.items())) if method == 1 else lasting).encode())
    rest = xxhash.xxh3_64(_hooked_output(model, tokenizer))
    for module in model.modules():
        adapter_state = [getattr(module, name, None) for name in ("active_adapters", "disable_adapters")]
        if hasattr(module, "lora_A"):
            weights.update(repr([*adapter_state, module.scaling]).encode())
        rest.update(repr(_description(module)).encode())
        with align_module_device(module):
            for weight in module.parameters(recurse=False):
                weights.update(sums(weight))
            for buffer in module.buffers(recurse=False):
                # Rounded, because a rotary table's last bits depend on the machine that computed it.
                rest.update(sums(buffer.bfloat16() if buffer.is_floating_point() else buffer))
    return f"{with_tokenizer(weights.hexdigest(), tokenizer)}~{rest.hexdigest()}"


def with_tokenizer(fingerprint: str, tokenizer: Any) -> str:
    """A tokenizer that does not come with the weights is part of what identifies a run."""
    sample = tokenizer(SAMPLE)["input_ids"]
    return xxhash.xxh3_128_hexdigest(repr([fingerprint, tokenizer.bos_token_id, sample]).encode())


def sums(tensor: Tensor) -> bytes:
    """The row and column sums of a tensor's bits, which leaves the tensor on its device."""
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    bits = torch.atleast_2d(tensor.detach().view(integer)).flatten(1)
    return torch.cat([bits.sum(0, dtype=torch.int32), bits.sum(1, dtype=torch.int32)]).cpu().numpy().tobytes()


def _lasting(settings: dict[Any, Any]) -> dict[Any, Any]:
    """Without what saving and loading fill in, also in the configuration of each part, such as a vision tower."""
    return {
        key: _lasting(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in ("architectures", "dtype", "transformers_version") and not str(key).startswith("_")
    }


def _description(module: nn.Module) -> list[Any]:
    """Its kind, its constants such as an epsilon or a scale, and which of its adapters are on."""
    switches = ("_active_adapter", "_disable_adapters")
    own = sorted(item for item in vars(module).items() if isinstance(item[1], float) or item[0] in switches)
    return [type(module).__name__, own]


def _hooked_output(model: Any, tokenizer: Any) -> bytes:
    """Code cannot be compared, so a model that the user's code changes is known by its output on a sample."""
    modules = list(model.modules())
    tables = [table for module in modules for table in (module._forward_pre_hooks, module._forward_hooks)]
    tables += [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]
    patched = any("forward" in vars(module) and not hasattr(module, "_hf_hook") for module in modules)
    if not patched and not any(tables):
        return b""
    network = Network(model, tokenizer)
    ids = [token for tokens in tokenizer(SAMPLE[::17])["input_ids"] for token in tokens]
    length = min(16, network.anatomy.context or 16)
    rows = torch.tensor(ids[: len(ids) // length * length], device=network.device).view(-1, length)
    last = torch.arange(length - 1, rows.numel(), length, device=network.device)

    def output() -> bytes:
        with network.borrowed():
            found = network.forward({"input_ids": rows, "use_cache": False}, last, {})
        return sums(found.logits)

    hooked = output()
    with _emptied(tables):
        return hooked if patched or hooked != output() else b""


@contextmanager
def _emptied(tables: list[dict[int, Any]]) -> Iterator[None]:
    kept = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, hooks in zip(tables, kept, strict=True):
            table.update(hooks)
