"""Options that many commands share, and how rows are printed."""

import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store.paths import DEFAULT_PATH

if TYPE_CHECKING:
    from neuroncat.catalog.store.reader import Catalog
    from neuroncat.catalog.store.rows import Rows


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


DB = DEFAULT_PATH
Db = Annotated[Path, Option("--db", metavar="FILE", help="The catalog.")]
RunOption = Annotated[str | None, Option("--run", metavar="RUN", help="Needed if the catalog holds several.")]
FormatOption = Annotated[Format, Option("--format", case_sensitive=False, help="How to print the rows.")]
Place = Annotated[int, Option(help="The answer token, counted from the end: 0 is the last.")]
Device = Annotated[
    str | None, Option(help="cpu, cuda, cuda:1, or auto to spread the model. Default: CUDA if present.")
]
MovedModel = Annotated[
    str | None,
    Option(metavar="FOLDER", help="Where the run's model, adapter or tokenizer is, if it has moved."),
]
Seed = Annotated[int, Option(help="Fixes every random choice.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is already there.")]
BagName = Annotated[str, Argument(metavar="NAME", help="The bag's name.")]
OtherRun = Annotated[
    str | None, Option("--run", metavar="RUN", help="Use the bag with another run's model and means.")
]


def numbers(text: str, option: str) -> list[int]:
    if not re.fullmatch(r"[\s,]*(-?\d{1,18}([\s,]+|$))+", text):
        raise NeuroncatError(f"{option} takes whole numbers with commas between them, not {text!r}")
    return [int(number) for number in re.findall(r"-?\d+", text)]


def open_catalog(path: Path) -> "Catalog":
    from neuroncat.catalog.store.reader import Catalog

    return Catalog(path)


def show(rows: "Rows", form: Format) -> None:
    sys.stdout.write(
        {Format.table: rows.to_table, Format.csv: rows.to_csv, Format.json: rows.to_json}[form]()
    )


def say(message: str) -> None:
    """For what is not the result."""
    from neuroncat.catalog.store.rows import printable

    print(printable(message), file=sys.stderr)
