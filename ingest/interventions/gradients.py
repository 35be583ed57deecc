"""The one gradient mechanism. A gradient estimates every edit at once: gradient * (new - old).

An `Objective` is a weighted sum of each prompt's logits, such as its lead or its logit difference. A tensor of
zeros is added to each wanted site at the spots, and one backward pass of the objectives' total gives the
gradients of those zeros. Up to its first spot a prompt shares its tokens with others in the trie. From there on
it has a branch to itself, since a shared token would get the sum of several prompts' gradients.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from neuroncat.ingest.interventions.activations import Activations, fill_rows, sites
from neuroncat.ingest.interventions.edits import Locator
from neuroncat.ingest.model.batches import Batch, Runner
from neuroncat.ingest.model.network import Hook, Site
from neuroncat.ingest.model.packing import PAD
from neuroncat.ingest.model.relevance import linearised
from neuroncat.ingest.model.short_backward import only_through
from neuroncat.ingest.progress import Advance
from neuroncat.ingest.prompts.scoring import not_finite
from neuroncat.ingest.prompts.tokens import Prompts

GradientRule = Literal["plain", "relevance"]


@dataclass(frozen=True, eq=False)
class Objective:
    """At each spot of `at`, the sum of these tokens' logits times their weights."""

    at: np.ndarray
    tokens: np.ndarray  # [spots, terms]
    weights: np.ndarray  # [spots, terms]

    @classmethod
    def lead(cls, prompts: Prompts, at: np.ndarray) -> Self:
        right, usual = prompts.following[at], prompts.answer_tokens()
        weights = np.append(1, np.full(len(usual), -1 / len(usual))).astype(np.float32)
        return cls(at, np.c_[right, np.tile(usual, (len(right), 1))], np.tile(weights, (len(right), 1)))

    @classmethod
    def logit_difference(cls, prompts: Prompts) -> Self:
        at = prompts.weights > 0
        weights = prompts.weights[at]
        return cls(at, np.c_[prompts.following[at], prompts.rivals[at]], np.c_[weights, -weights])

    def of(self, logits: Tensor, spots: np.ndarray) -> Tensor:
        """Its value at these of its spots, from their logits [spots, vocabulary]."""
        tokens, weights = (torch.as_tensor(x[spots]).to(logits.device) for x in (self.tokens, self.weights))
        return (logits.gather(1, tokens.long()) * weights).sum(1)


class LeadGradients(NamedTuple):
    """A row for each read: the gradient of its lead at every neuron of the position that predicts it."""

    prompt: np.ndarray
    place: np.ndarray
    values: Tensor  # [reads, layers, neurons], on the model's device and in its precision


def lead_gradients(
    runner: Runner, prompts: Prompts, prompt: np.ndarray, place: np.ndarray, advance: Advance | None = None
) -> LeadGradients:
    reads = prompts.take(prompt)
    assert (reads.answer_lengths > place).all(), "each prompt's answer must have its place"
    at, neurons = reads.at_place(place), sites(runner.network, "neurons")
    slopes, _ = gradients(runner, reads, at, neurons, Objective.lead(reads, at), advance=advance)
    return LeadGradients(prompt, place, torch.stack([slopes[site] for site in neurons], dim=1))


