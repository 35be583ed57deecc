"""Python values as SQL text, for where a bound parameter will not do."""

from typing import Any

import numpy as np
from sqlalchemy import ClauseElement
from sqlalchemy.engine.default import DefaultDialect

from neuroncat.catalog.errors import NeuroncatError


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''").replace("\0", "") + "'"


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
