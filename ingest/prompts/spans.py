"""From characters to tokens: where an answer begins in plain text, and which tokens spell a named span.

This asks the tokenizer for each prompt's offsets, so it is for samples and not for a whole grid.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.tasks.pairs import Span
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest.model.packing import padded
from neuroncat.ingest.prompts.tokens import Prompts, check_known, start_tokens

GROUPS = ("a", "operator", "b")


def with_groups(tokenizer: Any, prompts: Prompts) -> Prompts:
    """A task's prompts, with the tokens that spell a, the operator and b as their groups."""
    assert prompts.origin
    template, problems = prompts.origin
    task = problems.task
    a, b = task.a.texts(problems.a), task.b.texts(problems.b)
    encoded = tokenizer(prompts.origin.whole(), add_special_tokens=False, return_offsets_mapping=True)
    in_group = np.zeros((len(prompts), len(GROUPS), len(prompts.depth)), dtype=bool)
    after_start = in_group[..., len(start_tokens(tokenizer, template)) :]
    # A tokenizer written in Python does not say where its tokens came from, and leaves the groups empty.
    for index, offsets in enumerate(encoded.get("offset_mapping") or ()):
        named = template.spans(task, a[index], b[index])
        for name, spans in named.items():
            for span in spans:
                after_start[index, GROUPS.index(name), _touching(offsets, *span)] = True
    return replace(prompts, groups=GROUPS, in_group=in_group)


def text_prompts(
    tokenizer: Any,
    texts: Sequence[tuple[str, str]],
    spans: Sequence[Mapping[str, Span]] = (),
    groups: Sequence[str] = (),
) -> Prompts:
    """From any (prompt, answer). `spans` gives, for each prompt, the characters of the groups that it has."""
    lists, answer_lengths, offsets = zip(*(_encode(tokenizer, *text) for text in texts), strict=True)
    tokens = padded(lists)
    in_group = np.zeros((len(tokens), len(groups), tokens.shape[1]), dtype=bool)
    for index, named in enumerate(spans):
        for name, span in named.items():
            in_group[index, groups.index(name), _touching(offsets[index], *span)] = True
    stops = np.array([answer[-1].isdecimal() for _, answer in texts])
    return replace(Prompts.of(tokens, np.array(answer_lengths), stops), groups=groups, in_group=in_group)


def _encode(tokenizer: Any, prompt: str, answer: str) -> tuple[list[int], int, list[Span]]:
    """The ids, how many of them are the answer's, and each one's characters."""
    encoded = tokenizer(prompt + answer, add_special_tokens=False, return_offsets_mapping=True)
    ids, offsets = encoded["input_ids"], list(encoded["offset_mapping"])
    before = sum(end <= len(prompt) for _, end in offsets)
    if not 0 < before < len(ids) or prompt[offsets[before][0] :].strip():
        raise NeuroncatError(
            f"one token would hold the end of {prompt[-40:]!r} and the start of {answer!r}: does a space belong between?"
        )
    check_known(tokenizer, np.array([ids]), [prompt + answer])
    start = [token for token in start_tokens(tokenizer, Template("{a}{b}")) if token != ids[0]]
    return start + ids, len(ids) - before, [(0, 0)] * len(start) + offsets


def _touching(offsets: Sequence[Span], start: int, end: int) -> list[int]:
    """The tokens that hold any of these characters."""
    return [token for token, (first, past) in enumerate(offsets) if first < end and past > start]
