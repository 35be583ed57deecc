"""Choosing each neuron's labels from its group sums, for all neurons at once.

A neuron is modelled as its mean for the tokens already written, plus a coefficient for each label that holds.
In each turn:

1. One matrix product of every rule with the residual's group sums finds each block's best rule.
2. Those few are scored exactly, given the earlier labels, and the best is taken; simpler rules get a head start.
3. The held-out half accepts it or ends the neuron's list. It never chooses, and never sets a coefficient.
   On sampled axes, it must also hold over enough operand values (see `unseen_values.py`).

An echo, if the neuron has one, comes after the others and takes no turn from them.
"""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from torch import Tensor

from neuroncat.catalog.heuristics.labels import ADDS_NOTHING
from neuroncat.ingest.labels.echoes import Echoes, Written, written_groupings
from neuroncat.ingest.labels.groups import Groups, Sums
from neuroncat.ingest.labels.regression import Column, Moments, Regression
from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.labels.screening import Screen
from neuroncat.ingest.labels.unseen_values import UnseenValues
from neuroncat.ingest.model.threads import map_pieces

MOST_LABELS = 4
PRIMARY_SHARE = 0.10
FURTHER_SHARE = 0.02
NARROW_COVERAGE, NARROW_PROMPTS = 0.05, 20
NEAR_COPY = 0.8  # two rules whose masks correlate this well say the same thing
FLOAT32_NOISE = 1e-5  # how far rounding alone moves a constant activation, relative to its size


@dataclass(frozen=True, eq=False)
class FittedLabels:
    """[neurons, turns], with rule -1 after a neuron's last label; or [neurons]. schema.sql explains the fields."""

    rule: Tensor
    is_echo: Tensor
    alone: Tensor
    added: Tensor
    coefficient: Tensor
    share: Tensor  # of the fitting prompts, that the rule holds on
    explained: Tensor  # [neurons], NaN without a label that is no echo
    first_try: Tensor  # [neurons]: what the first rule explained, accepted or not; 0 if by a few values' luck

    @classmethod
    def empty(cls, neurons: int, turns: int, device: torch.device) -> Self:
        rule = torch.full((neurons, turns), -1, device=device)
        by_turn = (torch.full((neurons, turns), torch.nan, device=device) for _ in range(4))
        return cls(
            rule, rule >= 0, *by_turn, *(torch.full((neurons,), torch.nan, device=device) for _ in range(2))
        )

    @classmethod
    def cat(cls, parts: list[Self]) -> Self:
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def take(self, neurons: Tensor) -> Self:
        return type(self)(*(getattr(self, field.name)[neurons] for field in fields(self)))

    @property
    def polarity(self) -> Tensor:
        return torch.where(self.coefficient > 0, 1, -1)

    def overwrite(self, neurons: Tensor, other: Self) -> None:
        for field in fields(self):
            getattr(self, field.name)[neurons] = getattr(other, field.name)


def resolution_of(dtype: torch.dtype) -> float:
    """A neuron that varies by less than this share of its size is constant."""
    return max(FLOAT32_NOISE, torch.finfo(dtype).eps / 2)


def place_groups(
    book: Rulebook,
    having: np.ndarray,
    held_out: np.ndarray,
    written: np.ndarray,
    fine: bool,
    device: torch.device,
) -> Groups:
    """The book's groupings on the prompts that have a place, then those by the tokens written before it."""
    groupings, by_written = (
        book.groupings if fine else book.groupings[: book.coarse],
        written_groupings(written, held_out[having] if book.sampled else None),
    )
    codes = [
        *(grouping.codes[having] for grouping in groupings),
        *(grouping.codes for grouping in by_written),
    ]
    sizes = [*map(len, groupings + by_written)]
    return Groups(codes, sizes, held_out[having], device, len(by_written), book.sampled)


