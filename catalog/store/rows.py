"""Rows of results, and the HTML in which a notebook shows any result."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from neuroncat.catalog.store.formats import Pages, Tabular, printable, shown

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from neuroncat.catalog.store.grids import Grid

Row = dict[str, Any]
ROWS_SHOWN = 50  # in a notebook
LONGEST_REPR = 200
_NO_MATH = "tex2jax_ignore mathjax_ignore"  # or Jupyter would typeset any text between dollar signs


class Rows(list[Row], Tabular):
    """A list of dicts that knows its columns even when it is empty."""

    def __init__(self, rows: Iterable[Row] = (), columns: Sequence[str] | None = None) -> None:
        super().__init__(rows)
        self.columns = list(dict.fromkeys(key for row in self for key in row) if columns is None else columns)

    @classmethod
    def of(cls, columns: Sequence[str], values: Iterable[Sequence[Any]]) -> "Rows":
        return cls((dict(zip(columns, row, strict=True)) for row in values), columns)

    def select(self, *columns: str) -> "Rows":
        """Only these columns, in this order."""
        return self.of(columns, ([row.get(column) for column in columns] for row in self))

    def frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(list(self), columns=self.columns)

    def pages(self) -> tuple[list[str], Pages]:
        return self.columns, [[[row.get(column) for column in self.columns] for row in self]]

    def arrow(self) -> "pa.RecordBatchReader":
        import pyarrow as pa

        return pa.table({column: [row.get(column) for row in self] for column in self.columns}).to_reader()

    def __repr__(self) -> str:
        first = f"first {self[0]}" if self else f"columns {', '.join(self.columns) or 'unknown'}"
        return one_line(f"Rows: {len(self):,}, {first}")

    def _repr_html_(self) -> str:
        def line(tag: str, values: Iterable[Any]) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(shown(value))}</{tag}>" for value in values) + "</tr>"

        body = "".join(line("td", map(row.get, self.columns)) for row in self[:ROWS_SHOWN])
        table = f'<table class="{_NO_MATH}"><thead>{line("th", self.columns)}</thead><tbody>{body}</tbody></table>'
        if len(self) > ROWS_SHOWN:
            return f"{table}<p>The first {ROWS_SHOWN} of {len(self):,} rows.</p>"
        return table if self else f"{table}<p>No rows.</p>"


def one_line(text: str) -> str:
    """The text as a repr: on one line, cut short if it is long, in angle brackets."""
    text = printable(text)
    return f"<{text if len(text) <= LONGEST_REPR else text[:LONGEST_REPR].rpartition(' ')[0] + ' ...'}>"


def html_block(*parts: "str | Rows | Grid") -> str:
    """Text, tables and pictures, one below the other. Text is escaped, since a catalog may be a stranger's."""
    return "".join(
        f'<pre class="{_NO_MATH}">{escape(part)}</pre>' if isinstance(part, str) else part._repr_html_()
        for part in parts
    )
