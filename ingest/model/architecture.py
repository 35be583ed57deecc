"""Where each part of a model lives. With `wrappers`, this is all that knows how models differ.

TransformerLens's adapters say where the parts are. The transformers model itself is what runs: it is
faster than the bridge around it, and a model that a user lends us stays as it was.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from neuroncat.catalog.errors import NeuroncatError, first_line
from neuroncat.ingest.model.wrappers import TransformerLensNative

Hook = Callable[[Tensor], Tensor | None]


@dataclass(frozen=True)
class Layer:
    block: nn.Module
    down: nn.Module  # the MLP's down projection; its inputs are the neurons
    attention: nn.Module | None  # None in a hybrid model's convolution or state-space layers
    out: nn.Module | None  # the attention's output projection; its inputs are the heads
    mlp_norm: nn.Module | None  # a norm between the MLP and the residual stream (OLMo 2, Gemma 2)
    attention_norm: nn.Module | None
    mlp: nn.Module | None  # None where its projections sit in the block itself (OPT)
    mlp_input_norm: nn.Module | None  # None where it shares the attention's, or has none


@dataclass(frozen=True)
class Anatomy:
    layers: list[Layer]
    final_norm: nn.Module | None
    unembed: nn.Module
    neuron_module: str  # the path of `down`, with {layer}
    heads: int
    context: int | None  # the most tokens that the model takes
    window: int | None  # the reach of its sliding-window attention


def dissect(model: Any) -> Anatomy:
    """Find the parts of a transformers causal language model, or say why its neurons cannot be read."""
    kind = type(model).__name__
    if reason := _unreadable(model):
        raise NeuroncatError(f"{kind} {reason}")
    parts = _component_mapping(model)
    if not (blocks := _find(model, _path(parts, "blocks"))):
        raise NeuroncatError(f"{kind} is not one stack of blocks that each token passes once")
    inside = parts["blocks"].submodules
    attention = _path(inside, "attn") or _path(inside, "mixer")
    out = _path(inside, "attn", "o") or f"{attention}.o_proj"
    down = _path(inside, "mlp", "out") or _path(inside, "shared_mlp", "out")
    if not any(_find(block, out) for block in blocks.children()):
        raise NeuroncatError(f"{kind} has no attention heads that can be read, so it is not a transformer")

    layers = []
    for index, block in enumerate(blocks.children()):
        if (projection := _find(block, down)) is None:
            raise NeuroncatError(f"layer {index} of {kind} has no MLP down projection, so no neurons to read")
        norms = {name: _find(block, _path(inside, name)) for name in ("ln1", "ln1_post", "ln2", "ln2_post")}
        if norms["ln2_post"] and not norms["ln1"]:  # OLMo Hybrid's adapter calls the norm after attention ln2
            norms["ln1_post"] = norms["ln1_post"] or norms["ln2"]
        heads = _find(block, out)
        attending = _find(block, attention) if heads else None
        mlp = _find(block, (down or "").rpartition(".")[0]), norms["ln2"] if norms["ln1"] else None
        layers.append(Layer(block, projection, attending, heads, norms["ln2_post"], norms["ln1_post"], *mlp))
    config = model.config.get_text_config()
    return Anatomy(
        layers=layers,
        final_norm=_find(model, _path(parts, "ln_final")),
        unembed=model.get_output_embeddings(),
        neuron_module=f"{parts['blocks'].name}.{{layer}}.{down}",
        heads=config.num_attention_heads,
        context=getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None),
        window=getattr(config, "sliding_window", None) or getattr(config, "window_size", None),
    )


def auto_class(config: Any) -> Any:
    """What loads this checkpoint as a language model: if there is a choice, as one that has an adapter."""
    from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES

    autos = (
        transformers.AutoModelForCausalLM,
        transformers.AutoModelForMultimodalLM,
        transformers.AutoModelForSeq2SeqLM,
    )
    fitting = {
        auto: auto._model_mapping[type(config)].__name__
        for auto in autos
        if type(config) in auto._model_mapping
    }
    if config.is_encoder_decoder or not fitting:
        raise NeuroncatError(f"a {config.model_type} checkpoint is not a decoder-only language model")
    return max(fitting, key=lambda auto: fitting[auto] in SUPPORTED_ARCHITECTURES)


def on_input(module: nn.Module, hook: Hook) -> RemovableHandle:
    """Show the hook what the module really computes on, after any hooks of the user's.

    A bridge's parts have hook points, which fire even where the part itself is bypassed (compatibility mode).
    """
    if point := _find(module, "hook_in"):
        return point.register_forward_hook(lambda _, __, value: _on_first(hook, value))
    return module.register_forward_pre_hook(lambda _, inputs: _on_first(hook, inputs))


def on_output(module: nn.Module, hook: Hook) -> RemovableHandle:
    point = _find(module, "hook_out") or module
    return point.register_forward_hook(lambda _, __, output: _on_first(hook, output))


def by_slot(hook: Hook) -> Hook:
    """The hook sees [slots, width], whatever the tensor's leading axes."""

    def flattened(tensor: Tensor) -> Tensor | None:
        new = hook(tensor.flatten(0, -2))
        return None if new is None else new.view(tensor.shape)

    return flattened


def alibi_once(attention: nn.Module) -> RemovableHandle:
    """Falcon puts ALiBi into each head's mask, and its eager attention would add it a second time."""

    def hook(_: nn.Module, args: Any, given: dict[str, Any]) -> Any:
        if given.get("alibi") is not None and given["attention_mask"].shape[1] > 1:
            return args, given | {"alibi": 0 * given["alibi"]}
        return None

    return attention.register_forward_pre_hook(hook, with_kwargs=True)


def _on_first(hook: Hook, value: Any) -> Any:
    if isinstance(value, Tensor):
        return hook(value)
    new = hook(value[0])
    return None if new is None else type(value)((new, *value[1:]))


def _unreadable(model: Any) -> str | None:
    modules = dict(model.named_modules())
    if model.config.is_encoder_decoder:
        return "is an encoder and a decoder, not a decoder-only language model"
    if any("experts" in name for name in modules):
        return "is a mixture of experts: each token uses other neurons, so a neuron has no operand grid"
    if any(type(module).__module__.startswith("torch.ao.nn.quantized") for module in modules.values()):
        return "is quantised with layers that have no gradients, which ranking its neurons needs"
    if model.get_output_embeddings() is None:
        return "has no language-model head, so it predicts no tokens"
    return None


def _component_mapping(model: Any) -> dict[str, Any]:
    from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_config_from_hf

    kinds = [kind.__name__ for kind in type(model).__mro__]
    if not (kind := next((name for name in kinds if name in SUPPORTED_ARCHITECTURES), None)):
        raise NeuroncatError(f"TransformerLens has no adapter for {kinds[0]}")
    try:
        config = (
            copy.deepcopy(model.cfg)
            if isinstance(model, TransformerLensNative)
            else build_bridge_config_from_hf(copy.deepcopy(model.config), kind, "", model.dtype)
        )
        return SUPPORTED_ARCHITECTURES[kind](config).component_mapping
    except (ImportError, ValueError, NotImplementedError) as error:
        raise NeuroncatError(f"TransformerLens cannot read this {kind}: {first_line(error)}") from error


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
