"""The tasks that need no file. Each has the keys of a task file."""

import re
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Operator:
    """A task that is written with a sign between its operands, which a template can call {op} or {word}."""

    name: str
    symbol: str
    word: str
    spellings: tuple[str, ...]
    result: str
    examples: str  # for the few-shot template

    @property
    def signs(self) -> tuple[str, ...]:
        return self.word, *self.spellings, self.symbol


# SQL and Python round a negative quotient in opposite ways, so division leaves negative operands out.
OPERATORS = {
    operator.name: operator
    for operator in (
        Operator("add", "+", "plus", (), "a + b", "12 + 25 = 37\n41 + 8 = 49\n"),
        Operator("sub", "-", "minus", ("−", "–"), "if(a >= b, a - b, NULL)", "37 - 12 = 25\n49 - 8 = 41\n"),
        Operator("mul", "*", "times", ("×", "x", "·"), "a * b", "12 * 4 = 48\n7 * 8 = 56\n"),
        Operator(
            "div",
            "/",
            "divided by",
            ("÷", "//"),
            "if(a >= 0 AND b > 0, a // b, NULL)",
            "84 / 7 = 12\n45 / 8 = 5\n",  # the second shows that remainders are dropped
        ),
        Operator(
            "remainder",
            "%",
            "modulo",
            ("mod",),
            "if(a >= 0 AND b > 0, a % b, NULL)",
            "38 % 7 = 3\n45 % 8 = 5\n",
        ),
    )
}
WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
MONTHS = [
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
]


def _cycle(words: list[str], unit: str, steps: str) -> dict[str, Any]:
    """So many days or months after a named one."""
    asked, size = f"{{b}} {unit}s after {{a}} is", len(words)
    examples = "".join(
        f"{asked.format(a=words[a], b=b)} {words[(a + b) % size]}.\n" for a, b in ((4, 2), (1, size + 3))
    )
    return {
        "a": words,
        "b": steps,
        "result": f"((a + b) % {size} + {size}) % {size}",
        "answers": [f" {word}" for word in words],
        "question": "{a} + {b}",
        "template": [
            asked,
            examples + asked,
            f"Question: What {unit} is {{b}} {unit}s after {{a}}?\nAnswer:",
        ],
    }


_TASKS: dict[str, dict[str, Any]] = {
    **{
        name: {"result": operator.result, "question": f"{{a}} {operator.symbol} {{b}}"}
        for name, operator in OPERATORS.items()
    },
    "larger": {"result": "greatest(a, b)", "question": "max({a}, {b})"},
    "weekdays": _cycle(WEEKDAYS, "day", "1-30"),
    "months": _cycle(MONTHS, "month", "1-36"),
}
NAMES = (*OPERATORS, "add-mod-N", "larger", "weekdays", "months")


def built_in(text: str) -> dict[str, Any] | None:
    """The keys of the task with this name or sign, if there is one."""
    name = text.strip().lower()
    name = next((each.name for each in OPERATORS.values() if name in each.signs), name)
    if (modular := re.fullmatch(r"add-mod-([1-9]\d{0,3})", name)) and (size := int(modular[1])) > 1:
        return {
            "name": name,
            "a": range(size),
            "b": range(size),
            "result": f"((a + b) % {size} + {size}) % {size}",
            "question": f"({{a}} + {{b}}) % {size}",
        }
    return {"name": name, "a": "0-99", "b": "0-99"} | _TASKS[name] if name in _TASKS else None
