"""Ranking neurons and attributing heads on a sample of prompts, with gradients.

    effect = mean |gradient * (activation - its mean)|

where the gradient is of the right token's logit less the mean logit of the run's answer tokens, at the
position that predicts the place. Each (prompt, place) ends in a trie leaf of its own. No other position
reads a leaf, so one backward pass of the summed logits gives every leaf its own gradient.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from neuroncat.ingest.model.batches import Batch, Runner
from neuroncat.ingest.model.network import Hook, Site
from neuroncat.ingest.model.packing import PAD, Sequences
from neuroncat.ingest.progress import QUIET, Advance, Progress
from neuroncat.ingest.prompts.scoring import not_finite
from neuroncat.ingest.prompts.tokens import Prompts, token_groups

SAMPLE = 200  # prompts from each half
LEAST_PER_PLACE = 50


@dataclass(frozen=True, eq=False)
class Attribution:
    """Halves are (fitting, held out). Layers without attention are left out of the heads' axis."""

    centre: Tensor  # [places, layers, neurons]: the sample's mean activation
    effect: Tensor  # [halves, places, layers, neurons]
    head_effect: Tensor  # [halves, places, attention layers, heads]
    head_direct: Tensor  # [places, attention layers, heads]
    attention: Tensor  # [places, attention layers, heads, GROUPS]


@dataclass(frozen=True, eq=False)
class Traces:
    """Per (prompt, place). Neurons: [reads, layers, neurons]. Heads: [reads, layers, heads, d_head]."""

    neurons: Tensor
    neuron_gradients: Tensor
    heads: Tensor
    head_gradients: Tensor
    head_direct: Tensor  # [reads, layers, heads]
    attention: Tensor  # [reads, layers, heads, GROUPS]


def attribute(
    runner: Runner, prompts: Prompts, held_out: np.ndarray, seed: int, progress: Progress = QUIET
) -> Attribution:
    samples = [sample_reads(prompts, half, seed) for half in (~held_out, held_out)]
    with progress.step("Ranking neurons", sum(len(prompt) for prompt, _ in samples)) as advance:
        fitting, held = (
            _summarise(trace(runner, prompts, *reads, advance), reads[1], prompts.places) for reads in samples
        )
    if not all(torch.isfinite(half[1]).all() for half in (fitting, held)):
        raise not_finite("activations or gradients", runner.network.dtype)
    centre, effect, head_effect, head_direct, attention = fitting
    return Attribution(
        centre, torch.stack([effect, held[1]]), torch.stack([head_effect, held[2]]), head_direct, attention
    )


