"""Whether a tokenizer can tell a task's values apart, and its answers. It needs no weights."""

from itertools import pairwise
from typing import Any

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.tasks.task import Problems, Task
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest.prompts.tokens import check_known, token_texts


def check_distinct(tokenizer: Any, template: Template, task: Task) -> None:
    """Two values with the same tokens would be one prompt with two answers."""
    first_a, first_b = task.a.codes[:1], task.b.codes[:1]
    for name, axis, problems in (
        ("a", task.a, Problems(task, task.a.codes, first_b.repeat(len(task.a)))),
        ("b", task.b, Problems(task, first_a.repeat(len(task.b)), task.b.codes)),
    ):
        _sorted_ids(tokenizer, template.fill(problems), axis.texts(axis.codes), f"values of {name}")
    if not task.answers:
        return
    [text] = template.fill(Problems(task, first_a, first_b))
    answers = template.answers(task, np.unique(task.results[task.defined]))
    encoded = _sorted_ids(tokenizer, [text + answer for answer in answers], answers, "answers")
    for (short, answer), (long, longer) in pairwise(encoded):
        if long[: len(short)] == short:
            # The check that no digit follows an answer already tells 1 from 12.
            [following] = token_texts(tokenizer, np.array([long[len(short)]]))
            if not (answer[-1].isdecimal() and following[:1].isdecimal()):
                raise NeuroncatError(
                    f"the tokens of the answer {answer!r} begin those of {longer!r}, which would pass for it:"
                    " end every answer with a full stop"
                )


def _sorted_ids(tokenizer: Any, texts: list[str], names: list[str], of: str) -> list[tuple[list[int], str]]:
    lists = tokenizer(texts, add_special_tokens=False)["input_ids"]
    encoded = sorted(zip(lists, names, strict=True))
    for (ids, name), (other_ids, other) in pairwise(encoded):
        if ids == other_ids:
            check_known(tokenizer, np.array([ids]), [texts[names.index(name)]])
            raise NeuroncatError(f"two {of}, {name!r} and {other!r}, have the same tokens in this tokenizer")
    return encoded
