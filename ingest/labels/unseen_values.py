"""On sampled axes: could a label's held-out success be the luck of a few operand values?

Ten thousand prompts hold only some seventy values in each half. A neuron that takes an arbitrary level for each value
thus gives seventy pieces of evidence, and if it is sparse, one lucky value can make a narrow rule explain most of it.

The evidence for a label is its score: the held-out sum of rule times neuron. Least squares splits the neuron into a level
for each value of a, one for each value of b, and a rest. The levels are replaced by their ranks, so that no value counts
for more than another, and the score is compared with its spread if the levels were dealt to the values at random. For a
rule on one operand this is Wilcoxon's test, which assumes nothing about the levels. A rule on both, such as the result's
last digit, draws its score from the rest, where each prompt counts.

Shapes: N neurons, V held-out values of the sampled variables.
"""

import torch
from torch import Tensor

from neuroncat.ingest.labels.groups import Groups

DEVIATIONS = 2.6  # a normal variable passes this 1 time in 200


class UnseenValues:
    def __init__(self, groups: Groups) -> None:
        generator, parts = torch.Generator().manual_seed(0), []
        for span in groups.sampled:
            present = span.start + groups.counts[1, span].nonzero()[:, 0]
            # In a random order, so that equal levels get random ranks.
            parts.append(present[torch.randperm(len(present), generator=generator).to(groups.device)])
        self.values, self._sizes = torch.cat(parts), [len(part) for part in parts]
        self.shared_counts = groups.shared_counts[1][:, self.values]  # [groups, V]
        self._inverse = torch.linalg.pinv(
            self.shared_counts[self.values].double(), rtol=1e-10, hermitian=True
        )
        self._prompts = groups.prompts[1]

    def confirm(
        self, neuron: Tensor, rule: Tensor, score: Tensor, squares: Tensor, variation: Tensor
    ) -> Tensor:
        """[N]: whether the score is beyond luck.

        `neuron` and `rule` are sums by value, [N, V], with the rule signed as it was fitted. `squares` and `variation`
        are the rule's and the neuron's sums of squares. All are over the held-out half.
        """
        levels, rule = neuron.double() @ self._inverse, rule.double()
        score, spread = score - (levels * rule).sum(1), torch.zeros_like(score)
        for own, weights in zip(levels.split(self._sizes, 1), rule.split(self._sizes, 1), strict=True):
            if own.shape[1] > 1 and len(own):
                ranks = own.argsort(dim=1, stable=True).argsort(dim=1).double()
                centred, size = weights - weights.mean(1, keepdim=True), own.std(1)
                score = score + size * (ranks * centred).sum(1) / ranks.std(1)
                # Spreads add, and not variances, since a neuron may give a value the same level on both axes.
                spread = spread + size * centred.norm(dim=1)
        return score > DEVIATIONS * (spread**2 + squares * variation / self._prompts).sqrt()
