"""The control: the same fit on activations that are shuffled across prompts.

One shuffle shows what chance can reach and raises the thresholds above it. A second, independent one
measures how many labels get through all the same.

On sampled axes, shuffled prompts are too easy a test: a neuron that gives each operand value an arbitrary level is far
more likely to fit a rule by luck. So there, most of the control's neurons keep a real neuron's levels, dealt to the
values at random.
"""

import torch
from torch import Tensor

from neuroncat.ingest.labels.fitting import Fitter
from neuroncat.ingest.labels.groups import Groups, Sums, neurons_at_once

SHUFFLES = 1000
LARGE_GRID = 100_000  # prompts; beyond this chance reaches nothing, and the shuffles thin out to a fifth
CHANCE_QUANTILE = 0.995
LEAST_PER_HALF = 30


def drawn_neurons(prompts: int) -> int:
    """How many random neurons keep a grid for the control, beside the top ones."""
    return min(512, max(16, 2**24 // prompts))


def can_label(fitter: Fitter) -> bool:
    return bool(fitter.groups.prompts.min() >= LEAST_PER_HALF)


def calibrate(fitter: Fitter, grids: Tensor, seed: int, neurons: Tensor | None = None) -> float:
    """Set the fitter's chance level from grids [prompts, neurons], or from some; return the false-label rate."""
    neurons = torch.arange(grids.shape[1], device=grids.device) if neurons is None else neurons
    varying = neurons[(grids.amax(0) > grids.amin(0))[neurons]]
    if not len(varying):
        return 0.0
    generator = torch.Generator().manual_seed(seed)
    reached = fitter.fit(_shuffled(fitter, grids, varying, generator), primary_only=True).first_try
    fitter.chance = max(0.0, float(reached.nan_to_num(0.0).quantile(CHANCE_QUANTILE)))
    false_labels = fitter.fit(_shuffled(fitter, grids, varying, generator), primary_only=True).rule[:, 0] >= 0
    return float(false_labels.double().mean())


def _shuffled(fitter: Fitter, grids: Tensor, neurons: Tensor, generator: torch.Generator) -> Sums:
    prompts, parts = len(grids), []
    count = int(SHUFFLES * min(1, max(0.2, LARGE_GRID / prompts)))
    chosen = neurons[torch.randperm(max(count, len(neurons)), generator=generator)[:count] % len(neurons)]
    for some in chosen.sort().values.split(min(50, neurons_at_once(prompts, grids.device))):
        # Shuffle the prompts once, then rotate that order by a different offset for each neuron.
        order = torch.randperm(prompts, generator=generator).to(grids.device)
        turns = torch.randint(prompts, (len(some),), generator=generator).tolist()
        own = grids.index_select(1, some).T
        turned = torch.stack([values.roll(turn) for values, turn in zip(own, turns, strict=True)], dim=1)
        shuffled = turned.index_select(0, order)
        if fitter.groups.sampled:
            shuffled = _by_value(fitter.groups, own.T, shuffled, generator)
        parts.append(fitter.groups.sums(shuffled))
    return Sums.cat(parts)


def _by_value(groups: Groups, grids: Tensor, shuffled: Tensor, generator: torch.Generator) -> Tensor:
    """[prompts, neurons]. Each is at random one of: f(a), g(b), f(a) + g(b), f(a) * g(b), or its shuffled prompts."""
    sums, counts, dealt = groups.sums(grids), groups.counts.sum(0), []
    for span in groups.sampled:
        present = counts[span] > 0
        levels = (sums.groups[:, span].sum(0) / counts[span, None])[present] + sums.centre
        order = torch.rand(levels.shape, generator=generator).argsort(0).to(groups.device)
        value = (
            torch.as_tensor(groups.index[:, groups.spans.index(span)], device=groups.device).long()
            - span.start
        )
        dealt.append(levels.gather(0, order)[present.cumsum(0)[value] - 1])
    each = torch.stack(dealt)
    kinds = torch.stack([*each, each.sum(0), each[:2].prod(0), shuffled.float()])
    kind = torch.randint(len(kinds), (1, 1, grids.shape[1]), generator=generator).to(groups.device)
    return kinds.gather(0, kind.expand(1, *grids.shape))[0]
