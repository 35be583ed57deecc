"""The one intervention mechanism: which activations, at which positions, are replaced by what.

A treatment is a list of `Edit`s of some prompts: `neuron_edits` sets, adds to or scales chosen neurons, and
`swap` puts in whole sites or heads. `treat` then runs one copy of the prompts intact, and one for each
treatment. The copies go into a single token trie and part only at their first edit, so whatever comes before
it is computed once.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from neuroncat.ingest.model.batches import Batch, Runner
from neuroncat.ingest.model.network import Hook, Output, Site
from neuroncat.ingest.model.packing import Sequences
from neuroncat.ingest.progress import Advance
from neuroncat.ingest.prompts.scoring import Answers, not_finite
from neuroncat.ingest.prompts.tokens import Prompts

Operation = Literal["set", "add", "scale"]
HELD_BYTES = 2**29  # of edits' values, before the treatments so far are run


@dataclass(frozen=True, eq=False)
class Edit:
    """At `site`, for each (sequence, position), set the columns to the values, or add or multiply by them."""

    site: Site
    sequences: np.ndarray  # [targets]
    positions: np.ndarray  # [targets]
    columns: Sequence[int] | slice
    values: Tensor  # [columns] for all targets alike, or [targets, columns]
    operation: Operation = "set"
    where: np.ndarray | None = None  # [targets, parts]: which equal parts of the columns, such as heads


Treatment = list[Edit]


def neuron_edits(
    prompts: Prompts,
    neurons: np.ndarray,
    values: np.ndarray | Tensor,
    operation: Operation = "set",
    which: np.ndarray | None = None,
) -> Treatment:
    """Edits of `neurons` [n, (place, layer, neuron)], each at the position that predicts its place.

    They apply to the prompts in `which`, or to all. `values` is [n], or [those prompts, n].
    """
    which, values = np.arange(len(prompts)) if which is None else which, torch.as_tensor(values)
    edits = []
    for place, layer in np.unique(neurons[:, :2], axis=0).tolist():
        members: np.ndarray = np.flatnonzero((neurons[:, 0] == place) & (neurons[:, 1] == layer))
        has_place: np.ndarray = np.flatnonzero(prompts.answer_lengths[which] > place)
        targets, columns = which[has_place], neurons[members, 2].tolist()
        written = values[members] if values.ndim == 1 else values[:, members][has_place]
        site, positions = Site("neurons", layer), prompts.position(targets, place)
        edits.append(Edit(site, targets, positions, columns, written, operation))
    return edits


def knockout(
    prompts: Prompts, neurons: np.ndarray, means: np.ndarray | None, which: np.ndarray | None = None
) -> Treatment:
    """Edits that set the neurons to their `means` [places, layers, neurons], or with None to zero."""
    values = torch.zeros(len(neurons)) if means is None else means[tuple(neurons.T)]
    return neuron_edits(prompts, neurons, values, which=which)


def swap(
    values: Mapping[Site, Tensor],
    at: np.ndarray,
    chosen: np.ndarray | None = None,
    only: np.ndarray | None = None,
    operation: Operation = "set",
) -> Treatment:
    """Edits that put `values` [spots, width] in at the spots of `at`, or at those that are also in `only`.

    `chosen` [layers, parts] or [prompts, layers, parts] picks heads; one part is a whole layer. By default, all.
    """
    prompt, edits = np.nonzero(at)[0], []
    for site, written in values.items():
        where = np.ones((1, 1), dtype=bool) if chosen is None else chosen[..., site.layer, :]
        where = np.broadcast_to(where, (len(at), where.shape[-1]))[prompt]
        edits += swap_parts(
            site, written, at, where if only is None else where & only[at][:, None], operation
        )
    return edits


def swap_parts(
    site: Site, values: Tensor, at: np.ndarray, where: np.ndarray, operation: Operation = "set"
) -> Treatment:
    """The same for one site, of which `where` [spots, parts] picks the parts spot by spot."""
    if not (hit := where.any(1)).any():
        return []
    prompt, position = np.nonzero(at)
    values = values if hit.all() else values[torch.as_tensor(hit, device=values.device)]
    return [Edit(site, prompt[hit], position[hit], slice(None), values, operation, where[hit])]


def treat(
    runner: Runner, prompts: Prompts, treatments: Iterable[Treatment], advance: Advance | None = None
) -> Answers:
    """The answers [1 + treatments, prompts]: of the intact model, then under each treatment.

    Given a generator, it holds the values of only a few treatments at a time.
    """
    parts = [answers_under(runner, *copies, advance) for copies in treated_copies(prompts, treatments)]
    return Answers.stacked(prompts, parts)


def answer_logits(
    runner: Runner, prompts: Prompts, treatments: Iterable[Treatment], advance: Advance | None = None
) -> np.ndarray:
    """[1 + treatments, prompts, the run's answer tokens] at place 0. It spares `treat`'s unembedding of all the others."""
    tokens, parts = prompts.answer_tokens(), []
    for copies, edits in treated_copies(prompts, treatments):
        every = np.arange(len(copies))
        parts.append(np.empty((len(copies), len(tokens)), np.float32))
        for here, output, _ in intervene(
            runner, copies.sequences(), edits, every, copies.position(every, 0), (), advance, tokens=tokens
        ):
            parts[-1][here] = output.logits[:, tokens.tolist()].cpu().numpy()
    if not np.isfinite(logits := np.concatenate(parts)).all():
        raise not_finite("logits", runner.network.dtype)
    return logits.reshape(-1, len(prompts), len(tokens))


def treated_copies(prompts: Prompts, treatments: Iterable[Treatment]) -> Iterator[tuple[Prompts, list[Edit]]]:
    """A few at a time: the intact copy of the prompts and one for each treatment, with those copies' edits."""
    count = len(prompts)
    for some in _bounded(treatments):
        edits = [
            replace(edit, sequences=edit.sequences + turn * count)
            for turn, treatment in enumerate(some)
            for edit in treatment
        ]
        yield prompts.take(np.tile(np.arange(count), len(some))), edits


def answers_under(
    runner: Runner, prompts: Prompts, edits: Sequence[Edit] = (), advance: Advance | None = None
) -> Answers:
    """What the model answers to each prompt under one list of edits."""
    prompt, place = prompts.reads(np.arange(len(prompts)))
    answers = Answers(prompts)
    for here, output, _ in intervene(
        runner, prompts.sequences(), edits, prompt, prompts.position(prompt, place), (), advance
    ):
        answers.record(prompt[here], place[here], output.logits, runner.network.dtype)
    return answers


def intervene(
    runner: Runner,
    sequences: Sequences,
    edits: Sequence[Edit],
    read_sequences: np.ndarray,
    read_positions: np.ndarray,
    record: Sequence[Site] = (),
    advance: Advance | None = None,
    scored: int | None = None,
    tokens: np.ndarray | None = None,
) -> Iterator[tuple[np.ndarray, Output, dict[Site, Tensor]]]:
    """Batch by batch: which of the reads it holds, their logits, and the recorded sites there.

    With `scored`, only the first so many of all the reads need logits. A batch's logits then begin with theirs.
    With `tokens`, only the logits of those are computed.
    """
    hooked = np.concatenate([read_positions, *(edit.positions for edit in edits)])
    first = int(hooked.min(initial=sequences.first_hooked))
    branched = Sequences(sequences.tokens, first, _branches(sequences, edits))

    def work(batch: Batch) -> tuple[np.ndarray, Output, dict[Site, Tensor]]:
        locator = Locator(batch, len(sequences))
        here, slots = locator.find(read_sequences, read_positions)
        hooks = _hooks(locator, edits)
        unembedded = None if scored is None else slots[: max(1, int((here < scored).sum()))]
        with runner.network.opened([*record, *hooks], sequences.tokens.shape[1]):
            return here, *batch.run(slots, list(record), hooks, unembedded, tokens)

    return runner.map(branched, work, advance)


class Locator:
    """Finds (sequence, position) pairs in one batch."""

    def __init__(self, batch: Batch, count: int) -> None:
        self.batch = batch
        self.local = np.full(count, -1)  # each sequence's index among the batch's members
        self.local[batch.members] = np.arange(len(batch.members))

    def holds_any(self, sequences: np.ndarray) -> bool:
        return bool((self.local[sequences] >= 0).any())

    def find(self, sequences: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, Tensor]:
        """Which of the pairs the batch holds, and their slots."""
        here = np.flatnonzero(self.local[sequences] >= 0)
        return here, self.batch.slots(self.local[sequences[here]], positions[here])


def _bounded(treatments: Iterable[Treatment]) -> Iterator[list[Treatment]]:
    """The empty treatment and then these, in lists whose values take about HELD_BYTES."""
    held: list[Treatment] = [[]]
    sizes: dict[int, int] = {}  # many treatments may write the same tensor
    for treatment in treatments:
        if sum(sizes.values()) > HELD_BYTES:
            yield held
            held, sizes = [], {}
        held.append(treatment)
        sizes |= {id(edit.values): edit.values.nbytes for edit in treatment}
    yield held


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


def _hooks(locator: Locator, edits: Sequence[Edit]) -> dict[Site, Hook]:
    by_site: dict[Site, list[tuple[Edit, Tensor, np.ndarray]]] = defaultdict(list)
    for edit in edits:
        if locator.holds_any(edit.sequences):
            here, slots = locator.find(edit.sequences, edit.positions)
            by_site[edit.site].append((edit, slots, here))

    def rewriter(writes: list[tuple[Edit, Tensor, np.ndarray]]) -> Hook:
        def rewrite(tensor: Tensor) -> Tensor:
            tensor = tensor.clone()
            for edit, slots, here in writes:
                rows = slots.to(tensor.device)
                at = (rows if isinstance(edit.columns, slice) else rows[:, None]), edit.columns
                values = (edit.values if edit.values.ndim == 1 else edit.values[here]).to(tensor.device)
                if edit.operation != "set":
                    values = tensor[at] + values if edit.operation == "add" else tensor[at] * values
                new = values.to(tensor)
                if edit.where is not None:
                    parts = torch.as_tensor(edit.where[here], device=tensor.device)
                    new = new.where(parts.repeat_interleave(new.shape[-1] // parts.shape[1], 1), tensor[at])
                tensor[at] = new
            return tensor

        return rewrite

    return {site: rewriter(writes) for site, writes in by_site.items()}
