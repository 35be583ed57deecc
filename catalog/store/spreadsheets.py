"""Reading a table as spreadsheets, pandas and Windows save it.

A CSV may have any of three separators, a title above the header, and empty rows. JSON may be a list of rows, a row on
each line, or pandas' columns.
"""

import csv
import io
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from neuroncat.catalog.errors import NeuroncatError

ENCODINGS = ["utf_8", "utf_16", "cp1252"]
NOT_TEXT = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".gz", ".zip")
MAX_BYTES = 100_000_000


@dataclass(frozen=True)
class SheetRow:
    """Cells by their column's name in lower case, with "_" for spaces. Spaces inside cells are kept."""

    where: str
    cells: dict[str, str]
    exact: bool = False  # from JSON, whose text no spreadsheet has reworded

    def whole_number(self, column: str) -> int:
        text = self.cells[column].strip()
        if match := re.fullmatch(r"(\d{1,9})(?:[.,]00?)?", text):
            return int(match[1])
        if re.fullmatch(r"\d{1,3}(?:[ \u00a0\u202f']\d{3}|,(?!000)\d{3})", text):  # 1,000 could also be 1
            return int(re.sub(r"\D", "", text))
        raise NeuroncatError(f"{self.where}: the {column} {text!r} is not a plain whole number")


def read_text(path: Path) -> str:
    if path.suffix.lower() in NOT_TEXT:
        raise NeuroncatError(f'{path} is not a text file: save it as "CSV UTF-8"')
    try:
        if path.stat().st_size > MAX_BYTES:
            raise NeuroncatError(f"{path} is larger than {MAX_BYTES // 10**6} MB")
        # No text is refused for looking odd, and none can declare another encoding.
        readings = from_bytes(
            path.read_bytes(), cp_isolation=ENCODINGS, threshold=99, preemptive_behaviour=False
        )
    except OSError as error:
        raise NeuroncatError(f"cannot read {path}: {error.strerror}") from error
    found = min(
        readings, key=lambda reading: reading.encoding == "cp1252", default=None
    )  # its own ranking garbles €
    if found is None or "\0" in str(found):
        raise NeuroncatError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8")
    if found.encoding == "cp1252" and not found.raw.isascii():
        logging.getLogger("neuroncat").warning(
            "Read %s as Windows-1252. If that garbles its letters, save it as UTF-8.", path.name
        )
    return io.StringIO(str(found), newline=None).read()


def read_json(path: Path, text: str) -> list[Any] | None:
    """The one value of a JSON file, or that of each line. None if the text does not begin as JSON does."""
    if not re.match(r'\s*(\[\s*[]{]|\{\s*["}])', text):
        return None
    values, at, decoder = [], 0, json.JSONDecoder()
    try:
        while start := re.compile(r"\S").search(text, at):
            value, at = decoder.raw_decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise NeuroncatError(f"{path} is not valid JSON: {error}") from error
    return values


def read_sheet(path: Path, required: Sequence[str], text: str | None = None) -> list[SheetRow]:
    """The rows of a CSV or JSON file that has all the required columns. Pass its `text` if that has been read."""
    text = read_text(path) if text is None else text
    if (values := read_json(path, text)) is None:
        return _csv_rows(path, text, required)
    records = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    if (
        len(values) == 1
        and isinstance(values[0], dict)
        and all(isinstance(x, dict) for x in values[0].values())
    ):
        index = dict.fromkeys(key for column in values[0].values() for key in column)
        records = [{name: column.get(key) for name, column in values[0].items()} for key in index]
    for number, record in enumerate(records, start=1):
        names = _names(list(record)) if isinstance(record, dict) else []
        if missing := [name for name in required if name not in names]:
            raise NeuroncatError(
                f"{path}, row {number} has no {missing[0]}: each needs {', '.join(required)}"
            )
    keys = list(dict.fromkeys(key for record in records for key in record))
    return [
        _row(f"{path}, row {number}", _names(keys), [_cell(record.get(key)) for key in keys], exact=True)
        for number, record in enumerate(records, start=1)
    ]


def _cell(value: object) -> str:
    """pandas makes floats of a column of whole numbers that has a gap."""
    return (
        "" if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value)
    )


def _csv_rows(path: Path, text: str, required: Sequence[str]) -> list[SheetRow]:
    """The rows under the first line that names all the required columns."""
    for separator in ",;\t":
        stream, lines, read = io.StringIO(text), [], 0
        above, below = (csv.reader(stream, delimiter=separator, strict=strict) for strict in (False, True))
        try:
            header = next((names for cells in above if set(required) <= set(names := _names(cells))), [])
            for cells in below:  # strictly, or an unclosed quote would swallow the next row
                if "".join(cells).strip() and _names(cells) != header:
                    lines.append(_row(f"{path}, line {above.line_num + read + 1}", header, cells))
                read = below.line_num
        except csv.Error as error:
            raise NeuroncatError(
                f"{path}, line {above.line_num + read + 1}: check its quotes ({error})"
            ) from error
        if header:
            return lines
    raise NeuroncatError(f"{path} has no header line with the columns {', '.join(required)}")


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]


def _row(where: str, header: list[str], cells: list[str], exact: bool = False) -> SheetRow:
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise NeuroncatError(f"{where}: two columns are named {repeated[0]}")
    if "".join(cells[len(header) :]).strip():
        raise NeuroncatError(
            f"{where} has more cells than the header: quote any cell that holds the separator"
        )
    padded = cells + [""] * len(header)
    return SheetRow(where, {name: cell for name, cell in zip(header, padded, strict=False) if name}, exact)
