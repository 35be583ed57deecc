"""Prompts near a run's own (other wordings, operators, operand sizes, number words), and some far from them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.tasks.definitions import make_task, problems_beyond
from neuroncat.catalog.tasks.task import PLAIN_PAIR, Problems, Task
from neuroncat.catalog.tasks.templates import BUILT_IN, Template
from neuroncat.ingest.model.packing import PAD
from neuroncat.ingest.prompts.counterfactuals import Pairs
from neuroncat.ingest.prompts.spans import text_prompts, with_groups
from neuroncat.ingest.prompts.template_choice import make_template
from neuroncat.ingest.prompts.tokens import Prompts, tokenize
from neuroncat.ingest.studies.context import Context

NOUNS = {
    "add": "sum",
    "sub": "difference",
    "mul": "product",
    "div": "quotient",
}  # the operators that stand in for each other
WORD_OPERANDS = (0, 49)
ONES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
    " seventeen eighteen nineteen"
)
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
SENTENCES = (
    "When the rain stopped, the children ran out of the house to play in the garden until it was dark.",
    "She opened the door, took off her coat and sat down at the table with a cup of tea.",
    "The capital of France is Paris, and the river that runs through the city is called the Seine.",
    "Plants use the energy of the sun to turn water and carbon dioxide into sugar and oxygen.",
    "If you have any questions about your order, please do not hesitate to get in touch with us.",
    "He looked at his watch and saw that it was too late to catch the last train home.",
    "The heart pumps blood to all parts of the body through a network of arteries and veins.",
    "At the end of the war, many of the soldiers went back to the villages where they were born.",
    "Bring a large pot of salted water to the boil, then add the pasta and cook until tender.",
    "The best way to learn a new language is to spend time with people who speak it every day.",
    "William Shakespeare wrote Romeo and Juliet, which is one of the most famous plays in the world.",
    "As soon as the sun went down, the temperature began to fall and the wind started to blow.",
)


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    fitting: Prompts  # gives the means
    prompts: Prompts
    cases: dict[str, np.ndarray]  # parts of the prompts that get figures of their own

    @classmethod
    def of(cls, name: str, halves: tuple[Pairs, Pairs]) -> Self:
        return cls(name, halves[0].prompts, halves[1].prompts, {})


@dataclass(frozen=True)
class Variant:
    task: Task
    operands: tuple[int, int] | None  # None: the run's own values
    template: Template | None  # None: in number words


def related_datasets(context: Context) -> Iterator[Dataset]:
    """Right and wrong prompts alike count. A dataset that this model cannot be asked is left out, with a note."""
    for name, variant in _variants(context).items():
        try:
            halves = _draw(context, variant)
            fitting, prompts = (_written(context, variant.template, half) for half in halves)
        except NeuroncatError as error:
            context.note(f"Left out, {name}: {error}.")
        else:
            yield Dataset(name, fitting, prompts, carries(halves[1]))


def unrelated_text(context: Context) -> Dataset | None:
    """Next-token prediction on plain English: a prompt for each token after a sentence's first word."""
    try:
        parts = [text.partition(" ") for text in SENTENCES]
        whole = text_prompts(context.tokenizer, [(first, space + rest) for first, space, rest in parts])
        context.runner.check_context(whole.sequences())
    except NeuroncatError as error:
        context.note(f"There is no control on unrelated text: {error}.")
        return None
    sentence, position = np.nonzero(whole.predicting)
    cut = np.where(whole.depth <= position[:, None] + 1, whole.tokens[sentence], PAD)
    prompts = Prompts.of(cut, answer_lengths=np.ones_like(position), stops=False)
    return Dataset("unrelated text", prompts.take(sentence % 3 == 0), prompts.take(sentence % 3 != 0), {})


