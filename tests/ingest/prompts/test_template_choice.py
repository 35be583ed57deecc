"""Prompts are put to a model the way it was taught: its start token, its spacing, its chat markup."""

import pytest
import tiny

from neuroncat import Catalog, NeuroncatError
from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.ingest import ingest
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.prompts.template_choice import make_template

SMALL = {"operands": "0-4", "top": 3, "progress": QUIET}


def test_a_model_that_writes_a_space_first_is_scored_after_it(tmp_path):
    model = tiny.trained(operands=5, steps=150, batch=25, line="<s>{a} + {b} = {result}\n")
    options = SMALL | {"tokenizer": tiny.tokenizer(), "template": "{a} + {b} =", "name": "mine"}
    [run], [again] = (ingest(model, tmp_path / "c.duckdb", **options) for _ in range(2))
    assert (run.accuracy, run.template) == (1, "{a} + {b} = ")
    assert again == run


def test_a_model_that_was_taught_without_a_start_token_can_be_read_so(tmp_path, command):
    folder = tiny.save(
        tmp_path / "model", tiny.trained(operands=5, steps=150, batch=25, line="{a}+{b}={result}\n")
    )
    catalog = Catalog(tmp_path / "c.duckdb")
    arguments = ("--operands", "0-4", "--name", "without", "--no-start-token", "--db", catalog.path)
    assert command("ingest", folder, *arguments)[0] == 0
    ingest(folder, catalog, like="without", name="like", progress=QUIET)
    ingest(folder, catalog, template="bare", name="with", **SMALL)
    ingest(folder, catalog, template="<s>{a}+{b}=", name="spelled", **SMALL)
    rows = catalog.sql("SELECT run, token_ids FROM prompts WHERE a = 1 AND b = 2")
    assert {row["run"]: tiny.tokenizer().decode(row["token_ids"]) for row in rows} == {
        **dict.fromkeys(("without", "like"), "1+2="),
        **dict.fromkeys(("with", "spelled"), "<s>1+2="),
    }
    assert catalog.run("without").accuracy == 1


def chat(markup):
    words = tiny.tokenizer()
    words.chat_template = "{{ messages[0].content }}|" + markup
    return make_template("{a}+{b}?", make_task("add"), words, chat=True).text.removeprefix("{a}+{b}?|")


def test_a_model_that_thinks_first_is_read_after_an_empty_thought():
    assert chat("{% if enable_thinking is false %}<think></think>{% endif %}") == "<think></think>"
    assert chat("{{ '<think>\\n' }}").split() == ["<think>", "</think>"]


def test_a_chat_template_gives_the_same_prompt_every_day():
    assert chat("{{ strftime_now('%d %b %Y') }}") == "26 Jul 2024"


def test_a_chat_template_that_fails_is_named():
    with pytest.raises(NeuroncatError, match="chat template fails: a system turn comes first"):
        chat("{{ raise_exception('a system turn comes first') }}")
