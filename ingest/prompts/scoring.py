"""What the model answers, and whether that is right."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.ingest.prompts.tokens import STOP, Prompts, starts_with_digit


class Answers:
    """Arrays [prompts, places + 1], filled batch by batch. The last column is the stop."""

    def __init__(self, prompts: Prompts) -> None:
        self.prompts = prompts
        self.answer_tokens = prompts.answer_tokens()
        shape = (len(prompts), prompts.places + 1)
        self.predicted = np.full(shape, -1, dtype=np.int32)
        self.predicted_logit, self.answer_logit, self.mean_answer_logit = np.full(
            (3, *shape), np.nan, np.float32
        )

    def record(self, prompt: np.ndarray, place: np.ndarray, logits: Tensor) -> None:
        right = self.prompts.answer(prompt, place.clip(min=0))
        best, predicted = logits.max(-1)
        own = logits.gather(1, torch.as_tensor(right, dtype=torch.long, device=logits.device)[:, None])[:, 0]
        usual = logits[:, torch.as_tensor(self.answer_tokens, device=logits.device)].float().mean(-1)
        values = torch.stack([best.float(), own.float(), usual]).cpu().numpy()
        if not np.isfinite(values[0]).all():
            raise not_finite("logits", logits.dtype)
        at = prompt, place
        self.predicted[at] = predicted.cpu().numpy()
        self.predicted_logit[at], self.answer_logit[at], self.mean_answer_logit[at] = values

    def right_at(self, place: int) -> np.ndarray:
        """For the prompts that have this place, whether its token was the top prediction."""
        having = self.prompts.having(place)
        return self.predicted[having, place] == self.prompts.answer(having, place)

    def correct(self, tokenizer: Any) -> np.ndarray:
        correct = np.ones(len(self.prompts), dtype=bool)
        for place in range(self.prompts.places):
            correct[self.prompts.having(place)] &= self.right_at(place)
        if self.prompts.checks_stop:
            correct &= ~starts_with_digit(tokenizer, self.predicted[:, STOP])
        return correct


def not_finite(what: str, dtype: torch.dtype) -> NeuroncatError:
    remedy = "its weights may be damaged" if dtype == torch.float32 else "try --dtype float32"
    return NeuroncatError(f"the model's {what} are not finite: {remedy}")
