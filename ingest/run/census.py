"""A run whose units are a dictionary's features.

A first pass over the grid counts where each feature fires, and how well the dictionary reconstructs. The run is then
measured like any other, on the living features alone, numbered without gaps. Its tables get the dictionary's own
numbers back at the end. So a feature that never fires costs no sums, no gradients and no rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.ingest.dictionaries.features import Features
from neuroncat.ingest.interventions.activations import sites
from neuroncat.ingest.interventions.edits import Edit, intervene, treat
from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Site
from neuroncat.ingest.progress import QUIET, Progress
from neuroncat.ingest.prompts.scoring import not_finite
from neuroncat.ingest.prompts.tokens import Prompts
from neuroncat.ingest.run.checkpoints import Checkpoint
from neuroncat.ingest.run.measure import Measured, measure
from neuroncat.ingest.run.settings import Job

SPLICED_PROMPTS = 200


def measure_features(
    runner: Runner,
    book: Rulebook,
    prompts: Prompts,
    held_out: np.ndarray,
    job: Job,
    progress: Progress,
    checkpoint: Checkpoint,
) -> Measured:
    census = Census.take(runner, prompts, progress)
    checkpoint.hold("census", [census.fires])
    for place, fires in enumerate(census.fires):
        if not fires.any():
            raise NeuroncatError(f"no feature of this dictionary fires at place {place} of these prompts")
    spliced = _spliced(runner, prompts, held_out, job.seed, progress)
    with runner.using(census.living):
        measured = measure(runner, book, prompts, held_out, job, progress, checkpoint, census.living_fires)
    tables = {name: census.renumbered(rows) for name, rows in measured.tables.items()}
    return replace(measured, tables=tables | {"dictionary_layers": census.table(), "splices": spliced})


@dataclass(frozen=True, eq=False)
class Census:
    features: Features
    fires: Tensor  # [places, layers with a coder, features]: on how many prompts
    reads: int
    reconstructed: list[float]  # for each layer, the share of the variance within places

    @classmethod
    def take(cls, runner: Runner, prompts: Prompts, progress: Progress = QUIET) -> Self:
        features, device = runner.network.units, runner.network.device
        assert isinstance(features, Features)
        prompt, position = np.nonzero(prompts.predicting)
        place = prompts.lengths[prompt] - 2 - position
        shape = prompts.places, len(features.layers)
        fires = torch.zeros(*shape, features.width, dtype=torch.int32, device=device)
        # Sums of the target, of its square and of the error's. A stream's large constant part needs float64.
        width = runner.readout.d_model
        totals, squares, errors = (torch.zeros(*shape, size, dtype=torch.float64) for size in (width, 1, 1))
        wanted = [site for kind in ("neurons", "target", "error") for site in sites(runner.network, kind)]
        with progress.step("Finding live features", len(prompts)) as advance:
            for here, _, seen in intervene(
                runner, prompts.sequences(prompts.predicting), (), prompt, position, wanted, advance, scored=0
            ):
                at = torch.as_tensor(place[here])
                for row, layer in enumerate(features.layers):
                    target, error = (seen[Site(kind, layer)].cpu().double() for kind in ("target", "error"))
                    fires[:, row].index_add_(0, at.to(device), (seen[Site("neurons", layer)] != 0).int())
                    totals[:, row].index_add_(0, at, target)
                    squares[:, row].index_add_(0, at, target.square().sum(1, keepdim=True))
                    errors[:, row].index_add_(0, at, error.square().sum(1, keepdim=True))
                del seen  # before the next batch needs the memory
        if not errors.isfinite().all():
            raise not_finite("activations", runner.network.dtype)
        counts = torch.as_tensor(np.bincount(place))[:, None]
        variance = (squares[..., 0] - totals.square().sum(-1) / counts).sum(0)
        # Where every prompt has the same token, the input of layer 0 has no variance to reconstruct.
        shares = (1 - errors.sum((0, 2)) / variance).where(variance > 1e-9 * squares.sum((0, 2)), torch.nan)
        return cls(features, fires, len(prompt), shares.tolist())

    @cached_property
    def kept(self) -> list[Tensor]:
        return [alive.nonzero()[:, 0] for alive in self.fires.any(0)]

    @property
    def living(self) -> Features:
        return self.features.only(self.kept)

    @cached_property
    def living_fires(self) -> Tensor:
        """[places, layers with a coder, living features]"""
        by_layer = [self.fires[:, row, kept].T for row, kept in enumerate(self.kept)]
        return torch.nn.utils.rnn.pad_sequence(by_layer).permute(2, 1, 0).contiguous()

    def renumbered(self, rows: pa.Table) -> pa.Table:
        """From the numbers of `living` to those of the model and the dictionary."""
        numbers = torch.nn.utils.rnn.pad_sequence(self.kept, batch_first=True).cpu().numpy()
        for names in (("layer", "neuron"), ("other_layer", "other_neuron")):
            if names[1] in rows.column_names:
                row, column = (rows[name].to_numpy() for name in names)
                own = np.array(self.features.layers)[row], numbers[row, column]
                for name, values in zip(names, own, strict=True):
                    rows = rows.set_column(rows.column_names.index(name), name, pa.array(values))
        return rows

    def table(self) -> pa.Table:
        active = (self.fires.sum((0, 2)) / self.reads).tolist()
        return pa.Table.from_pylist(
            [
                placed.row
                | {"alive": len(kept), "active": each}
                | {"reconstructed": None if np.isnan(share) else share}
                for placed, kept, each, share in zip(
                    self.features.placed.values(), self.kept, active, self.reconstructed, strict=True
                )
            ]
        )


def _spliced(runner: Runner, every: Prompts, held_out: np.ndarray, seed: int, progress: Progress) -> pa.Table:
    """Accuracy with every layer's reconstruction in the place of the model's own, where the answer is predicted."""
    prompts = every.take(
        np.random.default_rng([seed, 9]).permutation(np.flatnonzero(held_out))[:SPLICED_PROMPTS]
    )
    if not len(prompts):
        prompts = every.take(slice(SPLICED_PROMPTS))
    zeros, (prompt, position) = torch.zeros(runner.readout.d_model), np.nonzero(prompts.predicting)
    edits = [Edit(site, prompt, position, slice(None), zeros) for site in sites(runner.network, "error")]
    with progress.step("Splicing it in", 2 * len(prompts)) as advance:
        intact, spliced = treat(runner, prompts, [edits], advance).correct(runner.network.tokenizer).mean(1)
    return pa.Table.from_pylist([{"prompts": len(prompts), "intact": intact, "spliced": spliced}])
