"""Reading a CSV as spreadsheets save it: any of three separators, a title above the header, empty rows."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from neuroncat.catalog.errors import NeuroncatError

MAX_BYTES = 100_000_000


@dataclass(frozen=True)
class SheetRow:
    """Cells by their column's name in lower case, with "_" for spaces. Spaces inside cells are kept."""

    where: str
    cells: dict[str, str]

    def whole_number(self, column: str) -> int:
        text = self.cells[column].strip()
        if match := re.fullmatch(r"(\d{1,9})(?:[.,]00?)?", text):
            return int(match[1])
        if re.fullmatch(r"\d{1,3}(?:[ \u00a0\u202f']\d{3}|,(?!000)\d{3})", text):  # 1,000 could also be 1
            return int(re.sub(r"\D", "", text))
        raise NeuroncatError(f"{self.where}: the {column} {text!r} is not a plain whole number")


def read_text(path: Path, saved_as: str = "CSV UTF-8") -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise NeuroncatError(f"{path} is larger than {MAX_BYTES // 10**6} MB")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise NeuroncatError(f'{path} is not UTF-8 text: save it as "{saved_as}"') from error
    except OSError as error:
        raise NeuroncatError(f"cannot read {path}: {error.strerror}") from error


def read_sheet(path: Path, required: Sequence[str]) -> list[SheetRow]:
    """The rows under the first line that names all the required columns."""
    text = read_text(path)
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


def _row(where: str, header: list[str], cells: list[str]) -> SheetRow:
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise NeuroncatError(f"{where}: two columns are named {repeated[0]}")
    if "".join(cells[len(header) :]).strip():
        raise NeuroncatError(
            f"{where} has more cells than the header: quote any cell that holds the separator"
        )
    padded = cells + [""] * len(header)
    return SheetRow(where, {name: cell for name, cell in zip(header, padded, strict=False) if name})