def number_words(number: int) -> str:
    for size, name in ((1000, "thousand"), (100, "hundred")):
        if number >= size:
            return f"{number_words(number // size)} {name}" + (
                f" {number_words(number % size)}" if number % size else ""
            )
    if number < 20:
        return ONES.split()[number]
    return TENS.split()[number // 10 - 2] + (f"-{number_words(number % 10)}" if number % 10 else "")


def carries(problems: Problems) -> dict[str, np.ndarray]:
    """For addition and subtraction, whether any column carries or borrows."""
    name = problems.task.operator and problems.task.name
    if name not in ("add", "sub") or (np.minimum(problems.a, problems.b) < 0).any():
        return {}
    bases = 10 ** np.arange(1, 11)[:, None]
    ends = problems.a % bases + (1 if name == "add" else -1) * (problems.b % bases)
    spills = ((ends < 0) | (ends >= bases)).sum(0) > 0
    word = "carry" if name == "add" else "borrow"
    return {word: spills, f"no {word}": ~spills}


def _variants(context: Context) -> dict[str, Variant]:
    """Each differs from the run in one way, as far as its template allows."""
    run, template = context.subject.run, context.subject.template
    task = context.subject.catalog.task(run)
    base = Variant(task, None, template)
    variants = {"the run's own": base}
    wordings = {} if task.question == PLAIN_PAIR else dict(zip(BUILT_IN, BUILT_IN, strict=True))
    if task.operator and task.name in NOUNS:
        wordings["sentence"] = f"The {NOUNS[task.name]} of {{a}} and {{b}} is "
    for name, text in wordings.items():
        if (other := make_template(text, task, context.tokenizer, run.chat)).text != template.text:
            variants[f"template: {name}"] = replace(base, template=other)
    if not task.operator:
        context.note(
            f"{task.name} is no built-in operator, so only its wording is varied: a pairs file can add more."
        )
        return variants
    plain = {name: make_task(name, operands=(0, 9)) for name in (*NOUNS, task.name)}  # for any operands
    for name in NOUNS:
        if name != task.name:
            other = make_template(template.name or "few-shot", plain[name], context.tokenizer, run.chat)
            reusable = template.names_operator and not template.name
            variants[f"operator: {name}"] = Variant(plain[name], None, template if reusable else other)
    for digits in range(1, 5):
        operands = 10 ** (digits - 1), 10**digits - 1
        variants[f"operands: {digits}-digit"] = Variant(plain[task.name], operands, template)
    return variants | {"number words": Variant(plain[task.name], WORD_OPERANDS, None)}


def _draw(context: Context, variant: Variant) -> tuple[Problems, Problems]:
    """Distinct problems for the means, and others to judge on: none of those is in the run's fitting half."""
    fitting, sample = context.problems(held_out=False, right=False), context.options.sample
    task, (a, b) = variant.task, (fitting.task.a.codes, fitting.task.b.codes)
    if variant.operands:
        a = b = np.arange(variant.operands[0], variant.operands[1] + 1)
    cells = context.random.choice(len(a) * len(b), min(len(a) * len(b), 20 * sample), replace=False)
    a, b = a[cells // len(b)], b[cells % len(b)]
    if task.name == fitting.task.name and not variant.operands:
        problems = Problems(task, a, b).take(task.defined.flat[cells])
    else:
        problems = problems_beyond(task, a, b) or fitting.take(slice(0))
    seen = problems.among(fitting.pairs) & (task.name == fitting.task.name)
    judged = np.flatnonzero(~seen)[: min(sample, len(problems) * 2 // 3)]
    if not len(judged):
        raise NeuroncatError("it has too few problems")
    others = np.setdiff1d(np.arange(len(problems)), judged)[: -(-sample // 2)]
    return problems.take(others), problems.take(judged)


def _written(context: Context, template: Template | None, problems: Problems) -> Prompts:
    if template:
        prompts = with_groups(context.tokenizer, tokenize(context.tokenizer, template, problems))
    else:
        prompts = _in_words(context, problems)
    context.runner.check_context(prompts.sequences())
    return prompts


def _in_words(context: Context, problems: Problems) -> Prompts:
    """After two examples. The line break is part of the answer, or "forty" would pass for "forty-two"."""

    task = problems.task
    assert task.operator
    word = task.operator.word

    def lines(some: Problems) -> list[tuple[str, str]]:
        spelled = ([number_words(n) for n in column.tolist()] for column in (some.a, some.b, some.result))
        return [(f"{a} {word} {b} is", f" {result}\n") for a, b, result in zip(*spelled, strict=True)]

    solved = problems_beyond(task, np.array([24, 9]), np.array([12, 3]))
    assert solved
    examples = "".join(map("".join, lines(solved)))
    texts = [(examples + prompt, answer) for prompt, answer in lines(problems)]
    return text_prompts(context.tokenizer, texts)
