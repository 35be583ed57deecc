"""Prompts paired with counterfactuals: prompts like them that have another answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from neuroncat.catalog.tasks.pairs import TextPair
from neuroncat.ingest.model.packing import PAD
from neuroncat.ingest.prompts.spans import text_prompts
from neuroncat.ingest.prompts.tokens import Prompts


@dataclass(frozen=True, eq=False)
class Pairs:
    prompts: Prompts
    counterfactuals: Prompts

    @classmethod
    def of(cls, prompts: Prompts, counterfactuals: Prompts) -> Self:
        """Each gets the other's answer as its rivals, token by token from their start, as far as the shorter goes."""
        pairs = cls(prompts, counterfactuals)
        both = np.minimum(prompts.answer_lengths, counterfactuals.answer_lengths)
        compared = prompts.predicting & (prompts.depth < (prompts.starts - 1 + both)[:, None])
        there = pairs.counterparts(compared)
        rivals, reverse = np.full_like(prompts.tokens, PAD), np.full_like(counterfactuals.tokens, PAD)
        rivals[compared], reverse[there] = counterfactuals.following[there], prompts.following[compared]
        return cls(replace(prompts, rivals=rivals), replace(counterfactuals, rivals=reverse))

    @classmethod
    def from_text(cls, tokenizer: Any, pairs: Sequence[TextPair], groups: Sequence[str]) -> Self:
        texts = [(pair.prompt, pair.answer) for pair in pairs]
        others = [(pair.counterfactual, pair.counterfactual_answer) for pair in pairs]
        prompts = text_prompts(tokenizer, texts, [pair.spans for pair in pairs], groups)
        return cls.of(prompts, text_prompts(tokenizer, others))

    def __len__(self) -> int:
        return len(self.prompts)

    def take(self, which: np.ndarray | slice) -> Self:
        return type(self)(self.prompts.take(which), self.counterfactuals.take(which))

    def without_stop(self) -> Self:
        return type(self)(self.prompts.without_stop(), self.counterfactuals.without_stop())

    def counterparts(self, at: np.ndarray) -> np.ndarray:
        """The same spots in the counterfactuals, counted from where the answer begins."""
        pair, position = np.nonzero(at)
        there = np.zeros(self.counterfactuals.tokens.shape, dtype=bool)
        there[pair, position + (self.counterfactuals.starts - self.prompts.starts)[pair]] = True
        return there

    @property
    def aligned(self) -> np.ndarray:
        """[pairs]: the two prompts have as many tokens, so that any position can be patched."""
        return self.prompts.starts == self.counterfactuals.starts

    @property
    def compared(self) -> np.ndarray:
        return self.prompts.rivals != PAD

    @property
    def live(self) -> np.ndarray:
        """For aligned pairs, the positions where a patch can matter: from the first token that differs."""
        width = min(self.prompts.tokens.shape[1], self.counterfactuals.tokens.shape[1])
        differs = np.ones(self.compared.shape, dtype=bool)
        differs[:, :width] = self.prompts.tokens[:, :width] != self.counterfactuals.tokens[:, :width]
        before_last = np.logical_or.accumulate(self.compared[:, ::-1], axis=1)[:, ::-1]
        return (np.logical_or.accumulate(differs, axis=1) | self.compared) & before_last
