"""What schema.sql defines."""

import re
from functools import cache
from importlib.resources import files


def text() -> str:
    return (files("neuroncat") / "schema.sql").read_text(encoding="utf-8")


@cache
def definitions(kind: str) -> dict[str, str]:
    """Each TABLE's or VIEW's statement, from after its name."""
    return dict(re.findall(rf"^CREATE {kind} (\w+) (.*?);$", text(), re.DOTALL | re.MULTILINE))


def tables_with(column: str) -> list[str]:
    return [name for name, columns in definitions("TABLE").items() if f"\n    {column} " in columns]
