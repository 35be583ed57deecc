"""The columns that labels are stored with, whether an ingest fits them or a family is added later."""

import numpy as np
import torch
from torch import Tensor

from neuroncat.catalog.heuristics.labels import active_inside
from neuroncat.ingest.labels.echoes import Written
from neuroncat.ingest.labels.fitting import FLOAT32_NOISE, FittedLabels, Fitter
from neuroncat.ingest.labels.groups import Groups, Sums, neurons_at_once
from neuroncat.ingest.labels.regression import Moments
from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.model.threads import map_pieces
from neuroncat.ingest.run.outputs import OutputWeights


def label_columns(
    labels: FittedLabels, mean: Tensor, overlap: Tensor, direct_score: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each label's neuron, and its columns of `stored_labels`. `heuristic` holds indices into the rulebook."""
    neuron, turn = at = (labels.rule >= 0).nonzero(as_tuple=True)
    return neuron, {
        "heuristic": labels.rule[at],
        "polarity": labels.polarity[at],
        "explained": labels.alone[at],
        "turn": turn + 1,
        "added": labels.added[at],
        "beyond_forced_token": (labels.alone * ~labels.is_echo)[at],
        "is_echo": labels.is_echo[at],
        "active_inside": active_inside(mean[neuron], labels.coefficient[at], labels.share[at]),
        "baseline": (mean - (labels.coefficient * labels.share).nansum(1))[neuron],
        "coefficient": labels.coefficient[at],
        "overlap": overlap[at],
        "direct_score": direct_score[at],
    }


def primary_columns(labels: FittedLabels) -> tuple[Tensor, dict[str, Tensor]]:
    """The same for the tables that keep one label a neuron."""
    neuron = (labels.rule[:, 0] >= 0).nonzero()[:, 0]
    first = {"heuristic": labels.rule, "polarity": labels.polarity, "explained": labels.alone}
    return neuron, {name: column[neuron, 0] for name, column in first.items()}


def swapped_labels(book: Rulebook, fitter: Fitter, sums: Sums, resolution: float) -> FittedLabels:
    """The primary labels when the two halves swap roles."""
    swapped = Fitter(book, Written(fitter.groups.swapped()), fine=True)
    swapped.chance = fitter.chance
    return swapped.fit(
        Sums(sums.groups.flip(0), sums.squares.flip(0), sums.centre), resolution, primary_only=True
    )


def weight_sums(groups: Groups, outputs: OutputWeights, marked: Tensor, answers: np.ndarray) -> Sums:
    """Each marked neuron's weight on each prompt's answer, summed as if it were an activation."""
    weights, rows = (each.to(groups.device) for each in outputs.on_answers(marked, answers))
    pieces = weights.split(neurons_at_once(len(rows), rows.device), dim=1)
    return Sums.cat(
        map_pieces(lambda some: groups.sums(some.contiguous().index_select(0, rows)), pieces, rows.device)
    )


def direct_scores(book: Rulebook, groups: Groups, labels: FittedLabels, weights: Sums) -> Tensor:
    """On the fitting half, the correlation of each label's swing with the weight on the answer."""
    # A weight belongs to the token being predicted, so it cannot echo the ones before.
    moments = Moments(Written(groups, ignored=True), weights, FLOAT32_NOISE)
    covariance = torch.empty_like(labels.share)
    for turn, rules in enumerate(labels.rule.T):
        rows = torch.as_tensor(book.rows(rules.cpu().numpy())[0], device=groups.device)
        covariance[:, turn] = (rows * moments.sums[0, :, : rows.shape[1]]).sum(1) / groups.prompts[0]
    scores = labels.polarity * covariance / (labels.share * (1 - labels.share)).sqrt()
    return torch.where(moments.varies[:, None], scores, torch.nan)
