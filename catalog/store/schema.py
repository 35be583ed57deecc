"""What schema.sql defines, as DuckDB itself reads it."""

import re
from functools import cache
from importlib.resources import files

import duckdb

VERSION = 2


def text() -> str:
    return (files("neuroncat") / "schema.sql").read_text(encoding="utf-8")


@cache
def definitions(kind: str) -> dict[str, str]:
    """Each TABLE's or VIEW's statement, from after its name."""
    found = (
        re.search(rf"CREATE {kind} (\w+) (.*)", each.query, re.DOTALL)
        for each in duckdb.extract_statements(text())
    )
    return {match[1]: match[2] for match in found if match}


@cache
def columns() -> dict[str, dict[str, str]]:
    """For each table, the type of each column."""
    with duckdb.connect() as blank:
        blank.execute(text())
        return {
            name: dict(row[:2] for row in blank.execute(f"DESCRIBE {name}").fetchall())
            for name in definitions("TABLE")
        }


def tables_with(column: str) -> list[str]:
    return [name for name, types in columns().items() if column in types]
