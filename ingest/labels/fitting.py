"""Choosing each neuron's labels from its group sums, for all neurons at once.

A neuron is modelled as a constant plus a coefficient for each label that holds. In each turn:

1. One matrix product of every rule with the residual's group sums finds each block's best rule.
2. Those few are scored exactly, given the earlier labels, and the best is taken; simpler rules get a head start.
3. The held-out half accepts it or ends the neuron's list. It never chooses, and never sets a coefficient.
"""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from torch import Tensor

from neuroncat.ingest.labels.groups import Grouping, Groups, Sums
from neuroncat.ingest.labels.regression import Moments, Regression
from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.labels.screening import Screen

MOST_LABELS = 4
PRIMARY_SHARE = 0.10
FURTHER_SHARE = 0.02
NARROW_COVERAGE, NARROW_PROMPTS = 0.05, 20
NEAR_COPY = 0.8  # two rules whose masks correlate this well say the same thing
MOST_FORCED_TOKENS = 1000


@dataclass(frozen=True, eq=False)
class Labels:
    """[neurons, turns], with rule -1 after a neuron's last label; or [neurons]. schema.sql explains the fields."""

    rule: Tensor
    polarity: Tensor
    alone: Tensor
    added: Tensor
    beyond_forced_token: Tensor
    coefficient: Tensor
    baseline: Tensor  # [neurons]
    explained: Tensor  # [neurons], NaN without labels
    first_try: Tensor  # [neurons]: what the first rule explained, accepted or not

    @classmethod
    def empty(cls, neurons: int, turns: int, device: torch.device) -> Self:
        whole = (torch.full((neurons, turns), -1, device=device) for _ in range(2))
        by_turn = (torch.full((neurons, turns), torch.nan, device=device) for _ in range(4))
        return cls(*whole, *by_turn, *(torch.full((neurons,), torch.nan, device=device) for _ in range(3)))

    @classmethod
    def cat(cls, parts: list[Self]) -> Self:
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def overwrite(self, neurons: Tensor, other: Self) -> None:
        for field in fields(self):
            getattr(self, field.name)[neurons] = getattr(other, field.name)


def place_groups(
    book: Rulebook,
    having: np.ndarray,
    held_out: np.ndarray,
    forced: np.ndarray,
    fine: bool,
    device: torch.device,
) -> Groups:
    """The book's groupings on the prompts that have a place, then one by the token before the place."""
    groupings = book.groupings if fine else book.groupings[: book.coarse]
    tokens, counts = np.unique(forced, return_counts=True)
    common = tokens[np.argsort(-counts, kind="stable")[:MOST_FORCED_TOKENS]]
    by_token = Grouping.by(np.where(np.isin(forced, common), forced, -1))
    codes = [*(grouping.codes[having] for grouping in groupings), by_token.codes]
    return Groups(codes, [*map(len, groupings), len(by_token)], held_out[having], device)


