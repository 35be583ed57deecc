import numpy as np
import pytest
import tiny

from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.task import Problems
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest.prompts.scoring import Answers
from neuroncat.ingest.prompts.spans import text_prompts
from neuroncat.ingest.prompts.tokens import STOP, tokenize

ADD = make_task("add")
ONE = Problems(ADD, np.array([36]), np.array([59]))


@pytest.mark.parametrize(
    ("said", "correct"), [("95\n", True), ("95 ", True), ("950", False), ("85\n", False), ("96\n", False)]
)
def test_an_answer_needs_every_digit_and_no_more(said, correct):
    words = tiny.tokenizer()
    answers = Answers(tokenize(words, Template.find("bare", ADD), ONE))
    answers.predicted[0, [1, 0, STOP]] = words.convert_tokens_to_ids(list(said))
    assert answers.correct(words).tolist() == [correct]


def test_only_an_answer_that_ends_in_a_digit_must_stop():
    words = tiny.tokenizer()
    answers = Answers(text_prompts(words, [("2+2=", "4"), ("2+2=", "x")]))
    answers.predicted[:] = [words.encode("41"), words.encode("x1")]
    assert answers.correct(words).tolist() == [False, True]
