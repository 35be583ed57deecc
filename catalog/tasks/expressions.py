"""Working out a task's results and variables, once, from SQL or from a Python function."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from neuroncat.catalog.errors import NeuroncatError, first_line
from neuroncat.catalog.store import console, file
from neuroncat.catalog.store.literals import listed
from neuroncat.catalog.store.reader import Catalog

Expression = str | Callable[[int, int], Any]
Columns = Mapping[str, np.ndarray]  # what an expression may read: a and b, and for a variable the result
LARGEST = {int: 10**18, float: 2**53}  # a float beyond this has lost its last digits


def evaluate(
    key: str, expression: Expression, columns: Columns, trusted: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """A whole number for each pair, and which pairs have one. Only neuroncat's own SQL is `trusted`."""
    pairs = list(zip(columns["a"].tolist(), columns["b"].tolist(), strict=True))
    if isinstance(expression, str):
        key = f"{key} {expression!r}"
        values = _from_sql(key, expression, columns, trusted)
    elif callable(expression):
        values = [_from_function(key, expression, *pair) for pair in pairs]
    else:
        raise NeuroncatError(f"{key} must be SQL in quotes, such as 'a + b', not {expression!r}")
    if len(values) != len(pairs):
        raise NeuroncatError(f"{key} must give one value for each pair")
    for (a, b), value in zip(pairs, values, strict=True):
        if fault := _fault(value):
            raise NeuroncatError(f"{key} gives {value!r:.40} for a = {a}, b = {b}: {fault}")
    known = np.array([value is not None for value in values], dtype=bool)
    return np.array([int(value or 0) for value in values], dtype=np.int64), known


def _fault(value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, int | float):
        return "it must be a whole number, and words belong in `answers`"
    if isinstance(value, float) and not value.is_integer():
        return "it must be a whole number, so divide with //"
    too_large = abs(value) > LARGEST[float if isinstance(value, float) else int]
    return "that is too large to be exact" if too_large else None


def _from_function(key: str, function: Callable[[int, int], Any], a: int, b: int) -> object:
    try:
        value = function(a, b)
    except Exception as error:
        raise NeuroncatError(f"{key} fails for a = {a}, b = {b}: {first_line(error)}") from error
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _from_sql(key: str, expression: str, columns: Columns, trusted: bool) -> list[Any]:
    rows = np.column_stack([*columns.values()])
    query = (
        'SELECT list("value" ORDER BY position) AS found FROM'
        f' (SELECT position, ({expression}\n) AS "value" FROM {listed(", ".join(columns), rows)})'
    )
    if trusted:
        with duckdb.connect() as blank:
            return blank.execute(query).fetchall()[0][0]
    # A task file may be a stranger's, so its SQL runs as a query typed into the app does, on an empty catalog.
    limits = console.Limits(30 + len(rows) / 20_000, 1000 + len(rows) // 1000, 1, 1000 + 100 * len(rows))
    with tempfile.TemporaryDirectory(prefix="neuroncat-") as folder:
        file.create(path := Path(folder) / "empty.duckdb")
        try:
            answer, _ = console.query(Catalog(path), query, limits)
        except NeuroncatError as error:
            raise NeuroncatError(f"{key} cannot be worked out from {', '.join(columns)}: {error}") from error
    found = answer[0].get("found") if answer else None
    return found if isinstance(found, list) else []
