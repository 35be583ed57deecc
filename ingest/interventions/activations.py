"""Reading activations at any spots of some prompts, and their means over other prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar, get_args

import numpy as np
import torch
from torch import Tensor

from neuroncat.catalog.bags import Neuron
from neuroncat.ingest.interventions.edits import Edit, intervene
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Kind, Network, OfUnits, Site
from neuroncat.ingest.progress import Advance, Progress
from neuroncat.ingest.prompts.scoring import not_finite
from neuroncat.ingest.prompts.tokens import NO_GROUP, Prompts

Activations = dict[Site, Tensor]  # [spots, width] each
Key = TypeVar("Key")


def sites(network: Network, kind: Kind) -> list[Site]:
    """In every layer that has them."""
    layers = range(network.layers) if kind == "mlp" else network.attention_layers
    layers = network.units.layers if kind in get_args(OfUnits) else layers
    return [Site(kind, layer) for layer in layers]


def read_activations(
    runner: Runner,
    prompts: Prompts,
    at: np.ndarray,
    wanted: Sequence[Site],
    edits: Sequence[Edit] = (),
    columns: Mapping[Site, np.ndarray] | None = None,
    advance: Advance | None = None,
) -> Activations:
    """The wanted sites at the spots of `at`, under the edits. With `columns`, only those of each site."""
    (prompt, position), needed = np.nonzero(at), at.copy()
    for edit in edits:
        needed[edit.sequences, edit.positions] = True
    found: Activations = {}
    for here, _, seen in intervene(
        runner, prompts.sequences(needed), edits, prompt, position, wanted, advance, scored=0
    ):
        kept = {site: seen[site][:, columns[site]] for site in wanted} if columns else seen
        fill_rows(found, len(prompt), here, kept)
    return {site: found[site] for site in wanted}


def read_neurons(runner: Runner, prompts: Prompts, neurons: list[Neuron], progress: Progress) -> Tensor:
    """[prompts, neurons]. The neurons are sorted and share a place, which every prompt has."""
    assert neurons == sorted(neurons)
    _, layers, indices = np.array(neurons).T
    columns = {Site("neurons", layer): indices[layers == layer] for layer in np.unique(layers).tolist()}
    at = prompts.at_place(neurons[0].place)
    with progress.step("Recording", len(prompts)) as advance:
        seen = read_activations(runner, prompts, at, list(columns), columns=columns, advance=advance)
    values = torch.cat(list(seen.values()), dim=1).float()
    if not values.isfinite().all():
        raise not_finite("activations", runner.network.dtype)
    return values


@dataclass(frozen=True, eq=False)
class RoleMeans:
    """Mean activations of the tokens that play each role, such as the last token of a."""

    roles: np.ndarray  # [roles]
    values: Activations  # [roles + 1, width]: the last row is the mean over all spots
    place: int | None  # the position that predicts this place has a role of its own

    @classmethod
    def measure(
        cls,
        runner: Runner,
        fitting: Prompts,
        at: np.ndarray,
        wanted: Sequence[Site],
        place: int | None = None,
    ) -> Self:
        roles, role = np.unique(_roles(fitting, place)[at], return_inverse=True)
        alike = np.vstack([np.arange(len(roles))[:, None] == role, np.ones(len(role), dtype=bool)])
        averaging = torch.as_tensor(alike / alike.sum(1, keepdims=True)).float().to(runner.network.device)
        seen = read_activations(runner, fitting, at, wanted)
        return cls(roles, {site: averaging @ values.float() for site, values in seen.items()}, place)

    def at(self, prompts: Prompts, at: np.ndarray) -> Activations:
        """For each spot, the mean of its role, or else the mean over all."""
        roles = _roles(prompts, self.place)[at]
        row = np.where(np.isin(roles, self.roles), np.searchsorted(self.roles, roles), len(self.roles))
        return {site: values[row] for site, values in self.values.items()}


def mean_activations(
    runner: Runner,
    fitting: Prompts,
    fitted_at: np.ndarray,
    prompts: Prompts,
    at: np.ndarray,
    wanted: Sequence[Site],
) -> Activations:
    """For each spot of `prompts`, the mean over the fitting spots that have its role, or else over all."""
    return RoleMeans.measure(runner, fitting, fitted_at, wanted).at(prompts, at)


def fill_rows(whole: dict[Key, Tensor], spots: int, here: np.ndarray, batch: Mapping[Key, Tensor]) -> None:
    """Put one batch's rows in their places among all the spots."""
    for site, rows in batch.items():
        if site not in whole:
            whole[site] = rows.new_empty(spots, *rows.shape[1:])
        whole[site][here] = rows


def _roles(prompts: Prompts, place: int | None) -> np.ndarray:
    """[prompts, positions]: a code shared by tokens that play one part, such as the last digit of a.

    Answer tokens count from their start: counted from their end, a mean would give away the answer's length.
    """
    depth, group = prompts.depth, prompts.group
    grouped = group != NO_GROUP
    latest = np.take_along_axis(group, np.maximum.accumulate(depth * grouped, axis=1), axis=1)
    beyond = depth - prompts.starts[:, None] + 1
    stretch = np.where(beyond >= 0, 0, 3 + 2 * latest + grouped)  # a group, or the text that follows one
    ends = np.where(stretch != np.roll(stretch, -1, axis=1), depth, len(depth))
    to_end = np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1] - depth
    roles = (stretch << 32) + np.where(beyond >= 0, beyond, to_end)
    return roles if place is None else np.where(prompts.at_place(place), -1, roles)
