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


@dataclass(frozen=True)
class Stream(Tabular):
    """It can be written once, inside the block of `Catalog.stream`."""

    columns: list[str]
    result: duckdb.DuckDBPyConnection

    def pages(self) -> tuple[list[str], Pages]:
        def fetched() -> Iterator[Page]:
            yield self.result.fetchmany(PAGE_ROWS)
            while page := self.result.fetchmany(PAGE_ROWS):
                yield page

        return self.columns, fetched()

    def arrow(self, rows: int = GROUP_ROWS) -> "pa.RecordBatchReader":
        import pyarrow as pa

        reader = self.result.to_arrow_reader(rows)

        def fetched() -> Iterator[pa.RecordBatch]:
            try:
                yield from (batch.rename_columns(self.columns) for batch in reader)
            except OSError as error:  # as Arrow hands on any error of DuckDB's
                raise NeuroncatError(
                    f"the query failed part of the way through: {first_line(error)}"
                ) from error

        schema = reader.schema.empty_table().rename_columns(self.columns).schema
        return pa.RecordBatchReader.from_batches(schema, fetched())
