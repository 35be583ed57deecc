"""A dictionary's features as a network's units.

Reading encodes what the coder reads. An edit adds (new - old) * direction to what it writes, so the model's own
activation, and with it the dictionary's error, passes on untouched. Gradients reach the features by the same sum.

Three more sites come with them: "target", what the coder should write; "error", the target less the
reconstruction, so that setting it to zero splices the dictionary in; and "scale", for coders that rescale each token.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from neuroncat.catalog.store.rows import Row
from neuroncat.ingest.dictionaries.coders import Coder
from neuroncat.ingest.dictionaries.hook_names import HookPoint, hook_points, layer_of
from neuroncat.ingest.model.architecture import Anatomy, Hook, by_slot, on_input, on_output
from neuroncat.ingest.model.network import Network
from neuroncat.ingest.model.readout import Norm
from neuroncat.ingest.model.units import Stage, Units


@dataclass(frozen=True, eq=False)
class PlacedCoder:
    """A coder at its points in one model."""

    coder: Coder
    layer: int
    reads: HookPoint
    writes: HookPoint
    centred: bool  # each token's own mean is taken off what it reads
    epsilon: float | None  # if it is then divided by sqrt(its mean square + epsilon)
    kept: Tensor | slice  # the features that are units

    @classmethod
    def of(cls, network: Network, coder: Coder) -> Self:
        reads, writes = hook_points(network.anatomy, coder.hooks)
        norm = reads.module if reads.stage == "normalised" else network.anatomy.final_norm
        # TransformerLens centres weights only before a layer norm, which takes the mean off in any case.
        wanted = reads.stage == "normalised" or (coder.centred and reads.stage != "mlp_input")
        centred = bool(wanted and norm and Norm.measure(norm, coder.directions.shape[1], network).centred)
        epsilon = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", 1e-6)
        epsilon = epsilon if reads.stage == "normalised" else None
        return cls(coder, layer_of(coder.hooks[0]), reads, writes, centred, epsilon, slice(None))

    @property
    def count(self) -> int:
        return len(self.coder.directions if isinstance(self.kept, slice) else self.kept)

    @property
    def row(self) -> Row:
        """Its columns of `dictionary_layers`."""
        coder = self.coder
        return {
            "layer": self.layer,
            "features": len(coder.directions),
            **{"library": coder.library, "item": coder.item, "neuronpedia": coder.neuronpedia},
            **{"reads": self.reads.stage, "read_module": self.reads.path},
            **{"writes": self.writes.stage, "write_module": self.writes.path},
            **{"centred": self.centred, "epsilon": self.epsilon},
        }

    def inputs(self, read: Tensor) -> Tensor:
        inputs = read.detach().float()
        inputs = inputs - inputs.mean(-1, keepdim=True) if self.centred else inputs
        if self.epsilon is not None:
            inputs = inputs * (inputs.square().mean(-1, keepdim=True) + self.epsilon) ** -0.5
        return inputs.to(self.coder.directions)

    def target(self, written: Tensor) -> Tensor:
        target = written.detach().float()
        return target - target.mean(-1, keepdim=True) if self.centred and self.coder.centred else target

    def write(self, features: Tensor) -> Tensor:
        """From [..., units and their filling] to [..., width]"""
        directions = self.coder.directions[self.kept]
        return (features[..., : self.count].to(directions) @ directions).to(features.device, torch.float32)


class Decoder(nn.Module):
    def __init__(self, placed: PlacedCoder) -> None:
        super().__init__()
        self.placed = placed

    def forward(self, features: Tensor) -> Tensor:
        return self.placed.write(features)


class Features(Units):
    def __init__(self, anatomy: Anatomy, placed: Mapping[int, PlacedCoder]) -> None:
        super().__init__(anatomy, {layer: each.count for layer, each in placed.items()})
        self.placed = placed
        self.computed = max(len(each.coder.directions) for each in placed.values())
        self.rescaled = tuple(layer for layer, each in placed.items() if each.coder.rescaled)

    @classmethod
    def of(cls, network: Network, coders: Mapping[int, Coder]) -> Self:
        """Numbered as the model numbers its layers, and the dictionary its features."""
        with network.borrowed():
            return cls(network.anatomy, {at: PlacedCoder.of(network, each) for at, each in coders.items()})

    def only(self, kept: Sequence[Tensor]) -> Self:
        """These features of each layer. Both they and the layers are numbered anew, from 0 and without gaps."""
        placed = (
            replace(each, kept=features.to(each.coder.directions.device))
            for each, features in zip(self.placed.values(), kept, strict=True)
        )
        return type(self)(self.anatomy, dict(enumerate(placed)))

    def projection(self, layer: int) -> nn.Module:
        return Decoder(self.placed[layer])

    def reads(self, layer: int) -> Stage:
        return self.placed[layer].reads.stage

    def writes(self, layer: int) -> tuple[int, Stage]:
        return self.placed[layer].layer, self.placed[layer].writes.stage

    @contextmanager
    def attach(self, kind: str, layer: int, hook: Hook) -> Iterator[None]:
        placed, read = self.placed[layer], list[Tensor]()

        def rewrite(written: Tensor) -> Tensor | None:
            inputs = placed.inputs(read.pop() if read else written)
            with torch.no_grad():
                old = self._values(placed, kind, inputs, written).to(written.device, torch.float32)
            if (new := hook(old)) is None:
                return None
            if kind != "neurons":
                return written + (new - old).to(written)
            return written + (placed.write(new - old) * placed.coder.scale(inputs).to(old)).to(written)

        with ExitStack() as stack:
            if placed.reads != placed.writes:
                stack.enter_context(_on(placed.reads, read.append))
            stack.enter_context(_on(placed.writes, rewrite))
            yield

    def _values(self, placed: PlacedCoder, kind: str, inputs: Tensor, written: Tensor) -> Tensor:
        if kind == "neurons":
            features = placed.coder.encode(inputs)[:, placed.kept]
            return nn.functional.pad(features, (0, self.width - placed.count))
        if kind == "scale":
            return placed.coder.scale(inputs)
        target = placed.target(written)
        return target if kind == "target" else target - placed.coder.reconstruct(inputs).to(target)


def _on(point: HookPoint, hook: Hook) -> Any:
    return (on_input if point.is_input else on_output)(point.module, by_slot(hook))
