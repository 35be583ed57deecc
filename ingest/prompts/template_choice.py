"""Choosing how to put the problems to a model."""

import json
import re
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np
from jinja2 import TemplateError

from neuroncat.catalog.errors import NeuroncatError, first_line
from neuroncat.catalog.tasks.task import Problems, Task
from neuroncat.catalog.tasks.templates import BUILT_IN, Template, as_sentence
from neuroncat.ingest.interventions.edits import answers_under
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.progress import Progress
from neuroncat.ingest.prompts.tokens import Prompts, token_texts, tokenize

SAMPLE = 320
FIRST_ROUND = 32
CLEARLY_BEHIND = 3.0  # standard errors
TODAY = date(2024, 7, 26)  # for chat templates that print the date: Llama 3's own default
_PRINTS_DATE = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")


def make_template(text: str, task: Task, tokenizer: Any, chat: bool, start_token: bool = True) -> Template:
    """In a chat, the user's own text is the user's turn; a built-in begins the reply to the question."""
    template = replace(Template.find(text, task), start_token=start_token)
    if not chat:
        glued = template.text[-1].isalpha() and any(word[0].isalnum() for word in task.answers or ())
        return replace(template, text=template.text + " " * glued)
    markup = _chat_markup(tokenizer, as_sentence(task) if template.name else template.text)
    return replace(template, text=markup + (template.text if template.name else ""), chat=True)


def _chat_markup(tokenizer: Any, question: str) -> str:
    """Up to where the model's answer begins: a model that thinks first is given an empty thought."""
    if not tokenizer.chat_template:
        raise NeuroncatError("this model's tokenizer has no chat template")
    try:
        jinja = tokenizer.get_chat_template()
        markup = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            chat_template=_PRINTS_DATE.sub(lambda call: json.dumps(TODAY.strftime(call["format"])), jinja),
        )
    except (TemplateError, ValueError) as error:
        raise NeuroncatError(f"this model's chat template fails: {first_line(error)}") from error
    return f"{markup.rstrip()}\n\n</think>\n\n" if markup.rstrip().endswith("<think>") else markup


def settle_space(runner: Runner, template: Template, fitting: Problems, progress: Progress) -> Template:
    """The template with a space after it, if the model begins most of its answers with one."""
    words = fitting.task.answers
    if template.text[-1].isspace() or (words and all(word[0].isspace() for word in words)):
        return template
    tokenizer = runner.network.tokenizer
    sample = fitting.take(np.unique(np.linspace(0, len(fitting) - 1, FIRST_ROUND).astype(int)))
    prompts = tokenize(tokenizer, template, sample)
    first = answers_under(runner, prompts).predicted[np.arange(len(prompts)), prompts.answer_lengths - 1]
    spaced = r" \w*" if words else r" -?[0-9]*"
    if np.mean([bool(re.fullmatch(spaced, text)) for text in token_texts(tokenizer, first)]) <= 0.5:
        return template
    progress.say("This model writes a space before its answers, so the template now ends with one.")
    return replace(template, text=f"{template.text} ")


def choose_template(
    runner: Runner, fitting: Problems, chat: bool, seed: int, progress: Progress, start_token: bool = True
) -> Template:
    """Of the task's own templates, or else the built-in ones, the most accurate on a sample; among ties, the shortest.

    A few prompts are enough to drop a hopeless template, but close ones need the whole sample.
    """
    tokenizer = runner.network.tokenizer
    sample = fitting.take(np.random.default_rng(seed).permutation(len(fitting))[:SAMPLE])
    candidates: dict[Template, Prompts] = {}
    refusals = []
    for name in fitting.task.templates or BUILT_IN:
        template = make_template(name, fitting.task, tokenizer, chat, start_token)
        try:
            prompts = tokenize(tokenizer, template, sample)
            runner.check_context(prompts.sequences())
            candidates[template] = prompts
        except NeuroncatError as error:  # a small vocabulary or context may still suit another one
            refusals.append(error)
    if not candidates:
        raise refusals[0]
    runner.check_packing(max(candidates.values(), key=lambda prompts: prompts.lengths.max()).sequences())

    correct = {template: np.zeros(0, dtype=bool) for template in candidates}
    racing = list(candidates)
    with progress.step("Trying templates", len(sample)) as advance:
        for some in np.split(np.arange(len(sample)), [FIRST_ROUND]):
            for template in racing if len(some) and len(racing) > 1 else ():
                answers = answers_under(runner, candidates[template].take(some))
                correct[template] = np.append(correct[template], answers.correct(tokenizer))
            racing.sort(key=lambda template: (-correct[template].sum(), candidates[template].lengths.mean()))
            leader = correct[racing[0]]
            # A sign test on the prompts where the two differ. If none is ever right, more prompts are a waste.
            racing = racing[:1] + [
                template
                for template in racing[1:]
                if leader.any()
                and leader.sum() - correct[template].sum()
                <= CLEARLY_BEHIND * (leader != correct[template]).sum() ** 0.5
            ]
            advance(len(some))
    names = {template: template.name or f"task's #{turn}" for turn, template in enumerate(correct, start=1)}
    tried = ", ".join(f"{names[template]} {own.sum()}/{len(own)}" for template, own in correct.items())
    progress.say(f"Using the {names[racing[0]]} template (right answers: {tried}).")
    return racing[0]
