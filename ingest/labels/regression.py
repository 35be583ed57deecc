"""Least squares told in sums: each neuron on a constant and its own few rules, all neurons at once.

Shapes: H halves (fitting, held out), N neurons, G groups, K columns (the constant, then the rules).
Coefficients always come from the fitting half, and shares of variance from the held-out half.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from neuroncat.ingest.labels.groups import Groups, Sums


class Moments:
    """Each neuron's mean and spread, and its sums rescaled to a spread of 1."""

    def __init__(self, groups: Groups, sums: Sums, resolution: float = 0.0) -> None:
        prompts = groups.prompts[:, None]
        totals = sums.groups[:, groups.spans[0]].sum(1, dtype=torch.float64)  # [H, N]
        self.mean = sums.centre + totals.sum(0) / prompts.sum()
        self.std = (
            (sums.squares.sum(0) / prompts.sum() - (totals.sum(0) / prompts.sum()) ** 2).clamp(min=0).sqrt()
        )
        self.fitting_mean = sums.centre + totals[0] / prompts[0] if prompts[0] else self.mean
        spread = ((sums.squares - totals**2 / prompts) / prompts).clamp(min=0).sqrt()
        self.varies = (spread > (resolution * self.mean.abs()).clamp(min=1e-15)).all(0)
        self.unit = torch.where(self.varies, spread[0], 1.0)
        self.sums = (sums.groups / self.unit.float()).mT.contiguous()  # [H, N, G]
        self.totals, self.squares = totals / self.unit, sums.squares / self.unit**2
        self.groups, self.centre = groups, sums.centre
        self.variation = self.squares[1] - self.totals[1] ** 2 / groups.prompts[1]  # held-out SST

    def share(self, error: Tensor) -> Tensor:
        """1 - SSE/SST on the held-out half, from the SSE. NaN for a constant neuron."""
        return torch.where(self.varies, 1 - error / self.variation, torch.nan)

    def explained_by(self, span: slice) -> Tensor:
        """Held-out variance that the fitting half's means in one grouping explain."""
        counts, sums = self.groups.counts[:, span].double(), self.sums[..., span].double()
        means = _group_means(sums[0], counts[0])
        return self.share(self.squares[1] - (2 * means * sums[1] - means**2 * counts[1]).sum(1))


@dataclass(frozen=True, eq=False)
class Column:
    """One rule for each neuron. Many neurons share a rule, so each distinct one is held once."""

    overlaps: Tensor  # [H, distinct, G]: how many of each group's prompts the rule holds on
    which: Tensor  # [N]


@dataclass(frozen=True, eq=False)
class Regression:
    moments: Moments
    neurons: Tensor  # [N], indices into the moments
    columns: list[Column]  # without the constant
    gram: Tensor  # [H, N, K, K]: how many prompts two columns hold on
    totals: Tensor  # [H, N, K]: the activation's sum where a column holds

    @classmethod
    def constant(cls, moments: Moments) -> Self:
        """Of the neurons that vary."""
        neurons = moments.varies.nonzero()[:, 0]
        gram = moments.groups.prompts[:, None, None, None].expand(-1, len(neurons), 1, 1)
        return cls(moments, neurons, [], gram, moments.totals[:, neurons, None])

    def take(self, kept: Tensor) -> Self:
        columns = [Column(column.overlaps, column.which[kept]) for column in self.columns]
        return type(self)(self.moments, self.neurons[kept], columns, self.gram[:, kept], self.totals[:, kept])

    def extended(self, masks: Tensor, overlaps: Tensor, which: Tensor) -> Self:
        """With one more rule each: neuron n gets `masks[which[n]]`, a row over all groups."""
        size = (self.moments.groups.counts @ masks.T)[:, which]
        shared = [(column.overlaps @ masks.T)[:, column.which, which] for column in self.columns]
        cross = torch.stack([size, *shared, size], dim=2).double()
        gram = torch.cat([torch.cat([self.gram, cross[..., :-1, None]], dim=3), cross[:, :, None]], dim=2)
        total = (
            self.moments.sums.index_select(1, self.neurons)
            .mul_(masks.index_select(0, which))
            .sum(2, keepdim=True)
        )
        columns = [*self.columns, Column(overlaps, which)]
        return type(self)(
            self.moments, self.neurons, columns, gram, torch.cat([self.totals, total.double()], dim=2)
        )

    def only_last(self) -> Self:
        ends = [0, -1]
        return type(self)(
            self.moments,
            self.neurons,
            self.columns[-1:],
            self.gram[:, :, ends][..., ends],
            self.totals[..., ends],
        )

    def coefficients(self) -> Tensor:
        return torch.linalg.solve(self.gram[0], self.totals[0, ..., None])[..., 0]

    def residual(self) -> Tensor:
        """[N, G]: the fitting half's group sums of what the columns leave unexplained."""
        theta = self.coefficients().float()
        residual = (
            self.moments.sums[0]
            .index_select(0, self.neurons)
            .addcmul_(theta[:, :1], self.moments.groups.counts[0], value=-1)
        )
        for at, column in enumerate(self.columns, start=1):
            residual.addcmul_(theta[:, at, None], column.overlaps[0].index_select(0, column.which), value=-1)
        return residual

    def explained(self) -> Tensor:
        theta = self.coefficients()
        fitted = (theta[:, :, None] * self.gram[1] * theta[:, None]).sum((1, 2))
        error = self.moments.squares[1, self.neurons] - 2 * (theta * self.totals[1]).sum(1) + fitted
        return 1 - error / self.moments.variation[self.neurons]

    def last_beyond(self, span: slice) -> Tensor:
        """The share of variance that the last column adds to the group means of one grouping."""
        counts, last = self.moments.groups.counts[:, None, span].double(), self.columns[-1]
        x, m = self.moments.sums[:, self.neurons, span].double(), last.overlaps[:, last.which, span].double()
        x_mean, m_mean = _group_means(x[0], counts[0]), _group_means(m[0], counts[0])
        xm = self.totals[..., -1] - (x_mean * m + m_mean * x - x_mean * m_mean * counts).sum(2)
        mm = self.gram[..., -1, -1] - (2 * m_mean * m - m_mean**2 * counts).sum(2)
        slope = torch.where(mm[0] > 1e-3, xm[0] / mm[0], 0.0)
        return (2 * slope * xm[1] - slope**2 * mm[1]) / self.moments.variation[self.neurons]


def _group_means(sums: Tensor, counts: Tensor) -> Tensor:
    """A group with no fitting prompts gets the overall mean."""
    return torch.where(counts > 0, sums / counts, sums.sum(-1, keepdim=True) / counts.sum())
