"""Python values as SQL text, for where a bound parameter will not do."""

import math
import re
from typing import Any

import duckdb
import numpy as np
from sqlalchemy import ClauseElement
from sqlalchemy.engine.default import DefaultDialect

from neuroncat.catalog.errors import NeuroncatError

_PARAMETER = re.compile(rb"\$([A-Za-z_]\w*)(?![\w$\x80-\xff])")


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''").replace("\0", "") + "'"


def filled_in(query: str, parameters: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The query with each plain `$name` written out, and the parameters that are left to bind.

    DuckDB imports pandas to bind any value, which takes longer than most commands' own work.
    """
    texts = {name: text for name, value in parameters.items() if (text := _literal(value))}
    if not texts or not query.replace("\n", " ").isprintable():
        return query, parameters
    encoded, pieces, end, used = query.encode(), [], 0, set()
    for start, _ in duckdb.tokenize(query):  # so that a dollar sign in a string or a comment stays
        if (found := _PARAMETER.match(encoded, start)) and (name := found[1].decode()) in texts:
            pieces += [encoded[end:start].decode(), f" {texts[name]} "]
            end = found.end()
            used.add(name)
    return "".join([*pieces, encoded[end:].decode()]), {k: v for k, v in parameters.items() if k not in used}


def _literal(value: Any) -> str | None:
    """None unless DuckDB reads the text as it would the bound value."""
    if value is None or type(value) is bool:
        return "NULL" if value is None else str(value)
    if type(value) is int and abs(value) < 2**63:
        return str(value) if value >= 0 else f"({value})"
    if type(value) is float and not math.isnan(value):
        return f"CAST('{value!r}' AS DOUBLE)"
    if type(value) is str and value.isprintable():
        return quoted(value)
    if type(value) is list and len(set(map(type, value)) - {type(None)}) <= 1:
        items = list(map(_literal, value))
        return None if None in items else f"[{', '.join(map(str, items))}]"
    return None


def as_text(expression: ClauseElement) -> str:
    """SQL that was built with SQLAlchemy, with its values written out, so that it can be shown as well as run."""
    dialect = DefaultDialect(paramstyle="named", supports_native_boolean=True)
    return str(expression.compile(dialect=dialect, compile_kwargs={"literal_binds": True})).replace("\0", "")


def listed(columns: str, rows: Any) -> str:
    """Rows of whole numbers as a subquery, with these columns, such as "layer, neuron", and each row's `position`.

    DuckDB binds a list slowly, a number at a time, but is quick to cast its text.
    """
    names = columns.split(", ")
    values = np.array(rows, dtype=np.int64)
    if values.size != len(values) * len(names):
        raise NeuroncatError(f"each of these must be ({columns}), and {values[0].tolist()} is not")
    values = values.reshape(-1, len(names))
    lists = (
        f"unnest('{own.tolist()}'::BIGINT[]) AS {name}" for name, own in zip(names, values.T, strict=True)
    )
    return f"(SELECT {', '.join(lists)}, unnest(range({len(values)})) AS position)"
