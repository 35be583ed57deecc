"""The steps that studies are made of: record activations, build edits from them, score the treatments."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from neuroncat.ingest.interventions.edits import Edit, intervene
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Kind, Network, Site, UnservedError
from neuroncat.ingest.progress import Advance
from neuroncat.ingest.prompts.scoring import not_finite
from neuroncat.ingest.prompts.tokens import starts_with_digit
from neuroncat.ingest.studies.items import NO_GROUP, Items

Activations = dict[Site, Tensor]  # [spots, width] each
Treatment = list[Edit]
FALL = "fall in logit difference"
HELD_BYTES = 2**29  # of edits' values, before the treatments so far are run


@dataclass(frozen=True, eq=False)
class Scores:
    """Each is [1 + treatments, items]: the intact model comes first."""

    correct: np.ndarray
    normalised: np.ndarray  # the answer's logit over the largest, both less the mean logit
    log_p: np.ndarray  # of the answer's tokens that differ from the counterfactual's, as a mean
    rival_log_p: np.ndarray

    @property
    def difference(self) -> np.ndarray:
        """The answer's logit less the counterfactual answer's."""
        return self.log_p - self.rival_log_p

    @property
    def falls(self) -> np.ndarray:
        """Each item's difference is measured from its own, which takes the spread of items out of an interval."""
        return self.difference[0] - self.difference


def sites(network: Network, kind: Kind) -> list[Site]:
    layers = range(network.layers) if kind in ("mlp", "neurons") else network.attention_layers
    return [Site(kind, layer) for layer in layers]


def check_direct_path(runner: Runner) -> None:
    if np.isnan(runner.readout.multiplier) or runner.network.d_model != runner.readout.d_model:
        raise UnservedError("this model's heads and neurons have no direct path to the logits")


def record(
    runner: Runner, items: Items, at: np.ndarray, wanted: Sequence[Site], edits: Sequence[Edit] = ()
) -> Activations:
    item, position = np.nonzero(at)
    found: Activations = {}
    for here, _, seen in intervene(runner, items.sequences(), edits, item, position, wanted):
        found = found or {site: part.new_empty(len(item), part.shape[1]) for site, part in seen.items()}
        for site, part in seen.items():
            found[site][here] = part
    return {site: found[site] for site in wanted}


def swap(
    values: Activations, at: np.ndarray, chosen: np.ndarray | None = None, only: np.ndarray | None = None
) -> Treatment:
    """Edits that put `values` in at the spots `at`, or at those of them that are also in `only`.

    `chosen` [layers, parts] or [items, layers, parts] picks heads; one part is a whole layer. By default, all.
    """
    item, position = np.nonzero(at)
    edits = []
    for site, written in values.items():
        where = np.ones((1, 1), dtype=bool) if chosen is None else chosen[..., site.layer, :]
        where = np.broadcast_to(where, (len(at), where.shape[-1]))[item]
        where = where if only is None else where & only[at][:, None]
        if (hit := where.any(1)).any():
            written = written if hit.all() else written[torch.as_tensor(hit)]
            edits.append(Edit(site, item[hit], position[hit], slice(None), written, where=where[hit]))
    return edits


def means(
    runner: Runner,
    fitting: Items,
    fitted_at: np.ndarray,
    items: Items,
    at: np.ndarray,
    wanted: Sequence[Site],
) -> Activations:
    """For each spot of `items`, the mean over the fitting spots that have its role, or else over all."""
    roles, role = np.unique(_roles(items)[at], return_inverse=True)
    alike = roles[:, None] == _roles(fitting)[fitted_at]
    alike[~alike.any(1)] = True
    averaging = torch.as_tensor(alike / alike.sum(1, keepdims=True)).float().to(runner.network.device)
    seen = record(runner, fitting, fitted_at, wanted)
    return {site: (averaging @ values.float())[role] for site, values in seen.items()}


def treat(
    runner: Runner, items: Items, treatments: Iterable[Treatment], advance: Advance | None = None
) -> Scores:
    """Score the items intact, then under each treatment. All before a treatment's first edit is shared."""
    parts = [_score(runner, items, some, advance) for some in _bounded(treatments)]
    return Scores(*map(np.concatenate, zip(*parts, strict=True)))


def _bounded(treatments: Iterable[Treatment]) -> Iterator[list[Treatment]]:
    held: list[Treatment] = [[]]
    sizes: dict[int, int] = {}  # many treatments may write the same tensor
    for treatment in treatments:
        if sum(sizes.values()) > HELD_BYTES:
            yield held
            held, sizes = [], {}
        held.append(treatment)
        sizes |= {id(edit.values): edit.values.nbytes for edit in treatment}
    yield held


def _score(
    runner: Runner, items: Items, treatments: list[Treatment], advance: Advance | None
) -> list[np.ndarray]:
    count, copies = len(items), len(treatments)
    edits = [
        replace(edit, sequences=edit.sequences + turn * count)
        for turn, treatment in enumerate(treatments)
        for edit in treatment
    ]
    predicting = items.predicting
    stopping = items.fed & (items.depth == items.lengths[:, None] - 1)
    sequence, position = np.nonzero(np.tile(predicting | stopping, (copies, 1)))
    tokens = np.stack([items.following, items.rivals], axis=-1).clip(min=0)[sequence % count, position]
    found = np.zeros((6, copies * count, items.tokens.shape[1]))
    for here, output, _ in intervene(runner, items.sequences(copies), edits, sequence, position, (), advance):
        logits = output.logits.float()
        both = logits.gather(1, torch.as_tensor(tokens[here], device=logits.device).long()).T
        columns = *both, logits.amax(-1), logits.mean(-1), logits.logsumexp(-1), logits.argmax(-1).float()
        found[:, sequence[here], position[here]] = torch.stack(columns).cpu().numpy()
    if not np.isfinite(found).all():
        raise not_finite("logits", runner.network.dtype)
    own, rival, best, usual, total, said = found.reshape(6, copies, count, -1)
    runs_on = starts_with_digit(runner.network.tokenizer, said.astype(int).ravel()).reshape(said.shape)
    wrong = (predicting & (said != items.following)) | (stopping & runs_on)
    normalised = (own - usual) / (best - usual).clip(min=1e-9)
    log_p, rival_log_p = (((logit - total) * items.weights).sum(-1) for logit in (own, rival))
    return [~wrong.any(-1), normalised.mean(-1, where=predicting), log_p, rival_log_p]


def _roles(items: Items) -> np.ndarray:
    """[items, positions]: a code shared by tokens that play one part, such as the last digit of a.

    Answer tokens count from their start: counted from their end, a mean would give away the answer's length.
    """
    depth, grouped = items.depth, items.group != NO_GROUP
    latest = np.take_along_axis(items.group, np.maximum.accumulate(depth * grouped, axis=1), axis=1)
    beyond = depth - items.starts[:, None] + 1
    stretch = np.where(beyond >= 0, 0, 3 + 2 * latest + grouped)  # a group, or the text that follows one
    ends = np.where(stretch != np.roll(stretch, -1, axis=1), depth, len(depth))
    to_end = np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1] - depth
    return (stretch << 32) + np.where(beyond >= 0, beyond, to_end)
