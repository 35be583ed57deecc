import numpy as np
import pytest
import tiny

from neuroncat import NeuroncatError
from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.halves import split
from neuroncat.catalog.tasks.task import Problems
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest.prompts.template_choice import make_template
from neuroncat.ingest.prompts.tokens import tokenize

ADD = make_task("add")
ONE = Problems(ADD, np.array([36]), np.array([59]))


def test_a_space_belongs_to_a_one_token_answer():
    words = tiny.tokenizer(whole_numbers=True)
    prompts = tokenize(words, Template.find("spaced", ADD), ONE)
    assert words.convert_ids_to_tokens(prompts.tokens[0].tolist()) == [
        "<s>",
        "36",
        " ",
        "+",
        " 59",
        " ",
        "=",
        " 95",
    ]
    assert (prompts.places, prompts.checks_stop) == (1, False)


def test_chat_markup_wraps_the_prompt_and_keeps_one_start_token():
    words = tiny.tokenizer()
    words.chat_template = "<s>{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    for text, expected in (
        ("{a}{op}{b}?", "36+59?<assistant>"),
        ("bare", "What is 36 plus 59?<assistant>36+59="),
    ):
        prompts = tokenize(words, make_template(text, ADD, words, chat=True), ONE)
        assert words.decode(prompts.tokens[0]) == f"<s><user>{expected}95"


def test_plain_text_does_not_start_with_a_chat_models_turn_marker():
    words, bare = tiny.tokenizer(), Template.find("bare", ADD)
    words.add_special_tokens({"bos_token": "<|turn|>", "unk_token": "<|endoftext|>"})
    for markup, start in (("{{ bos_token }}", "<|turn|>"), ("<|turn|>{{ messages }}", "<|endoftext|>")):
        words.chat_template = markup
        assert words.decode(tokenize(words, bare, ONE).tokens[0]) == f"{start}36+59=95"


def test_a_tokenizer_that_cannot_write_the_numbers_is_refused():
    big = Problems(ADD, np.array([300]), np.array([300]), np.array([600]))
    with pytest.raises(NeuroncatError, match="cannot write the answer 600"):
        tokenize(tiny.tokenizer(whole_numbers=True), Template.find("spaced", ADD), big)


def test_the_split_is_a_seeded_half():
    grid = make_task("add", operands=(0, 9)).problems()
    assert split(grid, 0).sum() == 50
    assert (split(grid, 0) == split(grid, 0)).all()
    assert (split(grid, 0) != split(grid, 1)).any()
