"""Rows of results, and their three printed forms."""

import csv
import io
import json
import math
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]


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
