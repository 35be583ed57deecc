"""The one intervention mechanism: which activations, at which positions, are replaced by what.

Ablation, steering, patching and faithfulness all build a list of `Edit`s over many sequences. The same
prompt may stand in the list once for each treatment: whatever comes before its first edit is computed once.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from neuroncat.ingest.model.batches import Batch, Runner
from neuroncat.ingest.model.network import Hook, Output, Site
from neuroncat.ingest.model.packing import Sequences
from neuroncat.ingest.progress import Advance
from neuroncat.ingest.prompts.scoring import Answers
from neuroncat.ingest.prompts.tokens import Prompts


@dataclass(frozen=True, eq=False)
class Edit:
    """At `site`, for each (sequence, position), set the columns to the values, or add the values to them."""

    site: Site
    sequences: np.ndarray  # [targets]
    positions: np.ndarray  # [targets]
    columns: Sequence[int] | slice
    values: Tensor  # [columns] for all targets alike, or [targets, columns]
    add: bool = False
    where: np.ndarray | None = None  # [targets, parts]: which equal parts of the columns, such as heads


def intervene(
    runner: Runner,
    sequences: Sequences,
    edits: Sequence[Edit],
    read_sequences: np.ndarray,
    read_positions: np.ndarray,
    record: Sequence[Site] = (),
    advance: Advance | None = None,
) -> Iterator[tuple[np.ndarray, Output, dict[Site, Tensor]]]:
    """Batch by batch: which of the reads it holds, their logits, and the recorded sites there."""
    first = min(
        int(positions.min())
        for positions in (read_positions, *(edit.positions for edit in edits))
        if len(positions)
    )
    branched = Sequences(sequences.tokens, first, _branches(sequences, edits))

    def work(batch: Batch) -> tuple[np.ndarray, Output, dict[Site, Tensor]]:
        local = np.full(len(sequences), -1)
        local[batch.members] = np.arange(len(batch.members))
        here = np.flatnonzero(local[read_sequences] >= 0)
        slots = batch.slots(local[read_sequences[here]], read_positions[here])
        hooks = _hooks(batch, local, edits)
        with runner.network.opened([*record, *hooks], sequences.tokens.shape[1]):
            return here, *batch.run(slots, list(record), hooks)

    return runner.map(branched, work, advance)


def answers_under(
    runner: Runner, prompts: Prompts, edits: Sequence[Edit] = (), advance: Advance | None = None
) -> Answers:
    """What the model answers to each prompt under the edits, whose sequences are the prompts."""
    prompt, place = prompts.reads(np.arange(len(prompts)))
    answers = Answers(prompts)
    for here, output, _ in intervene(
        runner, prompts.sequences(), edits, prompt, prompts.position(prompt, place), (), advance
    ):
        answers.record(prompt[here], place[here], output.logits)
    return answers


def neuron_edits(
    prompts: Prompts, which: np.ndarray, neurons: np.ndarray, values: Tensor, add: bool = False
) -> list[Edit]:
    """Edits of `neurons` [n, (place, layer, neuron)] on these prompts, at the position that predicts each place.

    `values` is [n], or [which, n].
    """
    edits = []
    for place, layer in np.unique(neurons[:, :2], axis=0).tolist():
        own: np.ndarray = np.flatnonzero((neurons[:, 0] == place) & (neurons[:, 1] == layer))
        has_place: np.ndarray = np.flatnonzero(prompts.answer_lengths[which] > place)
        targets = which[has_place]
        written = values[own] if values.ndim == 1 else values[:, own][has_place]
        edits.append(
            Edit(
                Site("neurons", layer),
                targets,
                prompts.position(targets, place),
                neurons[own, 2].tolist(),
                written,
                add,
            )
        )
    return edits


def _branches(sequences: Sequences, edits: Sequence[Edit]) -> np.ndarray:
    """Two positions get one branch only if every edit treats them alike."""
    branches, unused = np.zeros(sequences.tokens.shape, dtype=np.int64), 1
    for edit in edits:
        at = edit.sequences, edit.positions
        alike = edit.values.ndim == 1 and edit.where is None
        branches[at] = unused + (
            np.unique(branches[at], return_inverse=True)[1] if alike else np.arange(len(edit.sequences))
        )
        unused += len(edit.sequences)
    return branches


def _hooks(batch: Batch, local: np.ndarray, edits: Sequence[Edit]) -> dict[Site, Hook]:
    by_site: dict[Site, list[tuple[Edit, Tensor, np.ndarray]]] = defaultdict(list)
    for edit in edits:
        if len(here := np.flatnonzero(local[edit.sequences] >= 0)):
            slots = batch.slots(local[edit.sequences[here]], edit.positions[here])
            by_site[edit.site].append((edit, slots, here))

    def rewriter(writes: list[tuple[Edit, Tensor, np.ndarray]]) -> Hook:
        def rewrite(tensor: Tensor) -> Tensor:
            tensor = tensor.clone()
            for edit, slots, here in writes:
                rows = slots.to(tensor.device)
                at = (rows if isinstance(edit.columns, slice) else rows[:, None]), edit.columns
                values = (edit.values if edit.values.ndim == 1 else edit.values[here]).to(tensor.device)
                new = (tensor[at] + values if edit.add else values).to(tensor)
                if edit.where is not None:
                    parts = torch.as_tensor(edit.where[here], device=tensor.device)
                    new = new.where(parts.repeat_interleave(new.shape[-1] // parts.shape[1], 1), tensor[at])
                tensor[at] = new
            return tensor

        return rewrite

    return {site: rewriter(writes) for site, writes in by_site.items()}
