"""Problems as token ids. Prompt and answer are tokenised together: a space may belong to the answer."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.tasks.arithmetic import Problems
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest.model.packing import PAD, Sequences, padded

GROUPS = ("a", "operator", "b")
STOP = -1  # the place after the last answer token, where no digit may follow


@dataclass(frozen=True, eq=False)
class Prompts:
    problems: Problems
    template: Template
    tokens: np.ndarray  # [prompts, positions]: prompt, answer, then PAD
    lengths: np.ndarray  # of prompt and answer together
    answer_lengths: np.ndarray
    checks_stop: bool

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def places(self) -> int:
        return int(self.answer_lengths.max())

    def texts(self) -> list[str]:
        return self.template.fill(self.problems.operator, self.problems.a.tolist(), self.problems.b.tolist())

    def take(self, which: np.ndarray) -> Self:
        return replace(
            self,
            problems=self.problems.take(which),
            tokens=self.tokens[which],
            lengths=self.lengths[which],
            answer_lengths=self.answer_lengths[which],
        )

    def having(self, place: int) -> np.ndarray:
        """The prompts whose answer has this place."""
        return np.flatnonzero(self.answer_lengths > place)

    def position(self, which: np.ndarray, place: int | np.ndarray) -> np.ndarray:
        """The position that predicts a place."""
        return self.lengths[which] - 2 - place

    def answer(self, which: np.ndarray, place: int | np.ndarray) -> np.ndarray:
        return self.tokens[which, self.position(which, place) + 1]

    def answer_tokens(self) -> np.ndarray:
        """The distinct tokens that answers are made of, in order."""
        return np.unique(np.concatenate([self.answer(self.having(p), p) for p in range(self.places)]))

    def reads(self, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(index into `which`, place) of each prediction that correctness needs, ordered by place."""
        places = np.arange(STOP if self.checks_stop else 0, self.places)
        index, local = np.nonzero(places[:, None] < self.answer_lengths[which])
        return local, places[index]

    def sequences(self) -> Sequences:
        """What is fed to the model: the last answer token only if the stop is checked."""
        fed = np.arange(self.tokens.shape[1]) < (self.lengths - (not self.checks_stop))[:, None]
        return Sequences(np.where(fed, self.tokens, PAD), int((self.lengths - self.answer_lengths).min()) - 1)


def tokenize(tokenizer: Any, template: Template, problems: Problems) -> Prompts:
    if template.text.endswith(("{a}", "{b}")) or template.text[-1].isdigit():
        raise NeuroncatError(
            "the template ends in a number, which would run into the answer: end it with '='"
        )
    results = problems.result.astype(str)
    texts = template.fill(problems.operator, problems.a.tolist(), problems.b.tolist())
    whole = [text + result for text, result in zip(texts, results.tolist(), strict=True)]
    start = start_tokens(tokenizer, template)
    lists = (
        tuple(ids)  # in small pieces, and as tuples, so that the garbage collector has little to trace
        for first in range(0, len(whole), 500)
        for ids in tokenizer(
            whole[first : first + 500], add_special_tokens=False, return_attention_mask=False
        )["input_ids"]
    )
    tokens = np.pad(padded(list(lists)), ((0, 0), (len(start), 0)), constant_values=start[0] if start else 0)
    lengths = (tokens != PAD).sum(1)
    answer_lengths = _answer_lengths(tokenizer, tokens, lengths, results)
    lost = (tokens[:, len(start) :] == tokenizer.unk_token_id).any(1)
    if lost.any() and tokenizer.unk_token_id not in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        raise NeuroncatError(f"this tokenizer has no tokens for part of {whole[lost.argmax()]!r}")
    one, eleven = tokenizer(["1", "11"], add_special_tokens=False)["input_ids"]
    checks_stop = len(eleven) > len(one) or bool(answer_lengths.max() > 1)
    return Prompts(problems, template, tokens, lengths, answer_lengths, checks_stop)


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
    lead = tokenizer.encode("0", add_special_tokens=False)
    lists = [lead, *([*lead, token] for token in ids.tolist())]
    before, *texts = tokenizer.batch_decode(lists, clean_up_tokenization_spaces=False)
    return [text[len(before) :] for text in texts]


def starts_with_digit(tokenizer: Any, ids: np.ndarray) -> np.ndarray:
    distinct, inverse = np.unique(ids, return_inverse=True)
    return np.array([text[:1].isdecimal() for text in token_texts(tokenizer, distinct)], dtype=bool)[inverse]


def token_groups(tokenizer: Any, prompts: Prompts) -> np.ndarray:
    """[prompts, GROUPS, positions]: which tokens spell a, the operator and b."""
    problems, template = prompts.problems, prompts.template
    whole = [f"{text}{result}" for text, result in zip(prompts.texts(), problems.result, strict=True)]
    offsets = tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True).get("offset_mapping")
    skipped = len(start_tokens(tokenizer, template))
    groups = np.zeros((len(prompts), len(GROUPS), prompts.tokens.shape[1]), dtype=bool)
    if offsets is None:  # a tokenizer written in Python does not say where its tokens came from
        return groups
    for index, (a, b) in enumerate(zip(problems.a.tolist(), problems.b.tolist(), strict=True)):
        starts, ends = np.array(offsets[index]).T
        for name, spans in template.spans(problems.operator, a, b).items():
            for start, end in spans:
                groups[
                    index, GROUPS.index(name), skipped + np.flatnonzero((starts < end) & (ends > start))
                ] = True
    return groups


def split(problems: Problems, seed: int) -> np.ndarray:
    """Which problems are held out: a seeded half."""
    return np.random.default_rng(seed).permutation(len(problems)) % 2 == 1


def _answer_lengths(
    tokenizer: Any, tokens: np.ndarray, lengths: np.ndarray, results: np.ndarray
) -> np.ndarray:
    """How many tokens at the end spell each result. They must spell it exactly."""
    every, wanted = np.arange(len(tokens)), np.strings.str_len(results)
    spelled, counts = np.full(len(tokens), "", dtype="U1"), np.zeros(len(tokens), dtype=np.int64)
    for back in range(1, int(wanted.max()) + 1):
        distinct, inverse = np.unique(tokens[every, (lengths - back).clip(min=0)], return_inverse=True)
        short = np.strings.str_len(spelled) < wanted
        texts = np.array(token_texts(tokenizer, distinct))[inverse]
        spelled = np.where(short, np.strings.add(texts, spelled), spelled)
        counts += short
    wrong = (np.strings.lstrip(spelled, " \n\t=:") != results) | (counts >= lengths)
    if wrong.any():
        at = wrong.argmax()
        raise NeuroncatError(
            f"this tokenizer cannot write the answer {results[at]} after the template: it gives {str(spelled[at])!r}"
        )
    return counts
