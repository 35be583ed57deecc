"""Models that are larger than their device.

accelerate keeps an offloaded weight on the host or the disk, and copies it to the device for the length of
its module's forward call. That serves a plain forward pass. Gradients and adapters need the help below.
"""

import atexit
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import dispatch_model
from accelerate.hooks import remove_hook_from_module
from accelerate.utils import align_module_device, find_tied_parameters, has_offloaded_params, retie_parameters
from torch import Tensor, nn


def _offloaded_weights(model: nn.Module) -> list[tuple[Any, str]]:
    """Each as the module that loads it, and its name there."""
    return [
        (module, name)
        for module in filter(has_offloaded_params, model.modules())
        for name, _ in module.named_parameters(recurse=module._hf_hook.place_submodules)
    ]


@contextmanager
def reloading_in_backward(model: nn.Module) -> Iterator[None]:
    """A graph that is built in this block holds no offloaded weight: its backward pass loads each again.

    Autograd would otherwise save every copy that accelerate makes, and so gather the whole model on the device.
    """
    weights = _offloaded_weights(model) if torch.is_grad_enabled() else []

    def save(tensor: Tensor) -> Callable[[], Tensor]:
        # A linear layer saves a view of its weight: the transpose.
        whole = tensor if tensor._base is None else tensor._base
        for module, name in weights if isinstance(whole, nn.Parameter) else ():
            if module.get_parameter(name) is whole:
                offset = int(tensor.storage_offset() - whole.storage_offset())
                return partial(_reload, module, name, tensor.shape, tensor.stride(), offset)
        return tensor.detach().detach  # with its history, a saved output would keep its own graph alive

    if weights:
        with torch.autograd.graph.saved_tensors_hooks(save, lambda load: load()):
            yield
    else:
        yield


def _reload(module: nn.Module, name: str, shape: torch.Size, strides: tuple[int, ...], offset: int) -> Tensor:
    with align_module_device(module):
        weight = module.get_parameter(name).detach()
    return weight.as_strided(shape, strides, weight.storage_offset() + offset)


@contextmanager
def editable(model: Any) -> Iterator[None]:
    """In this block every weight of a newly loaded model is an ordinary tensor, as adding an adapter needs.

    Those on the disk become tensors mapped to scratch files, which take memory only while there is some to spare.
    PEFT's own way with an offloaded model moves its parts about, and copies it into the current folder.
    """
    stored = [(module, name, module._hf_hook.weights_map) for module, name in _offloaded_weights(model)]
    if not stored:
        yield
        return
    tied, places, folder = find_tied_parameters(model), vars(model).pop("hf_device_map"), scratch_folder()
    remove_hook_from_module(model, recurse=True)  # which puts back the weights that were on the host
    for index, (module, name, weights) in enumerate(stored):
        if module.get_parameter(name).is_meta:
            setattr(module, name, nn.Parameter(_mapped(weights[name], folder / str(index))))
    retie_parameters(model, tied)
    yield
    places = {part: "cpu" if place == "disk" else place for part, place in places.items()}
    dispatch_model(model, places, skip_keys=model._skip_keys_device_placement)


def _mapped(weight: Tensor, path: Path) -> Tensor:
    weight.cpu().flatten().view(torch.uint8).numpy().tofile(path)
    return torch.from_file(str(path), shared=True, size=weight.numel(), dtype=weight.dtype).view(weight.shape)


def scratch_folder() -> Path:
    """For weights on the disk. It lasts as long as the process, since a model may."""
    folder = tempfile.TemporaryDirectory(prefix="neuroncat-offload-", ignore_cleanup_errors=True)
    atexit.register(folder.cleanup)
    return Path(folder.name)
