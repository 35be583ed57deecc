"""The sweep: the whole grid through the model once, keeping sums of every neuron and grids of a few.

Nothing here grows with prompts times neurons, and nothing but the predictions leaves the device.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from neuroncat.ingest.labels.groups import Bins, Groups, Sums
from neuroncat.ingest.model.batches import Batch, Runner
from neuroncat.ingest.model.direct import DirectPath
from neuroncat.ingest.model.network import Output, Site
from neuroncat.ingest.progress import QUIET, Progress
from neuroncat.ingest.prompts.scoring import Answers, not_finite
from neuroncat.ingest.prompts.tokens import Prompts
from neuroncat.ingest.run.checkpoints import Checkpoint


class PlaceRecord:
    """What the sweep keeps of one place."""

    def __init__(
        self, prompts: Prompts, place: int, groups: Groups, centre: Tensor, kept: Tensor, dtype: torch.dtype
    ) -> None:
        """`centre` and `kept`, which marks the neurons whose whole grid is wanted, are [layers, neurons]."""
        self.groups, self.kept = groups, kept
        self.having = prompts.having(place)
        self.tokens, self.token_index = np.unique(prompts.answer(self.having, place), return_inverse=True)
        # One allocation, which goes back to the system when it is freed; many small ones would not.
        by_group = centre.new_zeros(len(centre), 2, groups.size, centre.shape[1])
        squares = centre.new_zeros(len(centre), 2, centre.shape[1])
        self.sums = list(map(Sums, by_group, squares.double(), centre))
        # Activation over norm scale, summed by answer token: times the weights, the direct logit attribution.
        self.scaled = centre.new_zeros(len(centre), len(self.tokens), centre.shape[1])
        self.grids = centre.new_empty(len(self.having), int(kept.sum()), dtype=dtype)  # by layer, then neuron
        self._kept_by_layer = [marked.nonzero()[:, 0] for marked in kept]

    def add(self, prompt: np.ndarray, activations: list[Tensor], scales: list[Tensor]) -> None:
        rows, device = np.searchsorted(self.having, prompt), self.groups.device
        bins = self.groups.bins(rows)
        by_token = Bins.of(self.token_index[rows, None], self.groups.held_out[rows], device)
        kept = [
            values.index_select(1, neurons)
            for values, neurons in zip(activations, self._kept_by_layer, strict=True)
        ]
        self.grids[torch.as_tensor(rows, device=device)] = torch.cat(kept, dim=1).to(self.grids.dtype)
        for layer, (values, scale) in enumerate(zip(activations, scales, strict=True)):
            values = values.float()
            by_token.add_to(self.scaled[layer], values, 1 / scale)
            self.sums[layer].add(bins, values)

    @property
    def gathered(self) -> list[Tensor]:
        """All that `add` changes."""
        return [
            self.scaled,
            self.grids,
            *(part for sums in self.sums for part in (sums.groups, sums.squares)),
        ]

    def direct_logit(self, runner: Runner) -> Tensor:
        """[layers, neurons]: the mean direct contribution to the right token's logit."""
        directions = runner.readout.directions(torch.as_tensor(self.tokens, device=self.groups.device).long())
        totals = [
            (runner.readout.weights("neurons", layer, directions) * scaled).sum(0)
            for layer, scaled in enumerate(self.scaled)
        ]
        return torch.stack(totals) / len(self.having)


@dataclass(frozen=True, eq=False)
class Sweep:
    answers: Answers
    norm_scale: np.ndarray  # [prompts, places + 1]
    records: dict[int, PlaceRecord]


def sweep(
    runner: Runner,
    prompts: Prompts,
    records: dict[int, PlaceRecord],
    progress: Progress = QUIET,
    checkpoint: Checkpoint | None = None,
) -> Sweep:
    network, readout = runner.network, runner.readout
    sites = [Site("neurons", layer) for layer in network.units.layers]
    answers = Answers(prompts)
    norm_scale = np.full(answers.predicted.shape, np.nan, dtype=np.float32)
    gathered: list[Tensor | np.ndarray] = [
        norm_scale,
        *(array for array in vars(answers).values() if isinstance(array, np.ndarray)),
    ]
    gathered += [array for record in records.values() for array in record.gathered]

    def work(batch: Batch) -> tuple[np.ndarray, np.ndarray, Output, dict[Site, Tensor]]:
        local, place = prompts.reads(batch.members)
        prompt = batch.members[local]
        return (
            prompt,
            place,
            *batch.run(batch.slots(local, prompts.position(prompt, place)), sites + readout.sites()),
        )

    with progress.step("Sweeping the grid", len(prompts)) as advance:
        batches = (checkpoint or Checkpoint()).map(runner, prompts.sequences(), work, advance, gathered)
        for prompt, places, output, seen in batches:
            answers.record(prompt, places, output.logits, network.dtype)
            direct = DirectPath(readout, seen)
            norm_scale[prompt, places] = direct.final_scale.cpu().numpy()
            scales = [direct.scale(site) for site in sites]
            for place, record in records.items():
                rows = slice(*np.searchsorted(places, [place, place + 1]))
                if rows.start < rows.stop:
                    record.add(
                        prompt[rows],
                        [seen[site][rows] for site in sites],
                        [each[rows] for each in scales],
                    )
            del output, seen, direct  # before the next batch needs the memory
    if not all(torch.isfinite(sums.squares).all() for record in records.values() for sums in record.sums):
        raise not_finite("activations", network.dtype)
    return Sweep(answers, norm_scale, records)