class Fitter:
    def __init__(self, book: Rulebook, groups: Groups, fine: bool, variable: str | None = None) -> None:
        """With `variable`, only the rules that read it alone."""
        self.groups = groups
        self.chance = 0.0  # what shuffled neurons reach; the thresholds stay well above it
        blocks = (
            block for block in book.blocks if (fine or not block.fine) and variable in (None, block.variable)
        )
        self.screens = [screen for block in blocks if len((screen := Screen(book, block, groups)).rules)]

    def fit(self, sums: Sums, resolution: float = 0.0, turns: int = MOST_LABELS) -> Labels:
        """A neuron that varies by less than `resolution` of its size is constant, and gets no label."""
        step = 2560 if self.groups.device.type == "cpu" else 16_384
        parts = (sums.take(slice(first, first + step)) for first in range(0, len(sums.centre), step))
        return Labels.cat([self.fit_moments(Moments(self.groups, part, resolution), turns) for part in parts])

    def fit_moments(self, moments: Moments, turns: int = MOST_LABELS) -> Labels:
        labels = Labels.empty(len(moments.unit), turns, self.groups.device)
        model = Regression.constant(moments)
        for turn in range(turns):
            if not len(model.neurons) or not self.screens:
                break
            model, rule = self._extend(model)
            joint, alone = model.explained(), model.only_last().explained()
            added = joint - labels.explained[model.neurons].nan_to_num(0.0)
            if not turn:
                labels.first_try[model.neurons] = joint.float()
            kept = torch.minimum(added, alone) >= self._threshold(model, turn)
            model = model.take(kept)
            at = model.neurons
            coefficients = model.coefficients() * moments.unit[at, None]
            labels.rule[at, turn] = rule[kept]
            labels.polarity[at, turn] = coefficients[:, -1].sign().long()
            labels.alone[at, turn] = alone[kept].float()
            labels.added[at, turn] = added[kept].float()
            labels.beyond_forced_token[at, turn] = model.last_beyond(self.groups.spans[-1]).float()
            labels.coefficient[at, : turn + 1] = coefficients[:, 1:].float()
            labels.baseline[at] = (coefficients[:, 0] + moments.centre[at]).float()
            labels.explained[at] = joint[kept].float()
        return labels

    def _extend(self, model: Regression) -> tuple[Regression, Tensor]:
        """The neurons that have a next rule, each with its best one added; and that rule."""
        residual = model.residual()
        picks = torch.stack([screen.strongest(residual[:, screen.span]) for screen in self.screens])
        gain, winner = self._gains(model, residual, picks).max(0)
        has_one = gain > 0
        model, winner, pick = model.take(has_one), winner[has_one], picks.gather(0, winner[None])[0][has_one]

        stride = max(len(screen.rules) for screen in self.screens)
        distinct, which = (winner * stride + pick).unique(return_inverse=True)
        masks = residual.new_zeros(len(distinct), self.groups.size)
        overlaps, rules = residual.new_empty(2, *masks.shape), torch.empty_like(distinct)
        edges = torch.searchsorted(
            distinct, stride * torch.arange(len(self.screens) + 1, device=distinct.device)
        ).tolist()
        for screen, own in zip(self.screens, map(slice, edges, edges[1:]), strict=False):
            rows = screen.masks[distinct[own] % stride]
            masks[own, screen.span], rules[own] = rows, screen.rules[distinct[own] % stride]
            overlaps[:, own] = rows @ self.groups.shared_counts[:, screen.span]
        return model.extended(masks, overlaps, which), rules[which]

    def _gains(self, model: Regression, residual: Tensor, picks: Tensor) -> Tensor:
        """[screens, neurons]: how much each pick would lower the fitting half's error; 0 if it is not allowed."""
        pulls, crosses, favours = [], [], []
        for screen, pick in zip(self.screens, picks, strict=True):
            rows = screen.masks.index_select(0, pick)
            shared = (
                column.overlaps[0][:, screen.span].index_select(0, column.which).mul_(rows).sum(1)
                for column in model.columns
            )
            crosses.append(torch.stack([screen.sizes[pick], *shared], dim=1))
            pulls.append(rows.mul_(residual[:, screen.span]).sum(1))
            favours.append(screen.favour[pick])
        # Each is [N, screens, ...].
        pull, cross, favour = (torch.stack(each, dim=1).double() for each in (pulls, crosses, favours))
        gram, size = model.gram[0], cross[..., 0]
        total, sizes = gram[:, :1, :1], gram[:, :1, 1:]
        novelty = size - (cross @ torch.linalg.inv(gram) * cross).sum(2)
        covariance = cross[..., 1:] - cross[..., :1] * sizes / total
        likeness = (
            covariance / (cross[..., :1] * (1 - cross[..., :1] / total) * sizes * (1 - sizes / total)).sqrt()
        )
        # A label must be true by itself: the neuron is higher, or lower, where it holds.
        swing = pull + (covariance * model.coefficients()[:, None, 1:]).sum(2)
        allowed = (novelty > 0.5) & (swing * pull > 0) & (likeness.abs() < NEAR_COPY).all(2)
        return torch.where(allowed, pull.square() / novelty * favour, 0.0).T

    def _threshold(self, model: Regression, turn: int) -> Tensor | float:
        if turn:
            return max(FURTHER_SHARE, 1.5 * self.chance)
        sizes, total = model.gram[:, :, 0, -1], self.groups.prompts[:, None]
        narrow = (sizes >= NARROW_PROMPTS).all(0) & (sizes.sum(0) <= NARROW_COVERAGE * total.sum())
        usual = max(PRIMARY_SHARE, 1.5 * self.chance)
        return torch.where(narrow, min(usual, max(FURTHER_SHARE, 4 * self.chance)), usual)
