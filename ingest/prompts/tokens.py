"""Prompts as token ids. Prompt and answer are tokenised together: a space may belong to the answer.

An answer's tokens are numbered by place, from 0 at its end. Each is predicted at the position before it, with
the right tokens up to there fed in (teacher forcing). A "read" is one such (prompt, place).

Any other set of positions is a boolean mask [prompts, positions], called `at`. Its True cells, in row-major
order, are "spots".
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.tasks.task import Problems
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest.model.packing import PAD, Sequences, padded

STOP = -1  # the place after the last answer token, where no digit may follow
NO_GROUP = -1


class Origin(NamedTuple):
    """What a task's prompts were written from."""

    template: Template
    problems: Problems

    def texts(self) -> list[str]:
        return self.template.fill(self.problems)

    def answers(self) -> list[str]:
        return self.template.answers(self.problems.task, self.problems.result)

    def whole(self) -> list[str]:
        return [text + answer for text, answer in zip(self.texts(), self.answers(), strict=True)]


@dataclass(frozen=True, eq=False)
class Prompts:
    origin: Origin | None  # None for plain text
    groups: Sequence[str]  # names of token groups, such as the operands: see `spans.with_groups`
    tokens: np.ndarray  # [prompts, positions]: prompt, answer, then PAD
    lengths: np.ndarray  # [prompts], of prompt and answer together
    answer_lengths: np.ndarray  # [prompts]
    stops: np.ndarray  # [prompts]: a right answer must not be followed by a digit
    in_group: np.ndarray  # [prompts, groups, positions]
    rivals: np.ndarray  # [prompts, positions]: what a counterfactual's answer has next, or PAD
    run_answer_tokens: np.ndarray | None = None  # for a sample: those of the prompts that it was taken from

    @classmethod
    def of(
        cls,
        tokens: np.ndarray,
        answer_lengths: np.ndarray,
        stops: bool | np.ndarray,
        origin: Origin | None = None,
    ) -> Self:
        """With no token groups and no rivals, which then take no memory."""
        count, width = tokens.shape
        in_group, rivals = np.zeros((count, 0, width), bool), np.broadcast_to(np.int32(PAD), tokens.shape)
        lengths = (tokens != PAD).sum(1)
        return cls(origin, (), tokens, lengths, answer_lengths, np.full(count, stops), in_group, rivals)

    def __len__(self) -> int:
        return len(self.tokens)

    def take(self, which: np.ndarray | slice) -> Self:
        arrays = ("tokens", "lengths", "answer_lengths", "stops", "in_group", "rivals")
        origin = self.origin and Origin(self.origin.template, self.problems.take(which))
        rows = {name: getattr(self, name)[which] for name in arrays}
        return replace(self, origin=origin, run_answer_tokens=self.answer_tokens(), **rows)

    def without_stop(self) -> Self:
        """For work that reads no accuracy, and so need not feed the last answer token."""
        return replace(self, stops=np.zeros_like(self.stops))

    def cut_after(self, place: int) -> Self:
        """Each answer up to this place, which it must have. That becomes its place 0, and the only one that is read."""
        lengths = self.lengths - place
        tokens = np.where(self.depth < lengths[:, None], self.tokens, PAD)
        cut = replace(self, tokens=tokens, lengths=lengths, answer_lengths=np.ones_like(lengths))
        return replace(cut, run_answer_tokens=self.answer_tokens()).without_stop()

    @property
    def problems(self) -> Problems:
        assert self.origin, "plain text has no operands"
        return self.origin.problems

    @property
    def checks_stop(self) -> bool:
        return bool(self.stops.any())

    @cached_property
    def places(self) -> int:
        return int(self.answer_lengths.max())

    def having(self, place: int) -> np.ndarray:
        """The prompts whose answer has this place."""
        return np.flatnonzero(self.answer_lengths > place)

    def position(self, which: np.ndarray | slice, place: int | np.ndarray) -> np.ndarray:
        """The position that predicts a place."""
        return self.lengths[which] - 2 - place

    def answer(self, which: np.ndarray, place: int | np.ndarray) -> np.ndarray:
        return self.tokens[which, self.position(which, place) + 1]

    def written(self, place: int) -> np.ndarray:
        """For the prompts that have a place, the answer tokens before it: aligned on the right, and PAD for none."""
        having, earlier = self.having(place)[:, None], np.arange(self.places - 1, place, -1)
        lengths = self.answer_lengths[having]
        return np.where(earlier < lengths, self.answer(having, np.minimum(earlier, lengths - 1)), PAD)

    def answer_tokens(self) -> np.ndarray:
        """The distinct tokens that answers are made of, in order. A sample gives its run's, to have its leads."""
        if self.run_answer_tokens is not None:
            return self.run_answer_tokens
        return np.unique(np.concatenate([self.answer(self.having(p), p) for p in range(self.places)]))

    def reads(self, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(index into `which`, place) of each prediction that correctness needs, ordered by place."""
        needed = np.vstack([self.stops[which], np.arange(self.places)[:, None] < self.answer_lengths[which]])
        row, local = np.nonzero(needed)
        return local, STOP + row

    @property
    def starts(self) -> np.ndarray:
        """[prompts]: where the answer begins."""
        return self.lengths - self.answer_lengths

    @property
    def depth(self) -> np.ndarray:
        return np.arange(self.tokens.shape[1])

    @property
    def following(self) -> np.ndarray:
        """[prompts, positions]: the next token."""
        return np.pad(self.tokens[:, 1:], ((0, 0), (0, 1)), constant_values=PAD)

    @property
    def group(self) -> np.ndarray:
        """[prompts, positions]: the first of `groups` that holds each token, or NO_GROUP."""
        group = np.full(self.tokens.shape, NO_GROUP)
        for index in reversed(range(len(self.groups))):
            group[self.in_group[:, index]] = index
        return group

    @cached_property
    def weights(self) -> np.ndarray:
        """[prompts, positions]: the logit difference is a mean over the tokens that differ from their rivals."""
        differs = (self.rivals != PAD) & (self.rivals != self.following)
        return (differs / differs.sum(1, keepdims=True).clip(min=1)).astype(np.float32)

    @property
    def predicting(self) -> np.ndarray:
        """The mask of the positions that predict an answer token."""
        return (self.depth >= self.starts[:, None] - 1) & (self.depth < self.lengths[:, None] - 1)

    def at_place(self, place: int | np.ndarray) -> np.ndarray:
        """The mask of those that predict one place, or each prompt's own, where the answer has it."""
        return self.predicting & (self.depth == self.position(slice(None), place)[:, None])

    @property
    def fed(self) -> np.ndarray:
        """The mask of what the model is given: the last answer token only if the stop is checked."""
        return self.depth < (self.lengths - ~self.stops)[:, None]

    def sequences(self, needed: np.ndarray | None = None) -> Sequences:
        """What is fed to the model. With a mask, each prompt ends at its last spot: no later token can matter."""
        if needed is None:
            return Sequences(np.where(self.fed, self.tokens, PAD), int(self.starts.min()) - 1)
        last = self.depth[-1] - needed[:, ::-1].argmax(1)
        return Sequences(np.where(self.depth <= last[:, None], self.tokens, PAD), int(needed.any(0).argmax()))


def tokenize(tokenizer: Any, template: Template, problems: Problems) -> Prompts:
    """Fit for a million problems: it asks for no offsets, and finds each answer by decoding from the end."""
    origin, words = Origin(template, problems), problems.task.answers
    spaced = words and all(word[0].isspace() for word in words)
    if not spaced and (template.text.endswith(("{a}", "{b}")) or template.text[-1].isdigit()):
        raise NeuroncatError(
            "the template ends in a number, which would run into the answer: end it with '='"
        )
    whole, start = origin.whole(), start_tokens(tokenizer, template)
    lists = (
        tuple(ids)  # in small pieces, and as tuples, so that the garbage collector has little to trace
        for first in range(0, len(whole), 500)
        for ids in tokenizer(
            whole[first : first + 500], add_special_tokens=False, return_attention_mask=False
        )["input_ids"]
    )
    tokens = np.pad(padded(list(lists)), ((0, 0), (len(start), 0)), constant_values=start[0] if start else 0)
    answers = np.strings.add(_absorbed(tokenizer, origin), np.array(origin.answers()))
    answer_lengths = _answer_lengths(tokenizer, tokens, answers)
    check_known(tokenizer, tokens[:, len(start) :], whole)
    one, eleven = tokenizer(["1", "11"], add_special_tokens=False)["input_ids"]
    checks_stop = len(eleven) > len(one) or bool(answer_lengths.max() > 1)
    if words:
        checks_stop = any(word[-1].isdecimal() for word in words)
    return Prompts.of(tokens, answer_lengths, checks_stop, origin)


def _absorbed(tokenizer: Any, origin: Origin) -> str:
    """The end of the prompt that some answers take into their first token, and that so counts as part of each.

    After "= ", the answer -5 may be " -", "5" where 5 is " ", "5". Were that " " fed as part of the prompt, it
    would give away the sign, and the model would never be scored on it.
    """
    task = origin.problems.task
    if not task.answers and not task.has_negative_results:
        return ""
    [text] = origin.template.fill(origin.problems.take(slice(1)))
    probes = origin.template.answers(task, np.arange(len(task.answers)) if task.answers else np.array([-1]))
    alone, *followed = tokenizer([text + answer for answer in ("", *probes)], add_special_tokens=False)[
        "input_ids"
    ]
    shared = max(
        size for size in range(len(alone) + 1) if all(ids[:size] == alone[:size] for ids in followed)
    )
    return "".join(token_texts(tokenizer, np.array(alone[shared:], dtype=np.int64)))


def check_known(tokenizer: Any, tokens: np.ndarray, texts: Sequence[str]) -> None:
    unknown = tokenizer.unk_token_id
    if (
        unknown not in (tokenizer.bos_token_id, tokenizer.eos_token_id)
        and (lost := (tokens == unknown).any(1)).any()
    ):
        raise NeuroncatError(f"this tokenizer has no tokens for part of {texts[lost.argmax()][-80:]!r}")


def start_tokens(tokenizer: Any, template: Template) -> list[int]:
    """The start token, or the end-of-text token that stands in for it. Chat markup brings its own."""
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if template.chat or not template.start_token or start is None:
        return []
    # A chat model may name a marker of turns as either. It reads plain text far worse after one.
    if tokenizer.convert_ids_to_tokens(start) in str(tokenizer.chat_template or ""):
        start = tokenizer.get_added_vocab().get("<|endoftext|>", start)
    return [] if template.text.startswith(tokenizer.decode(start)) else [start]


def token_texts(tokenizer: Any, ids: np.ndarray) -> list[str]:
    """Each token's text, with its leading space, which some tokenizers drop at the start of a text."""
    digit = tokenizer.encode("0", add_special_tokens=False)
    lists = [digit, *([*digit, token] for token in ids.tolist())]
    before, *texts = tokenizer.batch_decode(lists, clean_up_tokenization_spaces=False)
    return [text[len(before) :] for text in texts]


def starts_with_digit(tokenizer: Any, ids: np.ndarray) -> np.ndarray:
    distinct, inverse = np.unique(ids, return_inverse=True)
    return np.array([text[:1].isdecimal() for text in token_texts(tokenizer, distinct)], dtype=bool)[inverse]


def _answer_lengths(tokenizer: Any, tokens: np.ndarray, results: np.ndarray) -> np.ndarray:
    """How many tokens at the end spell each result. They must spell it exactly."""
    every, lengths, wanted = np.arange(len(tokens)), (tokens != PAD).sum(1), np.strings.str_len(results)
    spelled, counts = np.full(len(tokens), "", dtype="U1"), np.zeros(len(tokens), dtype=np.int64)
    for back in range(1, int(wanted.max()) + 1):
        distinct, inverse = np.unique(tokens[every, (lengths - back).clip(min=0)], return_inverse=True)
        short = np.strings.str_len(spelled) < wanted
        texts = np.array(token_texts(tokenizer, distinct))[inverse]
        spelled = np.where(short, np.strings.add(texts, spelled), spelled)
        counts += short
    wrong = (np.strings.lstrip(spelled, " \n\t=:") != np.strings.lstrip(results, " \n\t=:")) | (
        counts >= lengths
    )
    if wrong.any():
        at = wrong.argmax()
        raise NeuroncatError(
            f"this tokenizer cannot write the answer {results[at]} after the template: it gives {str(spelled[at])!r}"
        )
    return counts
