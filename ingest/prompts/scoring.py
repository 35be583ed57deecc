"""What the model answers, and every score that is taken from its logits.

    correct           each answer token is the top prediction, and no digit follows the last
    lead              the right token's logit less the mean logit of the run's answer tokens
    normalised logit  the right token's logit over the largest, both less the mean logit of the vocabulary
    logit difference  the answer's logit less a counterfactual answer's, as a mean over the tokens that differ

Each batch's logits are reduced on the device to the few numbers that these need.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.ingest.model.packing import PAD
from neuroncat.ingest.prompts.tokens import STOP, Prompts, starts_with_digit


class Answers:
    """Arrays [prompts, places + 1], filled batch by batch. The last column is the stop.

    Under several treatments, the arrays and all scores have a first axis for those: see `edits.treat`.
    """

    def __init__(self, prompts: Prompts) -> None:
        self.prompts, self.answer_tokens = prompts, prompts.answer_tokens()
        shape = (len(prompts), prompts.places + 1)
        self.predicted = np.full(shape, -1, dtype=np.int32)
        unread = np.full((4, *shape), np.nan, np.float32)
        self.predicted_logit, self.answer_logit, self.mean_answer_logit, self.mean_logit = unread
        # Only prompts with counterfactuals fill these, and pages of zeros that are never written are free.
        self._has_rivals = bool((prompts.rivals != PAD).any())
        self.rival_logit, self.log_partition, self.weights = np.zeros((3, *shape), np.float32)

    @classmethod
    def stacked(cls, prompts: Prompts, parts: Sequence[Self]) -> Self:
        """From the answers to whole copies of these prompts, with a first axis for the copies."""
        whole = cls(prompts)
        logits = ("predicted_logit", "answer_logit", "mean_answer_logit", "mean_logit", "rival_logit")
        for name in ("predicted", *logits, "log_partition", "weights"):
            joined = np.concatenate([getattr(part, name) for part in parts])
            setattr(whole, name, joined.reshape(-1, len(prompts), prompts.places + 1))
        return whole

    def record(self, prompt: np.ndarray, place: np.ndarray, logits: Tensor, dtype: torch.dtype) -> None:
        """`dtype` is the model's; its logits are always in float32."""
        prompts, at = self.prompts, (prompt, place)

        def of_tokens(tokens: np.ndarray) -> Tensor:
            return logits.gather(1, torch.as_tensor(tokens[:, None], device=logits.device).long())[:, 0]

        best, predicted = logits.max(-1)
        right = of_tokens(prompts.answer(prompt, place.clip(min=0)))
        of_answers = logits[:, torch.as_tensor(self.answer_tokens, device=logits.device)]
        values = torch.stack([best, right, of_answers.mean(-1), logits.mean(-1)]).cpu().numpy()
        if not np.isfinite(values).all():
            raise not_finite("logits", dtype)
        self.predicted[at] = predicted.cpu().numpy()
        self.predicted_logit[at], self.answer_logit[at] = values[:2]
        self.mean_answer_logit[at], self.mean_logit[at] = values[2:]
        if self._has_rivals:
            spots = prompt, prompts.position(prompt, place)
            self.rival_logit[at] = of_tokens(prompts.rivals[spots].clip(min=0)).cpu().numpy()
            self.log_partition[at] = logits.logsumexp(-1).cpu().numpy()
            self.weights[at] = prompts.weights[spots]

    def right_at(self, place: int) -> np.ndarray:
        """For the prompts that have this place, whether its token was the top prediction."""
        having = self.prompts.having(place)
        return self.predicted[..., having, place] == self.prompts.answer(having, place)

    def correct(self, tokenizer: Any) -> np.ndarray:
        correct, stops = np.ones(self.predicted.shape[:-1], dtype=bool), self.prompts.stops
        for place in range(self.prompts.places):
            correct[..., self.prompts.having(place)] &= self.right_at(place)
        correct[..., stops] &= ~starts_with_digit(tokenizer, self.predicted[..., stops, STOP])
        return correct

    @property
    def lead(self) -> np.ndarray:
        """[prompts, places], NaN where the answer has no such place."""
        return (self.answer_logit - self.mean_answer_logit)[..., :STOP]

    @property
    def normalised(self) -> np.ndarray:
        """[prompts], as a mean over the places."""
        ratios = (self.answer_logit - self.mean_logit) / (self.predicted_logit - self.mean_logit).clip(1e-9)
        return np.nanmean(ratios[..., :STOP].astype(float), axis=-1)

    @property
    def difference(self) -> np.ndarray:
        return self._where_answers_differ(self.answer_logit - self.rival_logit)

    @property
    def falls(self) -> np.ndarray:
        """Of each prompt's difference from its intact one, which takes the prompts' spread out of an interval."""
        return self.difference[0] - self.difference

    @property
    def log_probabilities(self) -> np.ndarray:
        """[2, prompts]: of the answer, and of the counterfactual's."""
        logits = np.stack([self.answer_logit, self.rival_logit])
        return self._where_answers_differ(logits - self.log_partition)

    def _where_answers_differ(self, values: np.ndarray) -> np.ndarray:
        assert self._has_rivals, "these prompts have no counterfactuals"
        return np.nan_to_num(values * self.weights).astype(float).sum(-1)


def not_finite(what: str, dtype: torch.dtype) -> NeuroncatError:
    remedy = "its weights may be damaged" if dtype == torch.float32 else f"set {option('dtype')} to float32"
    return NeuroncatError(f"the model's {what} are not finite: {remedy}")
