"""The one module that knows how architectures differ.

TransformerLens's adapters say where each part of a model lives. The transformers model itself is what
runs: it is faster than the bridge around it, and a model that a user lends us stays as it was.
"""

import copy
from dataclasses import dataclass
from typing import Any

from torch import nn

from neuroncat.catalog.errors import NeuroncatError


@dataclass(frozen=True)
class Layer:
    block: nn.Module
    down: nn.Module  # the MLP's down projection; its inputs are the neurons
    attention: nn.Module | None  # None in a hybrid model's convolution or state-space layers
    out: nn.Module | None  # the attention's output projection; its inputs are the heads
    mlp_norm: nn.Module | None  # a norm between the MLP and the residual stream (OLMo 2, Gemma 2)
    attention_norm: nn.Module | None


@dataclass(frozen=True)
class Anatomy:
    layers: list[Layer]
    final_norm: nn.Module | None
    unembed: nn.Module
    neuron_module: str  # the path of `down`, with {layer}
    heads: int
    context: int | None  # the most tokens that the model takes
    window: int | None  # the reach of its sliding-window attention
    residual_multiplier: float
    capped_logits: bool


def dissect(model: Any) -> Anatomy:
    """Find the parts of a transformers causal language model, or say why its neurons cannot be read."""
    kind = type(model).__name__
    config = model.config.get_text_config()
    parts = _component_mapping(model)
    if not {"blocks", "unembed"} <= parts.keys() or model.config.is_encoder_decoder:
        raise NeuroncatError(f"{kind} is not a decoder-only language model")
    inside = parts["blocks"].submodules
    down = _path(inside, "mlp", "out")
    if any("experts" in name for name, _ in model.named_modules()):
        raise NeuroncatError(
            f"{kind} is a mixture of experts: each token uses other neurons, so a neuron has no operand grid"
        )
    layers = []
    for index, block in enumerate(model.get_submodule(parts["blocks"].name)):
        if (projection := _find(block, down)) is None:
            raise NeuroncatError(f"layer {index} of {kind} has no MLP down projection, so no neurons to read")
        out = _find(block, _path(inside, "attn", "o"))
        attention = _find(block, _path(inside, "attn")) if out else None
        norms = _find(block, _path(inside, "ln2_post")), _find(block, _path(inside, "ln1_post"))
        layers.append(Layer(block, projection, attention, out, *norms))
    return Anatomy(
        layers=layers,
        final_norm=_find(model, _path(parts, "ln_final")),
        unembed=model.get_output_embeddings(),
        neuron_module=f"{parts['blocks'].name}.{{layer}}.{down}",
        heads=config.num_attention_heads,
        context=getattr(config, "max_position_embeddings", None),
        window=getattr(config, "sliding_window", None) or getattr(config, "window_size", None),
        residual_multiplier=getattr(config, "residual_multiplier", 1.0),
        capped_logits=bool(getattr(config, "final_logit_softcapping", None)),
    )


def _component_mapping(model: Any) -> dict[str, Any]:
    from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_config_from_hf

    for kind in type(model).__mro__:
        try:
            config = build_bridge_config_from_hf(copy.deepcopy(model.config), kind.__name__, "", model.dtype)
            return ArchitectureAdapterFactory.select_architecture_adapter(config).component_mapping
        except ValueError:
            continue
    raise NeuroncatError(f"TransformerLens has no adapter for {type(model).__name__}")


def _path(parts: dict[str, Any], *keys: str) -> str | None:
    names = []
    for key in keys:
        if key not in parts:
            return None
        names.append(parts[key].name)
        parts = parts[key].submodules
    return ".".join(filter(None, names))


def _find(root: nn.Module, path: str | None) -> nn.Module | None:
    try:
        return root.get_submodule(path) if path else None
    except AttributeError:
        return None
