"""The modes that torch and a model may be in when a notebook calls us. Each is set aside, then put back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def plain_torch(device: torch.device) -> Iterator[None]:
    """No inference mode, gradients, autocast or compiling; new tensors are float32 and on the CPU."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in {"cpu", device.type}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code skips later hooks
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """No dropout, no checkpointing and no gradients for the weights, though gradients can pass them."""
    with ExitStack() as stack:
        for module in model.modules():
            if module.training:
                stack.callback(setattr, module, "training", True)
                module.training = False
            for tensors in (module._parameters, module._buffers):
                for name in tensors:
                    _freeze(tensors, name, stack)
        yield


def _freeze(tensors: dict[str, Any], name: str, undo: ExitStack) -> None:
    if (tensor := tensors[name]) is None:
        return
    if tensor.is_inference():  # autograd can only use a copy of it
        undo.callback(tensors.__setitem__, name, tensor)
        tensors[name] = nn.Parameter(tensor.detach().clone(), requires_grad=False)
    elif tensor.requires_grad and tensor.is_leaf:
        undo.callback(lambda: tensors[name].requires_grad_(True))  # by name: offloading replaces the tensor
        tensor.requires_grad_(False)
