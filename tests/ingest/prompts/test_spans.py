import numpy as np
import pytest
import tiny

from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.task import Problems
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest.prompts.spans import text_prompts, with_groups
from neuroncat.ingest.prompts.tokens import tokenize

ADD = make_task("add")
ONE = Problems(ADD, np.array([36]), np.array([59]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("worded", ["36", "plus", "59"]),
        ("{x} 1+2=3 {a} + {b}=", ["36", "+", "59"]),
        ("sum of {a} and {b}: ", ["36", "", "59"]),
        ("{b}{op}{a}? {b}{op}{a}=", ["3636", "++", "5959"]),
    ],
)
def test_token_groups_spell_the_operands_and_the_operator(text, expected):
    words = tiny.tokenizer()
    prompts = tokenize(words, Template.find(text, ADD), ONE)
    assert [
        words.decode(prompts.tokens[0, group]) for group in with_groups(words, prompts).in_group[0]
    ] == expected


def test_plain_text_gives_the_same_prompts_as_a_template():
    words = tiny.tokenizer(whole_numbers=True)
    filled = with_groups(words, tokenize(words, Template.find("spaced", ADD), ONE))
    spans = {"a": (0, 2), "operator": (3, 4), "b": (5, 7)}
    plain = text_prompts(words, [("36 + 59 = ", "95")], [spans], list(spans))
    for name in ("tokens", "starts", "in_group"):
        np.testing.assert_array_equal(getattr(plain, name), getattr(filled, name))
