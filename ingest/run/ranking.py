"""Ranking neurons and attributing heads on a sample of prompts, with gradients.

    effect = mean |gradient * (activation - its mean)|

where the gradient is of the lead, at the position that predicts the place. The lead is the right token's logit
less the mean logit of the run's answer tokens. For a head, the product is a dot product over its dimensions.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from neuroncat.ingest.interventions.activations import Activations, sites
from neuroncat.ingest.interventions.gradients import LeadGradients, Objective, gradients
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.direct import DirectPath
from neuroncat.ingest.model.network import Site
from neuroncat.ingest.progress import QUIET, Progress
from neuroncat.ingest.prompts.spans import with_groups
from neuroncat.ingest.prompts.tokens import Prompts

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
    gradients: list[LeadGradients]  # for each half, at its sampled reads, which are ordered by place


def attribute(
    runner: Runner, prompts: Prompts, held_out: np.ndarray, seed: int, progress: Progress = QUIET
) -> Attribution:
    samples = [sample_reads(prompts, half, seed) for half in (~held_out, held_out)]
    units = "neurons" if runner.network.units is runner.network.neurons else "features"
    network, (prompt, place) = runner.network, map(np.concatenate, zip(*samples, strict=True))
    reads = with_groups(network.tokenizer, prompts.take(prompt))
    at, wanted = reads.at_place(place), sites(network, "neurons") + sites(network, "heads")
    record = wanted + sites(network, "pattern") + runner.readout.sites()
    with progress.step(f"Ranking {units}", len(prompt)) as advance:
        # Both halves at once, since their prompts begin alike.
        found = gradients(
            runner, reads, at, wanted, Objective.lead(reads, at), record=record, advance=advance
        )

    def half(sample: tuple[np.ndarray, np.ndarray], rows: slice) -> Attribution:
        slopes, seen = ({site: values[rows] for site, values in each.items()} for each in found)
        return _attribute_half(runner, reads.take(rows), *sample, slopes, seen)

    count = len(samples[0][0])
    fitting, held = half(samples[0], slice(count)), half(samples[1], slice(count, None))
    return replace(
        fitting,
        effect=torch.cat([fitting.effect, held.effect]),
        head_effect=torch.cat([fitting.head_effect, held.head_effect]),
        gradients=fitting.gradients + held.gradients,
    )


def sample_reads(prompts: Prompts, half: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """(prompt, place) pairs: every place of a seeded sample of this half, topped up for rare places."""
    order = np.random.default_rng([seed, 1]).permutation(len(prompts))
    chosen = []
    for place in range(prompts.places):
        has_place = prompts.answer_lengths[order] > place
        candidates = order[half[order] & has_place]
        in_sample = np.isin(candidates, order[half[order]][:SAMPLE]).sum()
        # A place so rare that this half lacks it borrows from the other; it is too rare to be labelled.
        chosen.append(candidates[: max(in_sample, LEAST_PER_PLACE)] if len(candidates) else order[has_place])
    return np.concatenate(chosen), np.repeat(np.arange(prompts.places), [len(some) for some in chosen])


def _attribute_half(
    runner: Runner,
    reads: Prompts,
    prompt: np.ndarray,
    place: np.ndarray,
    slopes: Activations,
    seen: Activations,
) -> Attribution:
    """From these reads alone, so its axis of halves has length 1."""
    network, readout, at = runner.network, runner.readout, reads.at_place(place)
    neurons, heads, patterns = sites(network, "neurons"), sites(network, "heads"), sites(network, "pattern")

    def place_means(values: Tensor) -> Tensor:
        """From [reads, ...] to [places, ...]"""
        return torch.stack([part.float().mean(0) for part in values.split(np.bincount(place).tolist())])

    def by_layer(layers: Iterable[Tensor]) -> Tensor:
        return torch.stack([place_means(values) for values in layers], dim=1)

    def first_order(site: Site) -> Tensor:
        return (seen[site] - place_means(seen[site])[place]).mul_(slopes[site])

    answers = torch.as_tensor(reads.following[at], device=network.device).long()
    tokens, right = answers.unique(return_inverse=True)
    direct, directions = DirectPath(readout, seen), readout.directions(tokens)
    by_head = (first_order(site).unflatten(1, (network.heads, -1)).sum(-1) for site in heads)
    attention = by_layer(seen[site] for site in patterns)
    unshown = np.flatnonzero(~reads.in_group.any((0, 2))).tolist()  # groups that the template lacks
    attention[..., unshown] = torch.nan
    return Attribution(
        centre=by_layer(seen[site] for site in neurons),
        effect=by_layer(first_order(site).abs_() for site in neurons)[None],
        head_effect=by_layer(effect.abs() for effect in by_head)[None],
        head_direct=by_layer(direct.logits(site, directions, right) for site in heads),
        attention=attention,
        gradients=[LeadGradients(prompt, place, torch.stack([slopes[site] for site in neurons], dim=1))],
    )
