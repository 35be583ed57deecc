"""Prompt templates: text with {a}, {b} and, if it is to serve several operators, {op}."""

import re
from dataclasses import dataclass

from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.catalog.tasks.arithmetic import OPERATORS, Operator

BUILT_IN = ("bare", "spaced", "few-shot", "worded")
MAX_LENGTH = 20_000
_FIELD = re.compile(r"\{(a|b|op|word)\}")
_EXAMPLES = {
    "add": "12 + 25 = 37\n41 + 8 = 49\n",
    "sub": "37 - 12 = 25\n49 - 8 = 41\n",
    "mul": "12 * 4 = 48\n7 * 8 = 56\n",
    "div": "84 / 7 = 12\n45 / 8 = 5\n",  # the second shows that remainders are dropped
}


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
    def find(cls, text: str, operator: Operator) -> "Template":
        """A built-in by name, or the user's own text, in which a typed \\n is a line break."""
        built_in = {
            "bare": "{a}{op}{b}=",
            "spaced": "{a} {op} {b} = ",
            "few-shot": _EXAMPLES[operator.name] + "{a} {op} {b} = ",
            "worded": "Question: What is {a} {word} {b}?\nAnswer: ",
        }
        if (name := text.strip().lower()) in built_in:
            return cls(built_in[name], name)
        return cls(re.sub(r"\\(\\|n)", lambda escape: "\n" if escape[1] == "n" else "\\", text))

    @property
    def names_operator(self) -> bool:
        return "{op}" in self.text or "{word}" in self.text

    def check_suits(self, operator: Operator) -> None:
        """Refuse a template that asks for another number than the result: right answers would count as wrong."""
        if field := re.search(r"\{(result|answer)\}", self.text):
            raise NeuroncatError(f"the answer follows the template by itself: remove {field[0]}")
        typed = self._typed(operator)
        turned = re.search(r"\{b\}\s*\{(op|word)\}\s*\{a\}", self.text) or (
            typed and typed[0].startswith("{b}")
        )
        if turned and operator.name in ("sub", "div"):
            raise NeuroncatError(f"the result is a {operator.symbol} b, so the template must put {{a}} first")
        for other in OPERATORS.values():
            if not self.names_operator and not self._typed(operator) and self._typed(other):
                raise NeuroncatError(
                    f"the template says {other.name} but the run is {operator.name}:"
                    f" set {option('ops')} to {other.name}, or write {{op}}"
                )

    def _typed(self, operator: Operator) -> re.Match[str] | None:
        typed = "|".join(map(re.escape, (operator.word, *operator.spellings, operator.symbol)))
        return re.search(rf"\{{[ab]\}}\s*({typed})\s*\{{[ab]\}}", self.text)

    def fill(self, operator: Operator, a: list[int], b: list[int]) -> list[str]:
        parts = _FIELD.split(self.text)
        fields = {"a": "{0}", "b": "{1}", "op": operator.symbol, "word": operator.word}
        parts[::2] = [part.replace("{", "{{").replace("}", "}}") for part in parts[::2]]
        parts[1::2] = [fields[field] for field in parts[1::2]]
        return list(map("".join(parts).format, a, b))

    def spans(self, operator: Operator, a: int, b: int) -> dict[str, list[tuple[int, int]]]:
        """Where "a", "operator" and "b" stand in the filled text, as (start, end) characters."""
        parts = _FIELD.split(self.text)
        if not self.names_operator and (typed := self._typed(operator)):
            before, after = self.text[: typed.start(1)], self.text[typed.end(1) :]
            parts = [*_FIELD.split(before), typed[1], *_FIELD.split(after)]
        values = {"a": str(a), "b": str(b), "op": operator.symbol, "word": operator.word}
        spans: dict[str, list[tuple[int, int]]] = {"a": [], "operator": [], "b": []}
        at = 0
        for index, part in enumerate(parts):
            length = len(values.get(part, part) if index % 2 else part)
            if index % 2:
                spans[part if part in spans else "operator"].append((at, at + length))
            at += length
        return spans