class Fitter:
    def __init__(self, book: Rulebook, written: Written, fine: bool, variable: str | None = None) -> None:
        """With `variable`, only the rules that read it alone."""
        self.written, self.groups = written, written.groups
        self.chance = 0.0  # what shuffled neurons reach; the thresholds stay well above it
        self.unseen = UnseenValues(self.groups) if self.groups.sampled else None
        screens = [
            Screen(book, block, written)
            for block in book.blocks
            if (fine or not block.fine) and variable in (None, block.variable)
        ]
        self.screens = [screen for screen in screens if len(screen.rules)]
        echoes = [screen.echoes for screen in screens if len(screen.echoes.rules)]
        self.echoes = Echoes(*map(torch.cat, zip(*echoes, strict=True))) if echoes else None

    def fit(self, sums: Sums, resolution: float = 0.0, primary_only: bool = False) -> FittedLabels:
        """A neuron that varies by less than `resolution` of its size is constant, and gets no label."""
        device = self.groups.device
        step = 1280 if device.type == "cpu" else 16_384

        def fit_part(first: int) -> FittedLabels:
            part = sums.take(slice(first, first + step))
            return self.fit_moments(Moments(self.written, part, resolution), primary_only)

        return FittedLabels.cat(map_pieces(fit_part, range(0, len(sums.centre), step), device))

    def fit_moments(self, moments: Moments, primary_only: bool = False) -> FittedLabels:
        turns = 1 if primary_only else MOST_LABELS
        labels = FittedLabels.empty(len(moments.unit), turns + 1, self.groups.device)
        model, echoed = Regression.empty(moments), moments.written.clone()
        for turn in range(turns):
            if not len(model.neurons) or not self.screens:
                break
            model, rule = self._extend(model)
            joint, alone = model.explained(), model.only_last().explained()
            if self.unseen:
                evidence = model.evidence(self.unseen.values)
                joint = joint * self.unseen.confirm(*evidence, moments.variation[model.neurons])
            added = joint - labels.explained[model.neurons].nan_to_num(0.0)
            if not turn:
                labels.first_try[model.neurons] = joint.float()
            kept = torch.minimum(added, alone) >= self._threshold(model, turn)
            model = model.take(kept)
            at, newest = model.neurons, model.columns[-1]
            labels.rule[at, turn] = rule[kept]
            labels.alone[at, turn] = alone[kept].float()
            labels.added[at, turn] = added[kept].float()
            labels.share[at, turn] = newest.share[newest.which]
            labels.coefficient[at, : turn + 1] = (model.coefficients() * moments.unit[at, None]).float()
            labels.explained[at] = joint[kept].float()
            echoed[:, at] = model.written_residual()
        if self.echoes and not primary_only:
            self._add_echoes(self.echoes, labels, moments, echoed)
        return labels

    def _add_echoes(self, echoes: Echoes, labels: FittedLabels, moments: Moments, sums: Tensor) -> None:
        pick, coefficient, gain = echoes.best(self.written, sums)
        explained = moments.share(gain).float()
        if self.unseen:
            explained *= self._confirm_echoes(
                self.unseen, coefficient.sign()[:, None] * echoes.effects[pick], moments
            )
        neurons = (explained >= max(PRIMARY_SHARE, 1.5 * self.chance)).nonzero()[:, 0]
        at = neurons, (labels.rule[neurons] >= 0).sum(1)
        labels.rule[at], labels.share[at] = echoes.rules[pick[neurons]], echoes.share[pick[neurons]]
        labels.alone[at] = labels.added[at] = explained[neurons]
        labels.coefficient[at] = (coefficient * moments.unit).float()[neurons]
        labels.is_echo[at] = True

    def _confirm_echoes(self, unseen: UnseenValues, effects: Tensor, moments: Moments) -> Tensor:
        """From each neuron's echo, signed as fitted, as effects of the written tokens."""
        by_value = unseen.shared_counts[self.written.span]
        neuron = moments.sums[1][:, unseen.values] + moments.effects @ by_value
        score, squares = (moments.written[1] * effects).sum(1), self.written.squares(effects)[1]
        return unseen.confirm(neuron, effects @ by_value, score, squares, moments.variation)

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
        for screen, won in zip(self.screens, map(slice, edges, edges[1:]), strict=False):
            rows = screen.masks[distinct[won] % stride]
            masks[won, screen.span], rules[won] = rows, screen.rules[distinct[won] % stride]
            overlaps[:, won] = rows @ self.groups.shared_counts[:, screen.span]
        return model.extended(Column.of(self.written, masks, overlaps, which)), rules[which]

    def _gains(self, model: Regression, residual: Tensor, picks: Tensor) -> Tensor:
        """[screens, neurons]: how much each pick would lower the fitting half's error; 0 if it is not allowed."""
        pulls, crosses, favours = [], [], []
        for screen, pick in zip(self.screens, picks, strict=True):
            rows = screen.masks.index_select(0, pick)
            shared = (
                column.sums[0][:, screen.span].index_select(0, column.which).mul_(rows).sum(1)
                for column in model.columns
            )
            crosses.append(torch.stack([screen.squares[pick], *shared], dim=1))
            pulls.append(rows.mul_(residual[:, screen.span]).sum(1))
            favours.append(screen.favour[pick])
        # Each is [N, screens, ...].
        pull, products, favour = (torch.stack(each, dim=1).double() for each in (pulls, crosses, favours))
        gram, squares, cross = model.gram[0], products[..., 0], products[..., 1:]
        novelty = squares - (cross @ torch.linalg.inv(gram) * cross).sum(2)
        correlation = cross / (squares[..., None] * gram.diagonal(dim1=1, dim2=2)[:, None]).sqrt()
        # A label must be true by itself: the neuron is higher, or lower, where it holds.
        swing = pull + (cross * model.coefficients()[:, None]).sum(2)
        allowed = (novelty > 0.5) & (swing * pull > 0) & (correlation.abs() < NEAR_COPY).all(2)
        return torch.where(allowed, pull.square() / novelty * favour, 0.0).T

    def _threshold(self, model: Regression, turn: int) -> Tensor:
        """The shares are of the variance that the written tokens leave, so that a large echo hides no rule."""
        needed = torch.full_like(
            model.totals[0, :, 0], max(FURTHER_SHARE if turn else PRIMARY_SHARE, 1.5 * self.chance)
        )
        if not turn:
            [column] = model.columns
            share = column.share[column.which]
            narrow = (share <= NARROW_COVERAGE) & (share * self.groups.prompts.min() >= NARROW_PROMPTS)
            needed = torch.where(narrow, needed.clamp(max=max(FURTHER_SHARE, 4 * self.chance)), needed)
        left = (1 - model.moments.written_share[model.neurons]).clamp(max=1)
        return (needed * left).clamp(min=ADDS_NOTHING)
