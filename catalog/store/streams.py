"""The result of a query, taken from DuckDB a page at a time while it is written out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import duckdb

from neuroncat.catalog.errors import NeuroncatError, first_line
from neuroncat.catalog.store.formats import Page, Pages, Tabular

if TYPE_CHECKING:
    import pyarrow as pa

PAGE_ROWS = 2048  # DuckDB's own unit
GROUP_ROWS = 122_880  # of a Parquet file, which packs badly in small groups


@dataclass(eq=False)
class Stream(Tabular):
    """It can be written once, inside the block of `Catalog.stream` and before the block's next query."""

    columns: list[str]
    result: duckdb.DuckDBPyConnection
    begun: bool = False
    dropped: bool = False  # DuckDB has let its rows go, and would say that there are no more

    def pages(self) -> tuple[list[str], Pages]:
        def fetched() -> Iterator[Page]:
            yield self._page()
            while page := self._page():
                yield page

        self._begin()
        return self.columns, fetched()

    def arrow(self, rows: int | None = None) -> "pa.RecordBatchReader":
        import pyarrow as pa

        self._begin()
        reader = self.result.to_arrow_reader(rows or GROUP_ROWS)

        def fetched() -> Iterator[pa.RecordBatch]:
            try:
                yield from (batch.rename_columns(self.columns) for batch in reader)
            except OSError as error:  # as Arrow hands on any error of DuckDB's
                raise NeuroncatError(
                    f"the query failed part of the way through: {first_line(error)}"
                ) from error
            self._check_current()

        schema = reader.schema.empty_table().rename_columns(self.columns).schema
        return pa.RecordBatchReader.from_batches(schema, fetched())

    def _page(self) -> Page:
        self._check_current()
        return self.result.fetchmany(PAGE_ROWS)

    def _begin(self) -> None:
        self._check_current()
        if self.begun:
            raise NeuroncatError("a stream can be read only once: call `stream` again")
        self.begun = True

    def _check_current(self) -> None:
        if self.dropped:
            raise NeuroncatError("a stream must be read inside its block, and before any other query there")
