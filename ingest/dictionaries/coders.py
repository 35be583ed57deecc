"""One layer's sparse autoencoder or transcoder, behind one interface. Each library does its own encoding."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from neuroncat.catalog.errors import NeuroncatError, first_line
from neuroncat.ingest.model.fingerprints import sums

Hooks = tuple[str, str | None]  # what it reads; and what it writes, if it is a transcoder


class Coder:
    """Any object with `encode`, and a decoder: `W_dec` [features, width], or a linear layer named `decoder`."""

    library = "own"
    centred = False  # it was trained on a model whose writing weights were centred
    rescaled = False  # it divides each input by a scale, and multiplies what it writes by that
    model: str | None = None  # that it says it was trained on
    neuronpedia: str | None = None

    def __init__(self, module: Any, hooks: Hooks, item: str | None = None) -> None:
        """`item` is its subfolder, or its id in a release."""
        self.module, self.hooks, self.item = module, hooks, item

    @cached_property
    def directions(self) -> Tensor:
        """[features, width]"""
        linear = getattr(self.module, "decoder", None)
        matrix = linear.weight.T if isinstance(linear, nn.Linear) else getattr(self.module, "W_dec", None)
        if not isinstance(matrix, Tensor) or matrix.ndim != 2 or not hasattr(self.module, "encode"):
            raise NeuroncatError(
                f"the {type(self.module).__name__} at {self.hooks[0]} is no dictionary: it needs `encode`,"
                " and either `W_dec` [features, width] or a linear layer named `decoder`"
            )
        return matrix.detach().clone() if matrix.is_inference() else matrix.detach()

    def encode(self, inputs: Tensor) -> Tensor:
        """From [tokens, width] to [tokens, features]"""
        return self.module.encode(inputs)

    def decode(self, features: Tensor, inputs: Tensor) -> Tensor:
        """Straight after `encode`, which may have left the inputs' scales behind."""
        if hasattr(self.module, "decode"):
            return self.module.decode(features)
        if isinstance(linear := getattr(self.module, "decoder", None), nn.Linear):
            return linear(features)
        return features @ self.directions + getattr(self.module, "b_dec", 0)

    def reconstruct(self, inputs: Tensor) -> Tensor:
        decoded, skip = self.decode(self.encode(inputs), inputs), getattr(self.module, "W_skip", None)
        return decoded if skip is None else decoded + inputs @ skip.T

    def scale(self, inputs: Tensor) -> Tensor:
        """[tokens, 1]: a feature writes activation * scale * direction."""
        return torch.ones_like(inputs[:, :1])

    def settings(self) -> Mapping[str, Any]:
        """What decides its output, beside its tensors."""
        plain = (item for item in vars(self.module).items() if isinstance(item[1], int | float | str))
        return {name: value for name, value in plain if name != "training"}

    @property
    def fingerprint(self) -> str:
        state = self.module.state_dict() if isinstance(self.module, nn.Module) else vars(self.module)
        digest = xxhash.xxh3_128(repr([self.hooks, self.centred, sorted(self.settings().items())]).encode())
        for tensor in (self.directions, *(state[name] for name in sorted(state))):
            if isinstance(tensor, Tensor):
                digest.update(sums(tensor.contiguous()))
        return digest.hexdigest()

    def check(self, width: int) -> None:
        """Refuse what would give wrong numbers: edits and the direct path rest on these two properties."""
        about = f"the dictionary at {self.hooks[0]}"
        if self.directions.shape[1] != width:
            raise NeuroncatError(
                f"{about} is for a model of width {self.directions.shape[1]}, and this one has width {width}"
            )
        inputs = torch.randn(8, width, generator=torch.Generator().manual_seed(0)).to(self.directions)
        inputs *= torch.logspace(-1, 2, 8).to(inputs)[:, None]
        try:
            alone, features = torch.cat([self.encode(row[None]) for row in inputs]), self.encode(inputs)
            before, added = self.decode(features, inputs), torch.zeros_like(features)
            added[:, :: max(1, features.shape[1] // 16)] = 1 + features.abs().max()
            moved = self.decode(self.encode(inputs) + added, inputs) - before
            expected = added @ self.directions * self.scale(inputs)
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            raise NeuroncatError(
                f"{about} does not turn [tokens, {width}] into [tokens, features] and back: {first_line(error)}"
            ) from error
        tolerance = 0.01 if torch.finfo(inputs.dtype).bits >= 32 else 0.2
        if not (alone - features).norm() <= tolerance * features.norm():
            raise NeuroncatError(
                f"what {about} gives for a token depends on the other tokens: give its inference form"
            )
        if not (moved - expected).norm() <= tolerance * expected.norm():
            raise NeuroncatError(f"{about} does not decode each feature along its row of the decoder")


class SaeLensCoder(Coder):
    library = "sae-lens"

    def __init__(self, module: Any, hooks: Hooks | None = None, item: str | None = None) -> None:
        """With `hooks`, the user has placed it, so it may serve another model than its own."""
        about, transcodes = module.cfg.metadata, hasattr(module.cfg, "d_out")
        if not hooks and not (about.hook_name and (about.hook_name_out or not transcodes)):
            raise NeuroncatError(
                f"this {type(module).__name__} does not name its hooks: set `hook_name` in its metadata,"
                " and for a transcoder `hook_name_out`"
            )
        if module.cfg.normalize_activations in ("expected_average_only_in", "covariance_whitening"):
            raise NeuroncatError(
                f"the dictionary at {about.hook_name} needs {module.cfg.normalize_activations}, whose figures it"
                " does not hold: fold them into its weights, as sae-lens does at the end of training"
            )
        if transcodes and hooks and not hooks[1]:
            raise NeuroncatError(f"the transcoder at {hooks[0]} needs a pair of hooks: (reads, writes)")
        super().__init__(
            module, hooks or (about.hook_name, about.hook_name_out if transcodes else None), item
        )
        processing = about.model_from_pretrained_kwargs or {}
        if processing.get("fold_ln"):  # the MLP's input then lacks the norm's gain
            self.hooks = self.hooks[0].replace("mlp.hook_in", "ln2.hook_normalized"), self.hooks[1]
        self.centred = bool(processing.get("center_writing_weights"))
        self.rescaled = module.cfg.normalize_activations != "none" and not transcodes
        self.model, self.neuronpedia = None if hooks else about.model_name, about.neuronpedia_id

    @cached_property
    def directions(self) -> Tensor:
        matrix = super().directions
        by_norm = getattr(self.module.cfg, "rescale_acts_by_decoder_norm", False)
        return nn.functional.normalize(matrix, dim=1) if by_norm else matrix

    def scale(self, inputs: Tensor) -> Tensor:
        if not self.rescaled:
            return super().scale(inputs)
        if self.module.cfg.normalize_activations == "layer_norm":
            return inputs.std(-1, keepdim=True)
        return inputs.square().mean(-1, keepdim=True).sqrt()

    def settings(self) -> Mapping[str, Any]:
        return {key: x for key, x in self.module.cfg.to_dict().items() if key not in ("device", "metadata")}


class SparsifyCoder(Coder):
    library = "sparsify"

    def __init__(self, module: Any, hooks: Hooks, item: str | None = None) -> None:
        super().__init__(module, (hooks[0], (hooks[1] or hooks[0]) if module.cfg.transcode else None), item)

    def encode(self, inputs: Tensor) -> Tensor:
        values, indices, every = self.module.encode(inputs)
        return torch.zeros_like(every).scatter_(1, indices, values)

    def decode(self, features: Tensor, inputs: Tensor) -> Tensor:
        """Its own `decode` takes the top k alone, and needs a GPU wherever Triton is installed."""
        return features @ self.directions + self.module.b_dec

    def settings(self) -> Mapping[str, Any]:
        return {"k": self.module.cfg.k, "activation": self.module.cfg.activation}


def coder_of(module: Any, hooks: Hooks | None = None) -> Coder:
    """For an object in memory. Its library is told by its class, so that neither is imported for nothing."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    if "sae_lens" in libraries:
        return SaeLensCoder(module, hooks)
    if hooks is None:
        raise NeuroncatError(
            f"a {type(module).__name__} does not say what it reads: give {{'blocks.8.hook_resid_post': it}}"
        )
    return (SparsifyCoder if "sparsify" in libraries else Coder)(module, hooks)
