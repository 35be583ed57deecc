"""Least squares told in sums: each neuron on its own few rules, all neurons at once.

Neurons and rules enter as what the written tokens leave of them (see `echoes.py`), so there is no constant.
Coefficients always come from the fitting half, and shares of variance from the held-out half.

Shapes: H halves (fitting, held out), N neurons, G groups, W of them by written tokens, K rules a neuron.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from neuroncat.ingest.labels.echoes import Written
from neuroncat.ingest.labels.groups import Sums


class Moments:
    """Each neuron's mean and spread, and the sums of what the written tokens leave, in units of that spread."""

    def __init__(self, written: Written, sums: Sums, resolution: float = 0.0) -> None:
        self.groups = groups = written.groups
        prompts = groups.prompts[:, None]
        totals = sums.groups[:, groups.spans[0]].sum(1, dtype=torch.float64)  # [H, N]
        overall = totals.sum(0) / prompts.sum()
        self.mean = sums.centre + overall
        self.std = (sums.squares.sum(0) / prompts.sum() - overall**2).clamp(min=0).sqrt()
        shift = totals[0] / prompts[0] if prompts[0] else overall
        self.fitting_mean = sums.centre + shift
        spread = ((sums.squares - totals**2 / prompts) / prompts).clamp(min=0).sqrt()
        # A feature that is silent in one half is all offset there, and the sums' rounding would pass for spread.
        noise = (1e-5 * sums.squares / prompts).sqrt()
        self.varies = (spread > noise.maximum(resolution * self.mean.abs()).clamp(min=1e-15)).all(0)
        self.unit = torch.where(self.varies, spread[0], 1.0)
        # The held-out half's squared error, if each prompt were predicted by the fitting mean.
        self.variation = (sums.squares[1] - 2 * shift * totals[1] + shift**2 * prompts[1]) / self.unit**2

        self.sums = (sums.groups / self.unit.float()).mT.contiguous()  # [H, N, G]
        self.sums.addcmul_((shift / self.unit).float()[:, None], groups.counts[:, None], value=-1)
        self.written = self.sums[..., written.span].clone()  # [H, N, W]
        self.effects = effects = written.effects(self.written)
        self.sums.baddbmm_(effects.expand(2, -1, -1), written.shared_counts, alpha=-1)
        self.written_share = self.share(2 * (effects * self.written[1]).sum(1) - written.squares(effects)[1])
        # The means of many small groups can predict worse than one mean. Undoing that noise must not count as variance.
        self.variation *= (1 - self.written_share).nan_to_num(1.0).clamp(min=1)

    def share(self, gain: Tensor) -> Tensor:
        """A fall in the held-out half's squared error, as a share of its variance. NaN for a constant neuron."""
        return torch.where(self.varies, gain / self.variation, torch.nan)


@dataclass(frozen=True, eq=False)
class Column:
    """One rule for each neuron. Many neurons share a rule, so each distinct one is held once."""

    masks: Tensor  # [distinct, G]: a prompt's value is the sum of its groups' entries
    sums: Tensor  # [H, distinct, G]: of those values, over each group
    written: Tensor  # [H, distinct, W]: the sums of the whole rule, less only its mean
    share: Tensor  # [distinct]: of the fitting prompts, that it holds on
    which: Tensor  # [N]

    @classmethod
    def of(cls, written: Written, masks: Tensor, overlaps: Tensor, which: Tensor) -> Self:
        """From rules as rows of 0s and 1s, and how many of each group's prompts they hold on. It uses both up."""
        share, centred = written.centred(overlaps[..., written.span])
        fitted = written.effects(centred) + share[:, None] * written.everyone
        masks[:, written.span] -= fitted
        return cls(masks, overlaps.sub_(fitted @ written.shared_counts), centred, share, which)

    def take(self, kept: Tensor) -> Self:
        return type(self)(self.masks, self.sums, self.written, self.share, self.which[kept])


@dataclass(frozen=True, eq=False)
class Regression:
    moments: Moments
    neurons: Tensor  # [N], indices into the moments
    columns: list[Column]
    gram: Tensor  # [H, N, K, K]: the products of two columns, summed over prompts
    totals: Tensor  # [H, N, K]: the same for a column and the neuron

    @classmethod
    def empty(cls, moments: Moments) -> Self:
        """Of the neurons that vary."""
        neurons = moments.varies.nonzero()[:, 0]
        totals = moments.unit.new_zeros(2, len(neurons), 0)
        return cls(moments, neurons, [], totals.new_zeros(*totals.shape, 0), totals)

    def take(self, kept: Tensor) -> Self:
        columns = [column.take(kept) for column in self.columns]
        return type(self)(self.moments, self.neurons[kept], columns, self.gram[:, kept], self.totals[:, kept])

    def extended(self, new: Column) -> Self:
        masks = new.masks.index_select(0, new.which)  # [N, G]
        shared = [column.sums.index_select(1, column.which).mul_(masks).sum(2) for column in self.columns]
        cross = torch.stack([*shared, (new.sums * new.masks).sum(2)[:, new.which]], dim=2).double()
        gram = torch.cat([torch.cat([self.gram, cross[..., :-1, None]], dim=3), cross[:, :, None]], dim=2)
        products = self.moments.sums.index_select(1, self.neurons).mul_(masks)
        totals = torch.cat([self.totals, products.sum(2, keepdim=True).double()], dim=2)
        return type(self)(self.moments, self.neurons, [*self.columns, new], gram, totals)

    def only_last(self) -> Self:
        return type(self)(
            self.moments, self.neurons, self.columns[-1:], self.gram[..., -1:, -1:], self.totals[..., -1:]
        )

    def coefficients(self) -> Tensor:
        return torch.linalg.solve(self.gram[0], self.totals[0, ..., None])[..., 0]

    def residual(self) -> Tensor:
        """[N, G]: the fitting half's group sums of what the columns leave unexplained."""
        residual = self.moments.sums[0].index_select(0, self.neurons)
        for theta, column in zip(self.coefficients().float().T, self.columns, strict=True):
            residual.addcmul_(theta[:, None], column.sums[0].index_select(0, column.which), value=-1)
        return residual

    def evidence(self, groups: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For the last column, signed as fitted, on the held-out half.

        The sums over these groups of what the earlier columns leave of the neuron, and of the column; then the product
        of those two, and the column's square, each summed over prompts.
        """
        theta, sums = self.coefficients(), [each.sums[1][:, groups][each.which] for each in self.columns]
        left = self.moments.sums[1][:, groups][self.neurons].double()
        for coefficient, earlier in zip(theta.T, sums[:-1], strict=False):
            left -= coefficient[:, None] * earlier
        score, sign = (
            self.totals[1, :, -1] - (theta * self.gram[1, :, -1])[:, :-1].sum(1),
            theta[:, -1].sign(),
        )
        return left, sign[:, None] * sums[-1], sign * score, self.gram[1, :, -1, -1]

    def written_residual(self) -> Tensor:
        """[H, N, W]: the neuron's sums by written tokens, less the part that its rules account for."""
        residual = self.moments.written.index_select(1, self.neurons)
        for theta, column in zip(self.coefficients().float().T, self.columns, strict=True):
            residual.addcmul_(theta[:, None], column.written.index_select(1, column.which), value=-1)
        return residual

    def explained(self) -> Tensor:
        theta = self.coefficients()
        fitted = (theta[:, :, None] * self.gram[1] * theta[:, None]).sum((1, 2))
        return (2 * (theta * self.totals[1]).sum(1) - fitted) / self.moments.variation[self.neurons]
