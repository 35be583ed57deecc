"""Prompts near a run's own (other wordings, operators, operand sizes, number words), and some far from them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.tasks.arithmetic import OPERATORS, Operator, Problems, find_operator
from neuroncat.catalog.tasks.templates import BUILT_IN, Template
from neuroncat.ingest.model.packing import PAD
from neuroncat.ingest.prompts.counterfactuals import Pairs
from neuroncat.ingest.prompts.spans import text_prompts, with_groups
from neuroncat.ingest.prompts.template_choice import make_template
from neuroncat.ingest.prompts.tokens import Prompts, tokenize
from neuroncat.ingest.studies.context import Context

NOUNS = {"add": "sum", "sub": "difference", "mul": "product", "div": "quotient"}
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
    operator: Operator
    operands: tuple[int, int]
    template: Template | None  # None: in number words


def related_datasets(context: Context) -> Iterator[Dataset]:
    """Right and wrong prompts alike count. A dataset that this model cannot be asked is left out, with a note."""
    for name, variant in _variants(context).items():
        try:
            halves = _draw(context, variant.operator, *variant.operands)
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
    if problems.operator.name not in ("add", "sub"):
        return {}
    bases = 10 ** np.arange(1, 11)[:, None]
    ends = problems.operator.apply(problems.a % bases, problems.b % bases)
    spills = ((ends < 0) | (ends >= bases)).sum(0) > 0
    word = "carry" if problems.operator.name == "add" else "borrow"
    return {word: spills, f"no {word}": ~spills}


def _variants(context: Context) -> dict[str, Variant]:
    """Each differs from the run in one way, as far as its template allows."""
    run, template = context.subject.run, context.subject.template
    base = Variant(find_operator(run.operator), (run.operand_lo, run.operand_hi), template)
    variants = {"the run's own": base}
    sentence = f"The {NOUNS[run.operator]} of {{a}} and {{b}} is "
    for name, text in (*zip(BUILT_IN, BUILT_IN, strict=True), ("sentence", sentence)):
        if (other := make_template(text, base.operator, context.tokenizer, run.chat)).text != template.text:
            variants[f"template: {name}"] = replace(base, template=other)
    for name, operator in OPERATORS.items():
        if name != run.operator:
            other = make_template(template.name or "few-shot", operator, context.tokenizer, run.chat)
            reusable = template.names_operator and not template.name
            variants[f"operator: {name}"] = Variant(operator, base.operands, template if reusable else other)
    for digits in range(1, 5):
        variants[f"operands: {digits}-digit"] = replace(base, operands=(10 ** (digits - 1), 10**digits - 1))
    return variants | {"number words": Variant(base.operator, WORD_OPERANDS, None)}


def _draw(context: Context, operator: Operator, lo: int, hi: int) -> tuple[Problems, Problems]:
    """Distinct problems for the means, and others to judge on: none of those is in the run's fitting half."""
    sample, side = context.options.sample, hi - lo + 1
    a, b = np.divmod(context.random.choice(side**2, min(side**2, 20 * sample), replace=False), side)
    problems = Problems(operator, lo + a, lo + b)
    problems = problems.take(problems.result >= 0)
    fitting = context.problems(held_out=False, right=False)
    seen = problems.among(zip(fitting.a, fitting.b, strict=True)) & (operator == fitting.operator)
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

    def lines(some: Problems) -> list[tuple[str, str]]:
        spelled = ([number_words(n) for n in column.tolist()] for column in (some.a, some.b, some.result))
        return [
            (f"{a} {some.operator.word} {b} is", f" {result}\n")
            for a, b, result in zip(*spelled, strict=True)
        ]

    examples = "".join(map("".join, lines(Problems(problems.operator, np.array([24, 9]), np.array([12, 3])))))
    texts = [(examples + prompt, answer) for prompt, answer in lines(problems)]
    return text_prompts(context.tokenizer, texts)