def sample_reads(prompts: Prompts, half: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """(prompt, place) pairs: every place of a seeded sample of this half, topped up for rare places."""
    order = np.random.default_rng([seed, 1]).permutation(len(prompts))
    chosen = []
    for place in range(prompts.places):
        has_place = prompts.answer_lengths[order] > place
        own = order[half[order] & has_place]
        in_sample = np.isin(own, order[half[order]][:SAMPLE]).sum()
        # A place so rare that this half lacks it borrows from the other; it is too rare to be labelled.
        chosen.append(own[: max(in_sample, LEAST_PER_PLACE)] if len(own) else order[has_place])
    return np.concatenate(chosen), np.repeat(np.arange(prompts.places), [len(some) for some in chosen])


def trace(
    runner: Runner, prompts: Prompts, prompt: np.ndarray, place: np.ndarray, advance: Advance | None = None
) -> Traces:
    """Activations, gradients and attention at the position that predicts each (prompt, place)."""
    network, readout = runner.network, runner.readout
    position = prompts.position(prompt, place)
    depth = np.arange(prompts.tokens.shape[1])
    tokens = np.where(depth <= position[:, None], prompts.tokens[prompt], PAD)
    leaves = Sequences(tokens, int(position.min()), branches=depth == position[:, None])
    groups = token_groups(network.tokenizer, prompts.take(prompt)) & (tokens != PAD)[:, None]
    answer_tokens = prompts.answer_tokens()
    answers = torch.as_tensor(answer_tokens, dtype=torch.long, device=network.device)
    right = np.searchsorted(answer_tokens, prompts.answer(prompt, place))
    directions = readout.directions(answers)
    neuron_sites = [Site("neurons", layer) for layer in range(network.layers)]
    head_sites = [Site("heads", layer) for layer in network.attention_layers]

    def work(batch: Batch) -> tuple[np.ndarray, list[Tensor]]:
        members, local = batch.members, np.arange(len(batch.members))
        slots, wanted = batch.slots(local, position[members]), batch.tensor(right[members])
        gradients: dict[Site, Tensor] = {}
        attention: dict[Site, Tensor] = {}
        keys = batch.keys(local)
        spans = batch.tensor(groups[members, :, : keys.shape[1]]).float()
        query = batch.tensor(batch.rows), batch.tensor(keys[local, position[members]] - batch.cached)
        key_index, roots = batch.tensor(keys), []

        def tap(site: Site) -> Hook:
            def hook(tensor: Tensor) -> Tensor:
                if not tensor.requires_grad:
                    roots.append(tensor.requires_grad_())
                tensor.register_hook(
                    lambda grad: gradients.__setitem__(site, grad[slots.to(grad.device)].to(slots.device))
                )
                return tensor

            return hook

        def attend(site: Site) -> Hook:
            def hook(pattern: Tensor) -> None:
                from_query = pattern.detach().to(slots.device)[query[0], :, query[1]]  # [reads, heads, keys]
                by_position = from_query.gather(2, key_index[:, None].expand(-1, from_query.shape[1], -1))
                attention[site] = by_position.float() @ spans.mT

            return hook

        hooks = {site: tap(site) for site in neuron_sites + head_sites}
        hooks |= {site: attend(site) for site in (Site("pattern", layer) for _, layer in head_sites)}
        with torch.enable_grad():
            output, seen = batch.run(slots, neuron_sites + head_sites + readout.sites(), hooks)
            logits = output.logits[:, answers].float()
            torch.autograd.grad((logits.gather(1, wanted[:, None])[:, 0] - logits.mean(1)).sum(), roots)

        def stacked(tensors: dict[Site, Tensor], sites: list[Site]) -> Tensor:
            return torch.stack([tensors[site] for site in sites], dim=1)

        heads, head_gradients = (
            stacked(x, head_sites).unflatten(2, (network.heads, -1)) for x in (seen, gradients)
        )
        distinct, which = wanted.unique(return_inverse=True)
        scale = readout.scale(seen)
        direct = {
            site: readout.weights("heads", site.layer, directions[distinct])[which]
            * seen[site]
            / (scale * readout.own_scale(seen, "heads", site.layer))[:, None]
            for site in head_sites
        }
        head_direct = stacked(direct, head_sites).unflatten(2, (network.heads, -1)).sum(-1)
        neurons = stacked(seen, neuron_sites), stacked(gradients, neuron_sites)
        return members, [
            *neurons,
            heads,
            head_gradients,
            head_direct,
            torch.stack(list(attention.values()), dim=1),
        ]

    fields: list[Tensor] = []
    with network.attention_implementation("eager"):
        for members, found in runner.map(leaves, work, advance, weight=4):
            fields = fields or [part.new_empty(len(prompt), *part.shape[1:]) for part in found]
            for field, part in zip(fields, found, strict=True):
                field[members] = part
    fields[-1][..., ~groups.any((0, 2))] = torch.nan  # a group that the template does not show
    return Traces(*fields)


def _summarise(traces: Traces, place: np.ndarray, places: int) -> list[Tensor]:
    """Centre, neuron effect, head effect, head direct logit and attention, each stacked over places."""
    found = []
    for at in range(places):
        rows = slice(*np.searchsorted(place, [at, at + 1]))
        neurons, heads = traces.neurons[rows].float(), traces.heads[rows].float()
        centre = neurons.mean(0)
        effect = (neurons - centre).mul_(traces.neuron_gradients[rows]).abs_().mean(0)
        head_effect = ((heads - heads.mean(0)) * traces.head_gradients[rows]).sum(-1).abs().mean(0)
        found.append(
            (centre, effect, head_effect, traces.head_direct[rows].mean(0), traces.attention[rows].mean(0))
        )
    return [torch.stack(column) for column in zip(*found, strict=True)]
