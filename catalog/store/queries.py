"""Queries on a catalog file: one SELECT at a time, and its result as rows, arrays, a frame or a stream."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb
import numpy as np
from sqlalchemy import Connection

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store import file
from neuroncat.catalog.store.literals import filled_in
from neuroncat.catalog.store.paths import DEFAULT_PATH
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.sql_errors import translated
from neuroncat.catalog.store.streams import Stream

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


class Database:
    """The part of `Catalog` that knows nothing of its tables."""

    def __init__(self, path: str | PathLike[str] = DEFAULT_PATH) -> None:
        self.path = Path(path).expanduser()
        self._open = threading.local()

    def __repr__(self) -> str:
        return f"Catalog({str(self.path)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Database) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    @contextmanager
    def session(self, write: bool = False) -> Iterator[Connection]:
        """Make the calls inside the block share one connection and one transaction."""
        if connection := getattr(self._open, "connection", None):
            if write and not self._open.write:
                raise NeuroncatError(
                    "this call writes, and the block around it only reads: use `catalog.session(write=True)`"
                )
            yield connection
            return
        with file.connect(self.path, write) as connection:
            self._open.connection, self._open.write = connection, write
            try:
                yield connection
            finally:
                self._open.connection = None

    def sql(self, query: str, /, **parameters: Any) -> Rows:
        """The rows of one SELECT. `$name` in the query stands for the keyword argument `name`."""
        with self._selecting(query, parameters) as (connection, query, bound):
            result = connection.exec_driver_sql(query, bound or None)
            columns = _distinct(list(result.keys()))
            return Rows((dict(zip(columns, row, strict=True)) for row in result.fetchall()), columns)

    def frame(self, query: str, /, **parameters: Any) -> "pd.DataFrame":
        """The same as a pandas DataFrame."""
        with self._selecting(query, parameters) as (connection, query, bound):
            return file.driver(connection).execute(query, bound).df()

    def arrays(self, query: str, /, **parameters: Any) -> dict[str, np.ndarray]:
        """The same as a numpy array for each column."""
        with self._selecting(query, parameters) as (connection, query, bound):
            return dict(file.driver(connection).execute(query, bound).fetchnumpy())

    def arrow(self, query: str, /, **parameters: Any) -> "pa.Table":
        """The same as an Arrow table."""
        with self._selecting(query, parameters) as (connection, query, bound):
            return file.driver(connection).execute(query, bound).to_arrow_table()

    @contextmanager
    def stream(self, query: str, /, **parameters: Any) -> Iterator[Stream]:
        """The same, to `save` or `write` inside the block without holding it in memory."""
        with self._selecting(query, parameters) as (connection, query, bound):
            result = file.driver(connection).execute(query, bound)
            self._open.stream = Stream(_distinct([name for name, *_ in result.description]), result)
            try:
                yield self._open.stream
            finally:
                self._drop_stream()

    def _drop_stream(self) -> None:
        """A connection holds one result at a time."""
        if stream := vars(self._open).pop("stream", None):
            stream.dropped = True

    @contextmanager
    def _selecting(self, query: str, parameters: Row) -> Iterator[tuple[Connection, str, Row]]:
        if query.lower().rstrip("; \n").split() == ["show", "tables"]:  # our views hide the file's copies
            query = "SELECT DISTINCT name FROM (SHOW TABLES) ORDER BY name"
        bound = {name: x.tolist() if isinstance(x, np.generic) else x for name, x in parameters.items()}
        # Even on a read-only connection, COPY can overwrite the catalog: only a SELECT gets through.
        if switch := re.search(r"\benable_(logging|profiling)\b", query, re.IGNORECASE):
            raise NeuroncatError(f"the catalog only reads, and {switch[0]} changes a setting")
        with self.session() as connection, translated(self.path):
            self._drop_stream()
            kinds = [statement.type for statement in file.driver(connection).extract_statements(query)]
            if kinds != [duckdb.StatementType.SELECT]:
                given = " and ".join(kind.name for kind in kinds) or "nothing"
                raise NeuroncatError(f"the catalog answers one SELECT at a time, and this is {given}")
            yield connection, *filled_in(query, bound)


def _distinct(names: list[str]) -> list[str]:
    """Column names with repeats numbered, so that no column is lost in a dict."""
    if len(set(names)) == len(names):
        return names
    seen: list[str] = []
    for name in names:
        candidates = (name, *(f"{name}_{number}" for number in range(1, len(names) + 1)))
        seen.append(next(new for new in candidates if new not in seen and (new == name or new not in names)))
    return seen
