"""Edges: the direct effect of one part on another, by path patching. It takes two runs.

1. Remove the source, while every later attention layer and MLP goes on writing what it wrote before. Each later
   head and neuron then changes only by what it reads from the source itself. So does the lead.
2. Make that change to one target alone, and let the model run freely. The edge is the fall in the lead.

The first run serves all of a source's targets. The second can be estimated, as the change times the target's slope.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from neuroncat.ingest.interventions.edits import Edit, Treatment, swap_parts
from neuroncat.ingest.interventions.effects import Effects, Part
from neuroncat.ingest.model.network import Site, UnservedError
from neuroncat.ingest.model.units import Units
from neuroncat.ingest.progress import Advance

# The steps of a layer. A projection's input and its output are one step.
STEPS = {"residual": 0, "heads": 1, "attention": 1, "neurons": 2, "mlp": 2}
STREAM_STEPS = {"block_input": 0.5, "block_output": 3}  # of features that are read in the residual stream


@dataclass(frozen=True, eq=False)
class DirectEdges:
    effects: Effects
    sources: Sequence[Part]
    targets: Sequence[Part]
    to_lead: np.ndarray  # [sources, prompts], exact
    changes: list[Tensor]  # of each target [sources, prompts, its columns]

    @classmethod
    def among(
        cls,
        effects: Effects,
        sources: Sequence[Part],
        targets: Sequence[Part],
        advance: Advance | None = None,
    ) -> Self:
        units = effects.runner.network.units
        if any(units.reads(layer) == "mlp_joined" for layer in units.layers):
            raise UnservedError(
                "an autoencoder behind an MLP's own norm has no direct edges that can be measured"
            )
        leads, seen = effects.under((_direct_path(effects, source) for source in sources), targets, advance)
        return cls(effects, sources, targets, leads[0] - leads[1:], [each[1:] - each[0] for each in seen])

    @property
    def possible(self) -> np.ndarray:
        """[sources, targets]: the source comes first, in depth and in the prompt."""
        units = self.effects.runner.network.units
        return np.array(
            [[_reaches(units, source, target) for target in self.targets] for source in self.sources], bool
        )

    def estimates(self) -> np.ndarray:
        """[sources, targets, prompts]"""
        slopes = (self.effects.pick(self.effects.slopes, target) for target in self.targets)
        falls = [-(change * slope).sum(-1) for change, slope in zip(self.changes, slopes, strict=True)]
        return torch.stack(falls, dim=1).cpu().numpy() * self.possible[..., None]

    def patch(self, source: int, target: int) -> Treatment:
        """The second run of one edge, for `Effects.falls`."""
        (site, number, back), change = self.targets[target], self.changes[target][source]
        every, width = np.arange(len(change)), change.shape[1]
        columns = list(range(number * width, (number + 1) * width))
        return [Edit(site, every, self.effects.prompts.position(every, back), columns, change, "add")]


def _direct_path(effects: Effects, source: Part) -> Treatment:
    edits, onwards = effects.removing([source]), effects.back[:, None] <= source.back
    units = effects.runner.network.units
    for site in effects.outputs:
        if _depth(units, site) > _depth(units, source.site):
            edits += swap_parts(site, effects.intact[site], effects.at, onwards)
    return edits


def _reaches(units: Units, source: Part, target: Part) -> bool:
    """Only a head reads other positions than its own."""
    in_sight = source.back >= target.back if target.site.kind == "heads" else source.back == target.back
    return in_sight and _depth(units, source.site) < _depth(units, target.site)


def _depth(units: Units, site: Site) -> tuple[int, float]:
    stage = units.reads(site.layer) if site.kind == "neurons" else ""
    return site.layer, STREAM_STEPS.get(stage, STEPS[site.kind])
