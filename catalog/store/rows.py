"""Rows of results, their printed forms, and the HTML in which a notebook shows any result."""

import csv
import io
import json
import math
from collections.abc import Iterable, Sequence
from decimal import Decimal
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from neuroncat.catalog.store.grids import Grid

Row = dict[str, Any]
ROWS_SHOWN = 50  # in a notebook
LONGEST_REPR = 200
_NO_MATH = "tex2jax_ignore mathjax_ignore"  # or Jupyter would typeset any text between dollar signs


class Rows(list[Row]):
    """A list of dicts that knows its columns even when it is empty."""

    def __init__(self, rows: Iterable[Row] = (), columns: Sequence[str] | None = None) -> None:
        super().__init__(rows)
        self.columns = list(dict.fromkeys(key for row in self for key in row) if columns is None else columns)

    def frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(list(self), columns=self.columns)

    def to_json(self) -> str:
        return json.dumps(_jsonable(list(self)), indent=2, ensure_ascii=False, default=str) + "\n"

    def to_csv(self) -> str:
        """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
        out = io.StringIO()
        lines: list[list[Any]] = [
            self.columns,
            *([row.get(column) for column in self.columns] for row in self),
        ]
        csv.writer(out, lineterminator="\n").writerows([_inert(value) for value in line] for line in lines)
        return out.getvalue()

    def to_table(self) -> str:
        from tabulate import tabulate

        cells = [[_shown(row.get(column)) for column in self.columns] for row in self]
        numeric = [any(isinstance(row.get(name), float | int) for row in self[:50]) for name in self.columns]
        align = ["right" if number else "left" for number in numeric] if self else None
        headers = [printable(column) for column in self.columns]
        return tabulate(cells, headers, disable_numparse=True, colalign=align) + "\n"

    def __repr__(self) -> str:
        first = f"first {self[0]}" if self else f"columns {', '.join(self.columns) or 'unknown'}"
        return one_line(f"Rows: {len(self):,}, {first}")

    def _repr_html_(self) -> str:
        def line(tag: str, values: Iterable[Any]) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(_shown(value))}</{tag}>" for value in values) + "</tr>"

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


def printable(text: str) -> str:
    """The text with line breaks and terminal control codes spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.1f}"
    if isinstance(value, list):
        return f"[{', '.join(repr(item) if isinstance(item, str) else _shown(item) for item in value)}]"
    if isinstance(value, str) and value != value.strip(" "):
        return repr(value)  # a token's space is part of it
    return "" if value is None else printable(str(value))


def _inert(value: Any) -> Any:
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
    )


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value
