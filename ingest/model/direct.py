"""Direct logit attribution: what a neuron or a head adds to a logit by itself, with no later layer between.

    direct logit = activation * weight / (the final norm's scale * the scale of its layer's own norm, if any)

The weight is `Readout.weights` along a direction, which may be one token's or a difference of tokens'. The
scales are those of the forward pass that was recorded.
"""

from collections.abc import Mapping
from typing import cast

import numpy as np
from torch import Tensor

from neuroncat.ingest.model.network import Site, UnservedError
from neuroncat.ingest.model.readout import Readout, Writer


class DirectPath:
    """Of some reads, at which `Readout.sites` and the sites of interest were recorded."""

    def __init__(self, readout: Readout, recorded: Mapping[Site, Tensor]) -> None:
        self.readout, self.recorded = readout, recorded
        self.final_scale = readout.scale(recorded)

    def scale(self, site: Site) -> Tensor:
        """[reads]: all that the norms divide this site's output by."""
        return self.final_scale * self.readout.own_scale(self.recorded, cast(Writer, site.kind), site.layer)

    def weights(self, site: Site, directions: Tensor, which: Tensor | slice = slice(None)) -> Tensor:
        """[reads, width]: logit per unit of activation, along each read's direction in `directions[which]`."""
        weights = self.readout.weights(cast(Writer, site.kind), site.layer, directions)
        return weights[which] / self.scale(site)[:, None]

    def logits(self, site: Site, directions: Tensor, which: Tensor | slice = slice(None)) -> Tensor:
        """[reads, neurons] or [reads, heads]"""
        added = self.recorded[site] * self.weights(site, directions, which)
        return added.unflatten(1, (self.readout.network.heads, -1)).sum(-1) if site.kind == "heads" else added


def check_direct_path(readout: Readout) -> None:
    if np.isnan(readout.multiplier) or readout.network.d_model != readout.d_model:
        raise UnservedError("this model's heads and neurons have no direct path to the logits")
