"""The direct path from a neuron or a head to a logit.

With each norm's scale frozen, the path is linear:

    contribution = activation * (W_out @ direction(token)) / scale

Gains, biases and multipliers are measured by calling the modules, never by reading their weights, so the
same code is right for every kind of norm and for adapted, transposed, offloaded or hooked projections.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from math import isfinite, nan
from typing import Literal, Self

import torch
from torch import Tensor, nn

from neuroncat.ingest.model.architecture import on_input, on_output
from neuroncat.ingest.model.network import Hook, Network, Site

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
        # How much of each MLP's and attention's output reaches the final norm, and of that norm's the logits.
        self.shares, self.multiplier = self._shares(), self._logit_multiplier()
        # Where blocks normalise the stream itself (OPT-350m), no part has a direct path: all is NaN.
        if not isfinite(self.multiplier + sum(self.shares.values())):
            self.shares, self.multiplier = dict.fromkeys(self.shares, nan), nan

    @property
    def linear(self) -> bool:
        return isfinite(self.multiplier) and not self.norms and not self.network.units.rescaled

    def sites(self) -> list[Site]:
        """What `scale` needs to have recorded."""
        return [Site("final"), *self.norms, *(Site("scale", layer) for layer in self.network.units.rescaled)]

    def scale(self, recorded: Mapping[Site, Tensor]) -> Tensor:
        """[reads]: what the final norm divides by."""
        stream = recorded[Site("final")]
        return self.final.scale(stream) if self.final else torch.ones(len(stream), device=stream.device)

    def own_scale(self, recorded: Mapping[Site, Tensor], kind: Writer, layer: int) -> Tensor | float:
        """[reads]: what this layer's own norm divides by, in models that have one, and its dictionary."""
        output, norm, _ = self._way_out(kind, layer)
        scale = norm.scale(recorded[output]) if norm else 1.0
        if kind == "neurons" and layer in self.network.units.rescaled:
            return scale / recorded[Site("scale", layer)][:, 0]
        return scale

    def directions(self, tokens: Tensor) -> Tensor:
        """[tokens, d_model]: the direction in the final residual stream that each token's logit reads."""
        network = self.network
        if not self.final or not isfinite(self.multiplier):
            return torch.full((len(tokens), self.d_model), torch.nan, device=network.device)
        rows = [
            self._pull(network.anatomy.unembed, self._one_hot(some, network.vocabulary), self.d_model)
            for some in tokens.split(512)
        ]
        return self.final.pull(torch.cat(rows)) * self.multiplier

    def weights(self, kind: Writer, layer: int, directions: Tensor) -> Tensor:
        """[directions, width]: logit per unit of each neuron, or of each dimension of the heads."""
        network, (_, norm, share) = self.network, self._way_out(kind, layer)
        directions = norm.pull(directions) if norm else directions
        if kind == "neurons":
            return self._pull(network.units.projection(layer), directions, network.width) * share
        projection = network.anatomy.layers[layer].out
        assert projection is not None
        return self._pull(projection, directions, network.widths[Site(kind, layer)]) * share

    def vocabulary_weights(self, layer: int, neurons: Tensor) -> Tensor:
        """[neurons, vocabulary]: logit per unit of each of these neurons."""
        network = self.network
        if not self.final or not isfinite(self.multiplier):
            return torch.full((len(neurons), network.vocabulary), torch.nan, device=network.device)
        written = self._push(network.units.projection(layer), self._one_hot(neurons, network.width))
        _, norm, share = self._way_out("neurons", layer)
        written = norm.push(written) if norm else written
        return self._push(network.anatomy.unembed, self.final.push(written) * (share * self.multiplier))

    def _way_out(self, kind: Writer, layer: int) -> tuple[Site, Norm | None, float]:
        """The output that these write to, any norm that they pass there, and the share that reaches the final one."""
        layer, stage = self.network.units.writes(layer) if kind == "neurons" else (layer, None)
        output = Site(OUTPUT_OF[kind], layer)
        if stage in ("block_input", "block_output"):
            return output, None, 1.0
        return output, None if stage == "mlp_joined" else self.norms.get(output), self.shares[output]

    def _one_hot(self, indices: Tensor, width: int) -> Tensor:
        return torch.zeros(len(indices), width, device=self.network.device).scatter_(1, indices[:, None], 1.0)

    def _pull(self, linear: nn.Module, directions: Tensor, width: int) -> Tensor:
        with torch.enable_grad():
            inputs = directions.new_zeros(len(directions), width, dtype=self.network.dtype).requires_grad_()
            outputs = _call(linear, inputs)
            return torch.autograd.grad(outputs, inputs, directions.to(outputs))[0].float()

    def _push(self, linear: nn.Module, vectors: Tensor) -> Tensor:
        # Weights are small: scaled up, they are not lost beside the bias in half precision.
        size = vectors.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 64
        inputs = torch.cat([vectors / size, torch.zeros_like(vectors[:1])]).to(self.network.dtype)
        outputs = _call(linear, inputs).to(vectors)
        return outputs[:-1].sub_(outputs[-1]).mul_(size)

    def _shares(self) -> dict[Site, float]:
        """With every matrix in the blocks cut out of the graph, gradients follow the residual stream alone."""
        network = self.network
        writers = [site for site in network.sites() if site.kind in OUTPUT_OF.values()]
        seen: dict[Site, Tensor] = {}
        joined: dict[Site, Tensor] = {}

        def join(site: Site, tensor: Tensor) -> Tensor:
            joined[site] = tensor.detach().requires_grad_()
            return joined[site].clone()  # Falcon adds to it in place

        hooks: dict[Site, Hook] = {site: partial(seen.__setitem__, site) for site in self.sites()}
        hooks |= {site: partial(join, site) for site in writers if site not in self.norms}
        with ExitStack() as stack, torch.enable_grad():
            for module in (module for layer in network.anatomy.layers for module in layer.block.modules()):
                if any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
                    stack.enter_context(on_output(module, Tensor.detach))
            for site in self.norms.keys() & writers:
                stack.enter_context(on_output(self.norms[site].module, partial(join, site)))
            network.forward(*network.probe(), hooks)
        stream = seen[Site("final")]
        signs = (1 - 2 * (torch.arange(self.d_model) % 3 == 0)).to(stream)
        gradients = torch.autograd.grad(
            stream, list(joined.values()), signs.expand_as(stream), materialize_grads=True
        )
        shares = {}
        for site, gradient in zip(joined, gradients, strict=True):
            each, norm = (gradient.to(signs) * signs).float(), self.norms.get(site)
            direct = norm is None or network.close(norm.module(seen[site][None]), joined[site])
            shares[site] = float(each.mean()) if direct and each.std() <= 1e-4 * each.mean().abs() else nan
        return shares

    def _logit_multiplier(self) -> float:
        """What scales the final norm's output before the unembedding, times the slope at 0 of what follows."""
        network, streams = self.network, list[Tensor]()
        if not self.final or network.d_model != self.d_model:
            return nan
        zero = torch.zeros((), device=network.device, requires_grad=True)

        def at_zero(logits: Tensor) -> Tensor:
            return torch.zeros_like(logits) + zero.to(logits.device)

        with torch.enable_grad(), on_output(network.anatomy.unembed, at_zero):
            output = network.forward(*network.probe(), {Site("final"): streams.append})
            after = float(torch.autograd.grad(output.logits.mean(), zero)[0])
        read = output.unembedded.detach().float()
        normed = self.final.module(streams[0][None])[0].detach().to(read)
        before = float((read * normed).sum() / normed.square().sum())
        return before * after if network.close(before * normed, read) else nan


def _call(linear: nn.Module, inputs: Tensor) -> Tensor:
    """The inputs enter where activations are read: past the user's hooks, which those have been through."""
    with on_input(linear, lambda _: inputs[None]):
        return linear(inputs.detach().clone()[None])[0]
