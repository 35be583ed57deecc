"""Tasks near a run's own (other wordings, operators, operand sizes, number words), and one far from it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.tasks.arithmetic import OPERATORS, Operator, Problems, find_operator
from neuroncat.catalog.tasks.templates import BUILT_IN, Template
from neuroncat.ingest.model.packing import PAD
from neuroncat.ingest.prompts.template_choice import make_template
from neuroncat.ingest.prompts.tokens import tokenize
from neuroncat.ingest.studies.items import Items, Pairs
from neuroncat.ingest.studies.lab import Lab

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
class Task:
    name: str
    fitting: Items  # gives the means
    items: Items
    cases: dict[str, np.ndarray]  # parts of the items that get figures of their own

    @classmethod
    def of(cls, name: str, halves: tuple[Pairs, Pairs]) -> Self:
        return cls(name, halves[0].items, halves[1].items, {})


@dataclass(frozen=True)
class Variant:
    operator: Operator
    operands: tuple[int, int]
    template: Template | None  # None: in number words


def related_tasks(lab: Lab) -> Iterator[Task]:
    """Right and wrong prompts alike count. A task that this model cannot be asked is left out, with a note."""
    for name, variant in _variants(lab).items():
        try:
            halves = _draw(lab, variant.operator, *variant.operands)
            fitting, items = (_written(lab, variant.template, half) for half in halves)
        except NeuroncatError as error:
            lab.note(f"Left out, {name}: {error}.")
        else:
            yield Task(name, fitting, items, carries(halves[1]))


def unrelated_text(lab: Lab) -> Task | None:
    """Next-token prediction on plain English: an item for each token after a sentence's first word."""
    try:
        parts = [text.partition(" ") for text in SENTENCES]
        whole = Items.from_text(lab.tokenizer, [(first, space + rest) for first, space, rest in parts])
        lab.runner.check_context(whole.sequences())
    except NeuroncatError as error:
        lab.note(f"There is no control on unrelated text: {error}.")
        return None
    sentence, position = np.nonzero(whole.predicting)
    items = whole.take(sentence)
    items = replace(
        items, tokens=np.where(items.depth <= position[:, None] + 1, items.tokens, PAD), starts=position + 1
    )
    return Task("unrelated text", items.take(sentence % 3 == 0), items.take(sentence % 3 != 0), {})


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


def _variants(lab: Lab) -> dict[str, Variant]:
    """Each differs from the run in one way, as far as its template allows."""
    run, template = lab.subject.run, lab.subject.template
    own = Variant(find_operator(run.operator), (run.operand_lo, run.operand_hi), template)
    variants = {"the run's own": own}
    sentence = f"The {NOUNS[run.operator]} of {{a}} and {{b}} is "
    for name, text in (*zip(BUILT_IN, BUILT_IN, strict=True), ("sentence", sentence)):
        if (other := make_template(text, own.operator, lab.tokenizer, run.chat)).text != template.text:
            variants[f"template: {name}"] = replace(own, template=other)
    for name, operator in OPERATORS.items():
        if name != run.operator:
            other = make_template(template.name or "few-shot", operator, lab.tokenizer, run.chat)
            reusable = template.names_operator and not template.name
            variants[f"operator: {name}"] = Variant(operator, own.operands, template if reusable else other)
    for digits in range(1, 5):
        variants[f"operands: {digits}-digit"] = replace(own, operands=(10 ** (digits - 1), 10**digits - 1))
    return variants | {"number words": Variant(own.operator, WORD_OPERANDS, None)}


def _draw(lab: Lab, operator: Operator, lo: int, hi: int) -> tuple[Problems, Problems]:
    """Distinct problems for the means, and others to judge on: none of those is in the run's fitting half."""
    sample, side = lab.options.sample, hi - lo + 1
    a, b = np.divmod(lab.random.choice(side**2, min(side**2, 20 * sample), replace=False), side)
    problems = Problems(operator, lo + a, lo + b)
    problems = problems.take(problems.result >= 0)
    fitting = lab.problems(held_out=False, right=False)
    seen = problems.among(zip(fitting.a, fitting.b, strict=True)) & (operator == fitting.operator)
    judged = np.flatnonzero(~seen)[: min(sample, len(problems) * 2 // 3)]
    if not len(judged):
        raise NeuroncatError("it has too few problems")
    others = np.setdiff1d(np.arange(len(problems)), judged)[: -(-sample // 2)]
    return problems.take(others), problems.take(judged)


def _written(lab: Lab, template: Template | None, problems: Problems) -> Items:
    tokenizer = lab.tokenizer
    items = (
        Items.of(tokenizer, tokenize(tokenizer, template, problems)) if template else _in_words(lab, problems)
    )
    lab.runner.check_context(items.sequences())
    return items


def _in_words(lab: Lab, problems: Problems) -> Items:
    """After two examples. The line break is part of the answer, or "forty" would pass for "forty-two"."""

    def lines(some: Problems) -> list[tuple[str, str]]:
        spelled = ([number_words(n) for n in column.tolist()] for column in (some.a, some.b, some.result))
        return [
            (f"{a} {some.operator.word} {b} is", f" {result}\n")
            for a, b, result in zip(*spelled, strict=True)
        ]

    examples = "".join(map("".join, lines(Problems(problems.operator, np.array([24, 9]), np.array([12, 3])))))
    return Items.from_text(lab.tokenizer, [(examples + prompt, answer) for prompt, answer in lines(problems)])
