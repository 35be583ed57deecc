"""What studies run: prompts with their answers and token groups, from a run or from plain text.

Places in them are boolean masks [items, positions]. Their True cells, in row-major order, are "spots", and
activations are held as [spots, width].
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.tasks.pairs import Span, TextPair
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest.model.packing import PAD, Sequences, padded
from neuroncat.ingest.prompts.tokens import GROUPS, Prompts, start_tokens, token_groups

NO_GROUP = -1


@dataclass(frozen=True, eq=False)
class Items:
    tokens: np.ndarray  # [items, positions]: prompt, answer, then PAD
    starts: np.ndarray  # [items]: where the answer begins
    stops: np.ndarray  # [items]: a right answer must not be followed by a digit
    group: np.ndarray  # [items, positions]: an index into `groups`, or NO_GROUP
    groups: Sequence[str]
    rivals: np.ndarray  # [items, positions]: what the counterfactual's answer has next, or PAD

    @classmethod
    def of(cls, tokenizer: Any, prompts: Prompts) -> Self:
        masks = token_groups(tokenizer, prompts)
        group = np.where(masks.any(1), masks.argmax(1), NO_GROUP)
        starts, stops = prompts.lengths - prompts.answer_lengths, np.full(len(prompts), prompts.checks_stop)
        return cls(prompts.tokens, starts, stops, group, GROUPS, np.full_like(prompts.tokens, PAD))

    @classmethod
    def from_text(
        cls,
        tokenizer: Any,
        texts: Sequence[tuple[str, str]],
        spans: Sequence[Mapping[str, Span]] = (),
        groups: Sequence[str] = (),
    ) -> Self:
        """From (prompt, answer), which are tokenised together: a space may belong to either."""
        lists, starts, offsets = zip(*(_tokenize(tokenizer, *text) for text in texts), strict=True)
        tokens = padded(lists)
        group = np.full(tokens.shape, NO_GROUP)
        for item, named in enumerate(spans):
            first, past = offsets[item].T
            for name, (start, end) in reversed(list(named.items())):  # a shared token goes to the first group
                group[item, np.flatnonzero((first < end) & (past > start))] = groups.index(name)
        stops = np.array([answer[-1].isdecimal() for _, answer in texts])
        return cls(tokens, np.array(starts), stops, group, groups, np.full_like(tokens, PAD))

    def __len__(self) -> int:
        return len(self.tokens)

    def take(self, which: np.ndarray | slice) -> Self:
        arrays = {
            name: getattr(self, name)[which] for name in ("tokens", "starts", "stops", "group", "rivals")
        }
        return replace(self, **arrays)

    def unjudged(self) -> Self:
        """For studies that read no accuracy, and so need not feed the last answer token."""
        return replace(self, stops=np.zeros_like(self.stops))

    @property
    def depth(self) -> np.ndarray:
        return np.arange(self.tokens.shape[1])

    @property
    def lengths(self) -> np.ndarray:
        return (self.tokens != PAD).sum(1)

    @property
    def following(self) -> np.ndarray:
        """[items, positions]: the next token."""
        return np.pad(self.tokens[:, 1:], ((0, 0), (0, 1)), constant_values=PAD)

    @property
    def predicting(self) -> np.ndarray:
        """The positions whose logits give an answer token. Earlier answer tokens are forced."""
        return (self.depth >= self.starts[:, None] - 1) & (self.following != PAD)

    @property
    def fed(self) -> np.ndarray:
        return self.depth < (self.lengths - ~self.stops)[:, None]

    @property
    def weights(self) -> np.ndarray:
        """[items, positions]: the logit difference is a mean over the tokens where the two answers differ."""
        differs = (self.rivals != PAD) & (self.rivals != self.following)
        return (differs / differs.sum(1, keepdims=True).clip(min=1)).astype(np.float32)

    def sequences(self, copies: int = 1) -> Sequences:
        return Sequences(np.tile(np.where(self.fed, self.tokens, PAD), (copies, 1)), 0)


@dataclass(frozen=True, eq=False)
class Pairs:
    items: Items
    counterfactuals: Items

    @classmethod
    def of(cls, items: Items, counterfactuals: Items) -> Self:
        """Answers are compared token by token from their start, as far as the shorter goes."""
        pairs = cls(items, counterfactuals)
        both = np.minimum(*(x.lengths - x.starts for x in (items, counterfactuals)))
        compared = items.predicting & (items.depth < (items.starts - 1 + both)[:, None])
        there = pairs.counterparts(compared)
        rivals, reverse = np.full_like(items.tokens, PAD), np.full_like(counterfactuals.tokens, PAD)
        rivals[compared], reverse[there] = counterfactuals.following[there], items.following[compared]
        return cls(replace(items, rivals=rivals), replace(counterfactuals, rivals=reverse))

    @classmethod
    def from_text(cls, tokenizer: Any, pairs: Sequence[TextPair], groups: Sequence[str]) -> Self:
        own = [(pair.prompt, pair.answer) for pair in pairs]
        other = [(pair.counterfactual, pair.counterfactual_answer) for pair in pairs]
        items = Items.from_text(tokenizer, own, [pair.spans for pair in pairs], groups)
        return cls.of(items, Items.from_text(tokenizer, other))

    def __len__(self) -> int:
        return len(self.items)

    def take(self, which: np.ndarray | slice) -> Self:
        return type(self)(self.items.take(which), self.counterfactuals.take(which))

    def unjudged(self) -> Self:
        return type(self)(self.items.unjudged(), self.counterfactuals.unjudged())

    def counterparts(self, at: np.ndarray) -> np.ndarray:
        """The same spots in the counterfactuals, counted from where the answer begins."""
        item, position = np.nonzero(at)
        there = np.zeros(self.counterfactuals.tokens.shape, dtype=bool)
        there[item, position + (self.counterfactuals.starts - self.items.starts)[item]] = True
        return there

    @property
    def aligned(self) -> np.ndarray:
        """[pairs]: the two prompts have as many tokens, so that any position can be patched."""
        return self.items.starts == self.counterfactuals.starts

    @property
    def compared(self) -> np.ndarray:
        return self.items.rivals != PAD

    @property
    def live(self) -> np.ndarray:
        """For aligned pairs, the positions where a patch can matter: from the first token that differs."""
        width = min(self.items.tokens.shape[1], self.counterfactuals.tokens.shape[1])
        differs = np.ones(self.compared.shape, dtype=bool)
        differs[:, :width] = self.items.tokens[:, :width] != self.counterfactuals.tokens[:, :width]
        before_last = np.logical_or.accumulate(self.compared[:, ::-1], axis=1)[:, ::-1]
        return (np.logical_or.accumulate(differs, axis=1) | self.compared) & before_last


def _tokenize(tokenizer: Any, prompt: str, answer: str) -> tuple[list[int], int, np.ndarray]:
    """The ids, how many of them come before the answer, and each one's characters."""
    encoded = tokenizer(prompt + answer, add_special_tokens=False, return_offsets_mapping=True)
    ids, offsets = encoded["input_ids"], list(encoded["offset_mapping"])
    before = sum(end <= len(prompt) for _, end in offsets)
    if not 0 < before < len(ids) or prompt[offsets[before][0] :].strip():
        raise NeuroncatError(
            f"one token would hold the end of {prompt[-40:]!r} and the start of {answer!r}: does a space belong between?"
        )
    unknown = tokenizer.unk_token_id
    if unknown in ids and unknown not in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        raise NeuroncatError(f"this tokenizer has no tokens for part of {(prompt + answer)[-80:]!r}")
    start = [token for token in start_tokens(tokenizer, Template("{a}{b}")) if token != ids[0]]
    return start + ids, len(start) + before, np.array([(0, 0)] * len(start) + offsets)
