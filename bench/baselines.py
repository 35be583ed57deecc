"""Plain TransformerLens loops, tuned as a careful user would: no padding, logits only where they are read."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import DynamicCache

from neuroncat.ingest.prompts.tokens import Prompts


def bridge_of(model: Any) -> Any:
    """It rewires the model in place, so time neuroncat first."""
    return build_bridge_from_module(model, type(model).__name__, hf_config=model.config)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def batches(prompts: Prompts, size: int, device: Any) -> Iterator[tuple[torch.Tensor, int]]:
    """Ids of prompts that are equally long, and how many positions at their end are read."""
    sequences = prompts.sequences()
    for length, answer in np.unique(
        np.stack([sequences.lengths, prompts.answer_lengths], 1), axis=0
    ).tolist():
        alike = sequences.tokens[(sequences.lengths == length) & (prompts.answer_lengths == answer), :length]
        for ids in torch.as_tensor(alike, device=device).long().split(size):
            yield ids, answer + prompts.checks_stop


@torch.no_grad()
def sweep(bridge: Any, prompts: Prompts, size: int, cache_prefix: bool) -> None:
    """Sum every neuron at the answer positions, on the device, and take the predictions."""
    device, totals = bridge.cfg.device, {}
    shared = int((prompts.tokens == prompts.tokens[0]).all(0).argmin()) if cache_prefix else 0
    prefix = DynamicCache()
    if shared:
        bridge(
            torch.as_tensor(prompts.tokens[:1, :shared], device=device).long(),
            past_key_values=prefix,
            use_cache=True,
        )
    for ids, reads in batches(prompts, size, device):

        def add(activations: torch.Tensor, hook: Any, reads: int = reads) -> None:
            totals[hook.name] = totals.get(hook.name, 0) + activations[:, -reads:].sum(
                (0, 1), dtype=torch.float32
            )

        options: dict[str, Any] = {"use_cache": bool(shared), "logits_to_keep": reads}
        if shared:
            options["past_key_values"] = copy.deepcopy(prefix)
            options["past_key_values"].batch_repeat_interleave(len(ids))
        hooks = [(f"blocks.{layer}.mlp.hook_post", add) for layer in range(bridge.cfg.n_layers)]
        bridge.run_with_hooks(ids[:, shared:], fwd_hooks=hooks, **options).argmax(-1).cpu()


@torch.no_grad()
def ablate(bridge: Any, prompts: Prompts, neurons: np.ndarray, size: int) -> None:
    """Zero some neurons [n, (place 0, layer, neuron)] and take the predictions."""
    position = -1 - prompts.checks_stop

    def zero(activations: torch.Tensor, hook: Any, indices: list[int]) -> None:
        activations[:, position, indices] = 0

    hooks = [
        (f"blocks.{layer}.mlp.hook_post", partial(zero, indices=neurons[neurons[:, 1] == layer, 2].tolist()))
        for layer in np.unique(neurons[:, 1])
    ]
    for ids, reads in batches(prompts, size, bridge.cfg.device):
        bridge.run_with_hooks(ids, fwd_hooks=hooks, logits_to_keep=reads, use_cache=False).argmax(-1).cpu()
