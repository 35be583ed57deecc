"""The forms that rows are written in. Each takes a page of rows at a time, so a result need never be whole in memory.

Text may be a stranger's, so each form escapes whatever its reader would run or typeset.
"""

import csv
import io
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from neuroncat.catalog.errors import NeuroncatError, first_line, option
from neuroncat.catalog.store import paths

if TYPE_CHECKING:
    import pyarrow as pa

Page = Sequence[Sequence[Any]]  # [rows, columns]
Pages = Iterable[Page]  # at least one, which alone may be empty
ENDINGS = {
    "table": ".txt",
    "csv": ".csv",
    "json": ".json",
    "parquet": ".parquet",
    "markdown": ".md",
    "latex": ".tex",
}
# Marks, tags, entities and mathematics, and the signs by which GitHub makes a link of bare text.
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|~$&@]|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "#$%&_{}"}
    | {
        sign: f"{{{sign}}}" for sign in "[*-`'"
    }  # the end of a line reads the first two, and the rest form ligatures
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


class Tabular(ABC):
    """Anything that has rows: a list of them, or a query that is still running."""

    @abstractmethod
    def pages(self) -> tuple[list[str], Pages]:
        """The columns' names, and the rows."""

    @abstractmethod
    def arrow(self) -> "pa.RecordBatchReader":
        """The rows, with a type for each column."""

    def write(self, out: BinaryIO, form: str) -> None:
        if form == "parquet":
            _parquet(self, out)
        elif form in _TEXTS:
            out.writelines(piece.encode() for piece in _TEXTS[form](*self.pages()))
        else:
            raise NeuroncatError(f"unknown format {form!r}: choose from {', '.join(ENDINGS)}")

    def save(self, path: str | PathLike[str], format: str | None = None, overwrite: bool = False) -> None:
        """Write a file, by default in the format that its ending names."""
        if not (form := format_of(path := Path(path), format)):
            raise NeuroncatError(
                f"{path} ends in none of {', '.join(ENDINGS.values())}: rename it, or pass {option('format')}"
            )
        with paths.drafting(path, overwrite) as draft, draft.open("wb") as out:
            self.write(out, form)

    def to_table(self) -> str:
        return self._written("table").decode()

    def to_csv(self) -> str:
        """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
        return self._written("csv").decode()

    def to_json(self) -> str:
        return self._written("json").decode()

    def to_markdown(self) -> str:
        return self._written("markdown").decode()

    def to_latex(self) -> str:
        """A `tabular`, for a document that uses the package booktabs."""
        return self._written("latex").decode()

    def to_parquet(self) -> bytes:
        return self._written("parquet")

    def _written(self, form: str) -> bytes:
        self.write(out := io.BytesIO(), form)
        return out.getvalue()


def format_of(path: Path, asked: str | None, endings: dict[str, str] = ENDINGS) -> str | None:
    """The format that was asked for, or else the one that the file's ending names. The two may not disagree."""
    named = [form for form, ending in endings.items() if ending == path.suffix.lower()]
    if asked and named and asked not in named and named != ["table"]:  # any text may go in a .txt
        raise NeuroncatError(f"{path} is named as {named[0]}, but {option('format')} is {asked}")
    return asked or next(iter(named), None)


def printable(text: str) -> str:
    """The text with line breaks and terminal control codes spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shown(value: Any) -> str:
    """A value as people read it: rounded, and on one line."""
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.1f}"
    if isinstance(value, list):
        return f"[{', '.join(repr(item) if isinstance(item, str) else shown(item) for item in value)}]"
    if isinstance(value, str) and value != value.strip(" "):
        return repr(value)  # a token's space is part of it
    return "" if value is None else printable(str(value))


def numeric_columns(columns: Sequence[str], page: Page) -> list[bool]:
    return [any(isinstance(row[at], float | int | Decimal) for row in page) for at in range(len(columns))]


def _table(columns: list[str], pages: Pages) -> Iterator[str]:
    """Each page sets the widths of its own columns."""
    from tabulate import tabulate

    for turn, page in enumerate(pages):
        align = ["right" if number else "left" for number in numeric_columns(columns, page)] if page else None
        cells = [[shown(value) for value in row] for row in page]
        text = tabulate(cells, list(map(printable, columns)), disable_numparse=True, colalign=align) + "\n"
        yield text.split("\n", 2)[2] if turn else text


def _csv(columns: list[str], pages: Pages) -> Iterator[str]:
    def lines(rows: Page) -> str:
        csv.writer(out := io.StringIO(), lineterminator="\n").writerows(map(_inert, row) for row in rows)
        return out.getvalue()

    for turn, page in enumerate(pages):
        yield lines(page if turn else [columns, *page])


def _json(columns: list[str], pages: Pages) -> Iterator[str]:
    for turn, page in enumerate(pages):
        if not page:
            yield "[]\n"
            return
        rows = [dict(zip(columns, map(_jsonable, row), strict=True)) for row in page]
        yield ("," if turn else "[") + json.dumps(rows, indent=2, ensure_ascii=False, default=str)[1:-2]
    yield "\n]\n"


def _markdown(columns: list[str], pages: Pages) -> Iterator[str]:
    def line(values: Sequence[Any]) -> str:
        return "| " + " | ".join(_MARKDOWN.sub(r"\\\g<0>", shown(value)) for value in values) + " |\n"

    for turn, page in enumerate(pages):
        if not turn:
            rules = ("---:" if number else "---" for number in numeric_columns(columns, page))
            yield f"{line(columns)}|{'|'.join(rules)}|\n"
        yield "".join(map(line, page))


def _latex(columns: list[str], pages: Pages) -> Iterator[str]:
    def cell(value: Any) -> str:
        if isinstance(value, float | int | Decimal):
            return shown(value).replace("-", "$-$")
        return shown(value).translate(_LATEX)

    def line(values: Sequence[Any]) -> str:
        return " & ".join(map(cell, values)) + " \\\\\n"

    for turn, page in enumerate(pages):
        if not turn:
            align = "".join("r" if number else "l" for number in numeric_columns(columns, page)) or "l"
            yield f"\\begin{{tabular}}{{{align}}}\n\\toprule\n{line(columns)}\\midrule\n"
        yield "".join(map(line, page))
    yield "\\bottomrule\n\\end{tabular}\n"


def _parquet(rows: Tabular, out: BinaryIO) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    try:
        batches = rows.arrow()
        with ParquetWriter(out, batches.schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
    except (pa.ArrowException, OverflowError) as error:
        raise NeuroncatError(f"these rows cannot be written as Parquet: {first_line(error)}") from error


_TEXTS: dict[str, Callable[[list[str], Pages], Iterator[str]]] = {
    "table": _table,
    "csv": _csv,
    "json": _json,
    "markdown": _markdown,
    "latex": _latex,
}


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
