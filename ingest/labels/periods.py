"""Each neuron's strongest period in a, b and the result, from the same group sums as its labels.

One bump or step also correlates with some sinusoid. So the prompts are cut into thirds by the variable's
value, and a wave counts only if each third spans a whole period and shows that wave by itself.
Waves are fitted to what the written tokens leave, or a neuron that reads the tens digit would have period 20.

A task's modulus m adds the periods m / k. The longest of those cannot repeat in each third. Such a wave counts if it
is most of all that the variable explains, which a ramp or a narrow bump is not.
"""

from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from neuroncat.catalog.heuristics.vocabulary import PLAIN_VARIABLES, frequencies, wave_cycles
from neuroncat.catalog.tasks.task import Problems
from neuroncat.ingest.labels.fitting import PRIMARY_SHARE
from neuroncat.ingest.labels.groups import Groups
from neuroncat.ingest.labels.regression import Moments
from neuroncat.ingest.labels.rules import PERIOD_MODULI, Rulebook
from neuroncat.ingest.labels.unseen_values import UnseenValues

PERIODS = [*map(Fraction, (*range(2, 12), 13, 15, 20, 25, 50, 100)), Fraction(5, 2), Fraction(10, 3)]
NEAR_EQUAL = 0.6
LEAST_AMPLITUDE = 1 / 3  # of the whole wave's amplitude, in each third
LEAST_OF_VARIABLE = (
    0.75  # of what the variable explains, for a wave that does not repeat. A ramp has about 0.6
)


def sinusoids_of(book: Rulebook, groups: Groups, problems: Problems) -> dict[str, "Sinusoids"]:
    """For a, b and the result, on the problems of one place."""
    return {variable: Sinusoids(book, groups, variable, problems[variable]) for variable in PLAIN_VARIABLES}


class Sinusoids:
    """A constant, a cosine and a sine in each third, for each period that fits the variable at one place."""

    def __init__(self, book: Rulebook, groups: Groups, variable: str, values: np.ndarray) -> None:
        cuts = book.thirds(variable, values)
        room = np.diff([values.min(), *cuts, values.max() + 1]).min()
        task, cycles = book.problems.task, wave_cycles(book.problems.task, book.problems[variable])
        common = [period for period in PERIODS if period <= room and not task.words(variable)]
        own_periods = (Fraction(cycle, frequency) for cycle in cycles for frequency in frequencies(cycle))
        periods = [
            *dict.fromkeys(common + [period for period in own_periods if period <= np.ptp(values) + 1])
        ]
        self._too_long: dict[int, slice] = {}  # for each period that cannot repeat, its grouping's groups
        columns = np.zeros((groups.size, len(periods), 3, 3))
        for at, period in enumerate(periods):
            modulus = min(modulus for modulus in (*PERIOD_MODULI, *cycles) if modulus % period.numerator == 0)
            grouping = book.wave_groupings[variable, modulus]
            if period > room:
                self._too_long[at] = groups.spans[grouping]
            examples = book.problems[variable][book.groupings[grouping].examples]
            angle = 2 * np.pi * (examples % period.numerator) / float(period)
            own = (
                np.arange(groups.size)[groups.spans[grouping]],
                at,
                np.searchsorted(cuts, examples, side="right"),
            )
            columns[own] = np.stack([np.ones_like(angle), np.cos(angle), np.sin(angle)], axis=1)
        exact = torch.as_tensor(columns, device=groups.device)
        self.periods = exact.new_tensor([float(period) for period in periods])
        self.used = exact.flatten(1).any(1).nonzero()[:, 0]
        self.columns = exact[self.used].flatten(1).float()
        self.gram = torch.einsum("hg,gpti,gptj->hptij", groups.counts.double(), exact, exact)
        self.unseen = UnseenValues(groups) if groups.sampled else None

    def strongest(self, moments: Moments) -> Tensor:
        """[(period, phase, held-out share of variance), neurons]; NaN where no wave explains enough.

        Period and phase are chosen on the fitting half.
        """
        if not len(self.periods):
            return self.columns.new_full((3, len(moments.unit)), torch.nan)
        by_third = (moments.sums.index_select(2, self.used) @ self.columns).unflatten(2, (-1, 3, 3))
        sums, gram = by_third.sum(3).double(), self.gram.sum(2)  # [halves, neurons, periods, 3]
        thetas = torch.einsum("npi,pij->npj", sums[0], torch.linalg.pinv(gram[0], rtol=1e-9))  # 2 has no sine
        repeats = self._repeats(thetas.float(), by_third[0])
        gain = (thetas * sums[0]).sum(2) - sums[0, ..., 0] ** 2 / gram[0, :, 0, 0]
        for at, span in self._too_long.items():
            whole = (moments.sums[0, :, span].square() / moments.groups.counts[0, span].clamp(min=1)).sum(1)
            repeats[:, at] = gain[:, at] >= LEAST_OF_VARIABLE * whole
        gain = torch.where(repeats, gain, -1)
        most, strongest = gain.max(1)
        # A comb such as "ends in 6" is as strong at 2.5 and 5 as at 10: its period is the longest of them.
        ratio = self.periods / self.periods[strongest, None]
        fundamental = ((ratio - ratio.round()).abs() < 1e-6) & (gain >= NEAR_EQUAL * most[:, None])
        best = (fundamental * self.periods).argmax(1)
        every = torch.arange(len(best), device=best.device)
        theta, period = thetas[every, best], self.periods[best]
        fitted = (theta[:, :, None] * gram[1, best] * theta[:, None]).sum((1, 2))
        score = (theta * sums[1, every, best]).sum(1)
        share = moments.share(2 * score - fitted)
        phase = (torch.atan2(theta[:, 2], theta[:, 1]) / (2 * np.pi) * period).round(decimals=2) % period
        passes = repeats.any(1) & (share >= PRIMARY_SHARE)
        if self.unseen:
            by_value = (self.columns.T @ self.unseen.shared_counts[self.used]).unflatten(0, (-1, 3, 3)).sum(1)
            wave = (theta[:, :, None] * by_value[best]).sum(1)
            neuron = moments.sums[1][:, self.unseen.values]
            passes &= self.unseen.confirm(neuron, wave, score, fitted, moments.variation)
        return torch.where(passes, torch.stack([period, phase, share]), torch.nan).float()

    def _repeats(self, thetas: Tensor, sums: Tensor) -> Tensor:
        """[neurons, periods]: whether, in every third, the neuron's slope on its wave is large enough."""
        gram = self.gram[0].float()
        means = gram[..., 0, :] / gram[..., :1, 0]  # [periods, thirds, 3]
        covariance = ((sums - sums[..., :1] * means) * thetas[:, :, None]).sum(3)
        spread = torch.einsum("npi,ptij->nptj", thetas, gram - gram[..., :1] * means[..., None, :])
        return (covariance > LEAST_AMPLITUDE * (spread * thetas[:, :, None]).sum(3)).all(2)
