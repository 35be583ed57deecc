"""Keeping the answer tokens already written out of the labels.

Prompts are grouped by what has been written, and each group's mean is taken out of every neuron and every
rule. Labels are fitted to what is left, so they compare only prompts that have the same written tokens. Last,
the one rule that best describes the means themselves is kept as the neuron's echo.

Shapes: H halves (fitting, held out), N neurons, W groups by written tokens.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroncat.ingest.labels.groups import Grouping, Groups

MOST_GROUPS = 1000
LEAST_PER_GROUP = 8  # prompts, on average
LEAST_KNOWN = 0.9  # of the held-out prompts, must be in a group that has fitting ones


def written_groupings(written: np.ndarray, unseen: np.ndarray | None = None) -> list[Grouping]:
    """From the tokens before a place, [prompts, positions], aligned on the right and -1 where there is none.

    One group for each distinct text, if there are few enough. Long answers have too many, and get several
    groupings whose effects add: by how the text begins, by how it ends, and by each token. All know its length.

    `unseen` marks held-out prompts that have sampled values of their own. A text that copies an operand then tells the
    fitting values apart, last digit and all, and says nothing of the others. Such a grouping is passed over too.
    """

    def suits(grouping: Grouping, most: int) -> bool:
        known = np.ones(1) if unseen is None else np.isin(grouping.codes[unseen], grouping.codes[~unseen])
        return len(grouping) <= most and known.sum() >= LEAST_KNOWN * len(known)

    most, lengths = min(MOST_GROUPS, len(written) // LEAST_PER_GROUP), (written >= 0).sum(1)
    if suits(whole := Grouping.by(lengths, *written.T), most) or written.shape[1] < 2:
        return [whole.commonest(MOST_GROUPS)]
    width = written.shape[1]
    from_left = np.take_along_axis(written, (np.arange(width) - lengths[:, None]) % width, axis=1)
    groupings = [Grouping.by(lengths, column).commonest(MOST_GROUPS) for column in written.T]
    for columns in (from_left.T, written.T[::-1]):
        stretches = (Grouping.by(lengths, *columns[:count]) for count in range(2, width))
        groupings += [grouping for grouping in stretches if suits(grouping, most // 2)][-1:]
    return groupings


class Written:
    """Least squares on the groups by written tokens. With `ignored`, on a constant alone."""

    def __init__(self, groups: Groups, ignored: bool = False) -> None:
        self.groups, self.span = groups, groups.written
        self.counts = groups.counts[:, self.span]  # [H, W]
        self.shared_counts = groups.shared_counts[:, self.span]  # [H, W, groups]
        self.everyone = torch.zeros_like(self.counts[0])  # the first grouping, which covers each prompt once
        self.everyone[: groups.first_written] = 1
        gram = self.shared_counts[0, :, self.span].double()
        self._inverse = (0 * gram if ignored else torch.linalg.pinv(gram, rtol=1e-10, hermitian=True)).float()

    def centred(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """From sums [H, rows, W]: each row's mean on the fitting half, and the sums of its deviations from that."""
        mean = sums[0] @ self.everyone / self.groups.prompts[0].float()
        return mean, sums - mean[:, None] * self.counts[: len(sums), None]

    def effects(self, centred: Tensor) -> Tensor:
        """[rows, W]: what each group adds to the mean, on the fitting half. A group with no prompt there adds 0."""
        return centred[0] @ self._inverse

    def squares(self, effects: Tensor) -> Tensor:
        """[H, rows]: the sum, over prompts, of the square of the effects."""
        return (effects @ self.shared_counts[..., self.span] * effects).sum(2)


class Echoes(NamedTuple):
    """Rules that the written tokens settle. Each is a row of effects, as `Written.effects` gives them."""

    rules: Tensor
    effects: Tensor  # [rules, W]
    share: Tensor  # of the fitting prompts, that it holds on
    favour: Tensor

    def best(self, written: Written, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From sums [H, N, W]: each neuron's best echo, its coefficient, and the held-out squared error that it saves."""
        squares = written.squares(self.effects)
        pick = (sums[0] @ self.effects.T).square_().mul_(self.favour / squares[0]).argmax(1)
        fitting, held_out = (sums * self.effects[pick]).sum(2)
        coefficient = fitting / squares[0, pick]
        return pick, coefficient, 2 * coefficient * held_out - coefficient**2 * squares[1, pick]
