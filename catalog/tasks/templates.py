"""Prompt templates: text with {a}, {b} and, if it is to serve several operators, {op}."""

import re
from dataclasses import dataclass

import numpy as np

from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.catalog.tasks.built_in import OPERATORS, Operator
from neuroncat.catalog.tasks.task import PLAIN_PAIR, Problems, Task

BUILT_IN = ("bare", "spaced", "few-shot", "worded")
MAX_LENGTH = 20_000
_FIELD = re.compile(r"\{(a|b|op|word)\}")


@dataclass(frozen=True)
class Template:
    """The answer follows the text directly, so a space before it belongs in the text."""

    text: str
    name: str | None = None
    chat: bool = False  # the text is chat markup, which has its own start token
    start_token: bool = True  # plain text gets one, unless it spells one itself

    def __post_init__(self) -> None:
        if len(self.text) > MAX_LENGTH:
            raise NeuroncatError(
                f"the template has {len(self.text):,} characters; the limit is {MAX_LENGTH:,}"
            )
        if missing := [field for field in ("{a}", "{b}") if field not in self.text]:
            raise NeuroncatError(
                f"the template {self.text[:80]!r} has no {' and no '.join(missing)},"
                f" and is not one of {', '.join(BUILT_IN)}"
            )

    @classmethod
    def find(cls, text: str, task: Task) -> "Template":
        """A built-in by name, or the user's own text, in which a typed \\n is a line break."""
        if (name := text.strip().lower()) not in BUILT_IN:
            return cls(re.sub(r"\\(\\|n)", lambda escape: "\n" if escape[1] == "n" else "\\", text))
        if task.question == PLAIN_PAIR:
            raise NeuroncatError(
                f"the built-in templates cannot ask {task.name}: give {option('template')} a text with {{a}} and {{b}}"
            )
        asked = "{a} {op} {b}" if task.operator else task.question
        built_in = {
            "bare": asked.replace(" ", "") + "=",
            "spaced": f"{asked} = ",
            "few-shot": f"{_examples(task)}{asked} = ",
            "worded": f"Question: {as_sentence(task)}\nAnswer: ",
        }
        return cls(built_in[name], name)

    @property
    def names_operator(self) -> bool:
        return "{op}" in self.text or "{word}" in self.text

    def check_suits(self, task: Task) -> None:
        """Refuse a template that asks for another number than the result: right answers would count as wrong."""
        if field := re.search(r"\{(result|answer)\}", self.text):
            raise NeuroncatError(f"the answer follows the template by itself: remove {field[0]}")
        if not (operator := task.operator):
            if self.names_operator:
                raise NeuroncatError(
                    f"{task.name} has no sign for {{op}} or {{word}}: write it out in the template"
                )
            return
        typed = self._typed(operator)
        turned = re.search(r"\{b\}\s*\{(op|word)\}\s*\{a\}", self.text) or (
            typed and typed[0].startswith("{b}")
        )
        if turned and operator.name not in ("add", "mul"):
            raise NeuroncatError(f"the result is a {operator.symbol} b, so the template must put {{a}} first")
        for other in OPERATORS.values():
            if not self.names_operator and not typed and self._typed(other):
                raise NeuroncatError(
                    f"the template says {other.name} but the run is {operator.name}:"
                    f" set {option('ops')} to {other.name}, or write {{op}}"
                )

    def _typed(self, operator: Operator) -> re.Match[str] | None:
        typed = "|".join(map(re.escape, operator.signs))
        return re.search(rf"\{{[ab]\}}\s*({typed})\s*\{{[ab]\}}", self.text)

    def fill(self, problems: Problems) -> list[str]:
        parts, task = _FIELD.split(self.text), problems.task
        fields = {"a": "{0}", "b": "{1}"} | _signs(task)
        parts[::2] = [part.replace("{", "{{").replace("}", "}}") for part in parts[::2]]
        parts[1::2] = [fields[field] for field in parts[1::2]]
        return list(map("".join(parts).format, task.a.texts(problems.a), task.b.texts(problems.b)))

    def answers(self, task: Task, results: np.ndarray) -> list[str]:
        """What follows the filled text. After a space or a line break, a word needs no space of its own."""
        texts = task.answer_texts(results)
        return [text.lstrip(" ") for text in texts] if task.answers and self.text[-1].isspace() else texts

    def spans(self, task: Task, a: str, b: str) -> dict[str, list[tuple[int, int]]]:
        """Where "a", "operator" and "b" stand in the text filled with these values, as (start, end) characters."""
        parts = _FIELD.split(self.text)
        operators = [task.operator] if task.operator else OPERATORS.values()
        if not self.names_operator and (typed := next(filter(None, map(self._typed, operators)), None)):
            before, after = self.text[: typed.start(1)], self.text[typed.end(1) :]
            parts = [*_FIELD.split(before), typed[1], *_FIELD.split(after)]
        values = {"a": a, "b": b} | _signs(task)
        spans: dict[str, list[tuple[int, int]]] = {"a": [], "operator": [], "b": []}
        at = 0
        for index, part in enumerate(parts):
            length = len(values.get(part, part) if index % 2 else part)
            if index % 2:
                spans[part if part in spans else "operator"].append((at, at + length))
            at += length
        return spans


def as_sentence(task: Task) -> str:
    return f"What is {'{a} {word} {b}' if task.operator else task.question}?"


def _signs(task: Task) -> dict[str, str]:
    return {"op": task.operator.symbol, "word": task.operator.word} if task.operator else {}


def _examples(task: Task) -> str:
    """Two solved problems: an operator's own, or else two from far apart in the grid."""
    if task.operator:
        return task.operator.examples
    problems = task.problems()
    up, across = task.a.positions(problems.a) / len(task.a), task.b.positions(problems.b) / len(task.b)
    # One on each side of the diagonal, so that copying one operand does not fit both.
    nearest = [np.hypot(up - a, across - b).argmin() for a, b in ((0.27, 0.61), (0.73, 0.38))]
    some = problems.take(np.array(nearest))
    return "".join(
        f"{asked} = {answer}\n" for asked, answer in zip(some.questions(), some.answers(), strict=True)
    )