def gradients(
    runner: Runner,
    prompts: Prompts,
    at: np.ndarray,
    wanted: Sequence[Site],
    objective: Objective,
    *,
    record: Sequence[Site] = (),
    held: Mapping[Site, np.ndarray] | None = None,
    towards: Activations | None = None,
    rule: GradientRule = "plain",
    advance: Advance | None = None,
) -> tuple[Activations, Activations]:
    """At the spots of `at`: the gradients at the wanted sites, and the activations at those in `record`.

    A recorded "pattern" is [spots, heads, groups]: each head's attention to each of the prompts' token groups.
    `held` [parts] says which heads of a site an edit would hold fixed, so that no gradient passes them.
    With `towards`, the gradient is of the product of those sites with these vectors, in the objective's place.
    The `rule` "relevance" takes it through a linear stand-in for the model: see `model/relevance.py`.
    """
    network, spots, reads = runner.network, np.nonzero(at), np.nonzero(objective.at)
    held, towards = held or {}, towards or {}
    branches = np.logical_or.accumulate(at, axis=1) * np.arange(1, len(prompts) + 1)[:, None]
    sequences = replace(prompts.sequences(at | objective.at), branches=branches)
    branched = np.nonzero((branches > 0) & (sequences.tokens != PAD))
    patterns = [site for site in record if site.kind == "pattern"]

    def work(batch: Batch) -> tuple[np.ndarray, Activations, Activations]:
        locator = Locator(batch, len(prompts))
        (here, slots), (read, read_slots) = locator.find(*spots), locator.find(*reads)
        zeros: Activations = {}
        seen: Activations = {}
        products = []

        def tap(site: Site) -> Hook:
            def hook(tensor: Tensor) -> Tensor:
                rows = slots.to(tensor.device)
                if site in record:
                    seen[site] = tensor.detach()[rows].to(network.device)
                if site in towards:
                    products.append((tensor[rows].to(network.device).float() * towards[site][here]).sum())
                if site in held:
                    tensor = _holding(tensor, held[site])
                if site in wanted:
                    zeros[site] = tensor.new_zeros(len(rows), tensor.shape[1], requires_grad=True)
                    tensor = tensor.index_add(0, rows, zeros[site])
                return tensor

            return hook

        def watch(site: Site) -> Hook:
            return lambda pattern: seen.update({site: to_groups(pattern.detach().to(network.device))})

        to_groups = _attention_to_groups(locator, prompts, spots[0][here], spots[1][here])
        hooks = {site: tap(site) for site in (*wanted, *record, *held, *towards)}
        hooks |= {site: watch(site) for site in patterns}
        with torch.enable_grad(), network.opened(hooks, len(prompts.depth)):
            with (
                linearised(network.anatomy) if rule == "relevance" else nullcontext(),
                only_through(batch, locator.find(*branched)[1]),
            ):
                output, _ = batch.run(read_slots, None, hooks, tokens=objective.tokens)
            total = torch.stack(products) if towards else objective.of(output.logits, read)
            found = torch.autograd.grad(total.sum(), list(zeros.values()), materialize_grads=True)
        return here, {site: slope.to(network.device) for site, slope in zip(zeros, found, strict=True)}, seen

    slopes: Activations = {}
    activations: Activations = {}
    with network.attention_implementation("eager") if patterns else nullcontext():
        for here, batch_slopes, batch_activations in runner.map(sequences, work, advance, weight=4):
            fill_rows(slopes, len(spots[0]), here, batch_slopes)
            fill_rows(activations, len(spots[0]), here, batch_activations)
    totals = [found.sum(dtype=torch.float32) for found in (*slopes.values(), *activations.values())]
    if not torch.stack(totals).isfinite().all():
        raise not_finite("activations or gradients", network.dtype)
    return slopes, activations


def _holding(tensor: Tensor, parts: np.ndarray) -> Tensor:
    """The same values, but no gradient passes back through these equal parts of the columns."""
    columns = torch.as_tensor(parts, device=tensor.device).repeat_interleave(tensor.shape[1] // len(parts))
    return tensor.detach().where(columns, tensor)


def _attention_to_groups(
    locator: Locator, prompts: Prompts, prompt: np.ndarray, position: np.ndarray
) -> Callable[[Tensor], Tensor]:
    """From a batch's pattern [rows, heads, queries, keys] to [spots, heads, groups], for these spots of it."""
    batch, local = locator.batch, locator.local[prompt]
    keys = batch.keys(local)  # [spots, positions]
    visible = prompts.in_group[prompt] & (prompts.depth <= position[:, None, None])
    groups = batch.tensor(visible[..., : keys.shape[1]]).float().mT
    rows = batch.tensor(batch.rows[local])
    queries = batch.tensor(keys[np.arange(len(keys)), position] - batch.cached)
    by_position = batch.tensor(keys)[:, None]
    return lambda pattern: pattern[rows, :, queries].take_along_dim(by_position, 2).float() @ groups
