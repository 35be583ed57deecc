"""Gradients through a linear stand-in for the model, as in relevance patching (RelP).

A plain gradient is flat wherever a neuron is saturated, and so misses what the answer depends on most. The
stand-in computes the same values as the model, but its gradient treats these as constants:

    each norm's scale
    each attention pattern, so that only the values pass a gradient
    f(x) / x, for each MLP's activation function f

A gated MLP multiplies two terms that both depend on its input. Each gets half, or the path would count twice.
An operation that is not recognised here keeps its plain gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.activations import ACT2CLS

from neuroncat.ingest.model.architecture import Anatomy, Layer, on_input

ACTIVATIONS = tuple(kind[0] if isinstance(kind, tuple) else kind for kind in ACT2CLS.values())
CONSTANTS = {torch.rsqrt, Tensor.rsqrt, functional.softmax, torch.softmax, Tensor.softmax}


@contextmanager
def linearised(anatomy: Anatomy) -> Iterator[None]:
    """For a forward pass. Hooks that are added inside the block see each neuron's whole gradient."""
    with ExitStack() as stack:
        for layer in anatomy.layers:
            _linearise_mlp(layer, stack)
        stack.enter_context(_ConstantScales())
        yield


def _linearise_mlp(layer: Layer, stack: ExitStack) -> None:
    activated: list[Tensor] = []

    def by_ratio(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        activated[:] = [_passing(output, inputs[0] * (output / inputs[0]).detach().nan_to_num(0, 0, 0))]
        return activated[0]

    def halve_if_gated(neurons: Tensor) -> Tensor | None:
        gated = activated and not torch.equal(activated.pop().flatten().to(neurons), neurons.flatten())
        return _passing(neurons, neurons / 2) if gated else None

    for module in layer.block.modules():
        if isinstance(module, ACTIVATIONS):
            stack.enter_context(module.register_forward_hook(by_ratio))
    stack.enter_context(on_input(layer.down, halve_if_gated))


class _ConstantScales(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            args = (*(queries_or_keys.detach() for queries_or_keys in args[:2]), *args[2:])
        output = func(*args, **kwargs)
        if func is functional.layer_norm:
            return _passing(output, _layer_norm(*args, **kwargs))
        return output.detach() if func in CONSTANTS else output


def _layer_norm(
    inputs: Tensor, shape: tuple[int, ...], weight: Tensor | None = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    axes = tuple(range(-len(shape), 0))
    centred = inputs.float() - inputs.float().mean(axes, keepdim=True)
    scaled = centred / (centred.detach().square().mean(axes, keepdim=True) + eps).sqrt()
    return scaled if weight is None else scaled * weight


def _passing(value: Tensor, stand_in: Tensor) -> Tensor:
    """The value, with the stand-in's gradient."""
    return value.detach() + (stand_in - stand_in.detach()).to(value.dtype)
