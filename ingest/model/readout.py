"""The direct path from a neuron or a head to a logit.

With each norm's scale frozen, the path is linear:

    contribution = activation * (W_out @ direction(token)) / scale

Gains, biases and multipliers are measured by calling the modules, never by reading their weights, so the
same code is right for every kind of norm and for adapted, transposed or offloaded projections.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import torch
from torch import Tensor, nn

from neuroncat.ingest.model.network import Network, Output, Site

Writer = Literal["neurons", "heads"]
OUTPUT_OF: dict[Writer, Literal["mlp", "attention"]] = {"neurons": "mlp", "heads": "attention"}


@dataclass(frozen=True)
class Norm:
    """output = gain * (input - its mean, if centred) / scale + bias"""

    module: nn.Module
    gain: Tensor
    bias: Tensor
    centred: bool
    dtype: torch.dtype

    @classmethod
    def measure(cls, module: nn.Module, width: int, network: Network) -> Self:
        # Alternating signs have mean 0 and scale 1; the factor 64 drowns epsilon and fits float16.
        signs = (1 - 2 * (torch.arange(width, device=network.device) % 2)).to(network.dtype)
        inputs = torch.stack([0 * signs, 64 * signs, 64 + 0 * signs])
        bias, alternating, constant = module(inputs[None])[0].float().to(network.device)
        gain = (alternating - bias) * signs
        return cls(module, gain, bias, bool((constant - bias).norm() < gain.norm() / 2), network.dtype)

    def push(self, vectors: Tensor) -> Tensor:
        return self._centre(vectors.float()) * self.gain

    def pull(self, directions: Tensor) -> Tensor:
        return self._centre(directions * self.gain)

    def scale(self, inputs: Tensor) -> Tensor:
        """What the norm divides each of these inputs by."""
        pushed = self.push(inputs)
        outputs = self.module(inputs.to(self.dtype)[None])[0].to(pushed) - self.bias
        return pushed.square().sum(-1) / (pushed * outputs).sum(-1)

    def _centre(self, vectors: Tensor) -> Tensor:
        return vectors - vectors.mean(-1, keepdim=True) if self.centred else vectors


class Readout:
    def __init__(self, network: Network) -> None:
        self.network = network
        anatomy = network.anatomy
        self.d_model = network.widths[Site("final")]
        self.final = Norm.measure(anatomy.final_norm, self.d_model, network) if anatomy.final_norm else None
        self.norms = {
            Site(kind, index): Norm.measure(module, self.d_model, network)
            for index, layer in enumerate(anatomy.layers)
            for kind, module in (
                (OUTPUT_OF["neurons"], layer.mlp_norm),
                (OUTPUT_OF["heads"], layer.attention_norm),
            )
            if module
        }
        seen: dict[Site, Tensor] = {}

        def keep(site: Site, tensor: Tensor) -> None:
            seen[site] = tensor.to(network.device)

        output = network.forward(*network.probe(), {site: partial(keep, site) for site in network.sites()})
        self.logit_scale = 1.0 if anatomy.capped_logits else self._logit_scale(output)
        # Where blocks normalise the stream itself (OPT-350m), no part has a direct path: all is NaN.
        additive = self.final is not None and all(self._adds_up(seen, at) for at in network.attention_layers)
        self.multiplier = anatomy.residual_multiplier if additive else float("nan")
        self.linear = additive and not self.norms

    def sites(self) -> list[Site]:
        """What `scale` needs to have recorded."""
        return [Site("final"), *self.norms]

    def scale(self, recorded: Mapping[Site, Tensor]) -> Tensor:
        """[reads]: what the final norm divides by."""
        stream = recorded[Site("final")]
        return self.final.scale(stream) if self.final else torch.ones(len(stream), device=stream.device)

    def own_scale(self, recorded: Mapping[Site, Tensor], kind: Writer, layer: int) -> Tensor | float:
        """[reads]: what this layer's own norm divides by, in models that have one."""
        site = Site(OUTPUT_OF[kind], layer)
        return self.norms[site].scale(recorded[site]) if site in self.norms else 1.0

    def directions(self, tokens: Tensor) -> Tensor:
        """[tokens, d_model]: the direction in the final residual stream that each token's logit reads."""
        network = self.network
        if not self.final or network.d_model != self.d_model:
            return torch.full((len(tokens), self.d_model), torch.nan, device=network.device)
        rows = [
            self._pull(network.anatomy.unembed, self._one_hot(some, network.vocabulary), self.d_model)
            for some in tokens.split(512)
        ]
        return self.final.pull(torch.cat(rows)) * self.logit_scale

    def weights(self, kind: Writer, layer: int, directions: Tensor) -> Tensor:
        """[directions, width]: logit per unit of each neuron, or of each dimension of the heads."""
        if norm := self.norms.get(Site(OUTPUT_OF[kind], layer)):
            directions = norm.pull(directions)
        parts = self.network.anatomy.layers[layer]
        projection = parts.down if kind == "neurons" else parts.out
        assert projection is not None
        return self._pull(projection, directions, self.network.widths[Site(kind, layer)]) * self.multiplier

    def vocabulary_weights(self, layer: int, neurons: Tensor) -> Tensor:
        """[neurons, vocabulary]: logit per unit of each of these neurons."""
        network = self.network
        if not self.final or network.d_model != self.d_model:
            return torch.full((len(neurons), network.vocabulary), torch.nan, device=network.device)
        written = self._push(network.anatomy.layers[layer].down, self._one_hot(neurons, network.width))
        if norm := self.norms.get(Site("mlp", layer)):
            written = norm.push(written)
        return self._push(
            network.anatomy.unembed, self.final.push(written) * self.multiplier * self.logit_scale
        )

    def _one_hot(self, indices: Tensor, width: int) -> Tensor:
        return torch.zeros(len(indices), width, device=self.network.device).scatter_(1, indices[:, None], 1.0)

    def _pull(self, linear: nn.Module, directions: Tensor, width: int) -> Tensor:
        with torch.enable_grad():
            inputs = directions.new_zeros(len(directions), width, dtype=self.network.dtype).requires_grad_()
            outputs = linear(inputs[None])[0]
            return torch.autograd.grad(outputs, inputs, directions.to(outputs))[0].float()

    def _push(self, linear: nn.Module, vectors: Tensor) -> Tensor:
        # Weights are small: scaled up, they are not lost beside the bias in half precision.
        size = vectors.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 64
        inputs = torch.cat([vectors / size, torch.zeros_like(vectors[:1])]).to(self.network.dtype)
        outputs = linear(inputs[None])[0].to(vectors)
        return outputs[:-1].sub_(outputs[-1]).mul_(size)

    def _logit_scale(self, output: Output) -> float:
        raw = self.network.anatomy.unembed(output.unembedded[None])[0].to(output.logits).double()
        return float((raw * output.logits).sum() / raw.square().sum())

    def _adds_up(self, seen: Mapping[Site, Tensor], layer: int) -> bool:
        """Whether this block's output is its input plus what its attention and its MLP wrote."""
        after = seen[
            Site("residual", layer + 1) if layer + 1 < self.network.layers else Site("final")
        ].float()
        total = seen[Site("residual", layer)].float()
        for site in (Site("attention", layer), Site("mlp", layer)):
            written = self.norms[site].module(seen[site][None])[0] if site in self.norms else seen[site]
            total = total + self.network.anatomy.residual_multiplier * written.to(total)
        return bool((after - total).norm() <= 0.02 * after.norm())
