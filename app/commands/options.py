"""Options that many commands share, and how rows are printed."""

import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store.formats import Tabular, printable
from neuroncat.catalog.store.paths import DEFAULT_PATH

if TYPE_CHECKING:
    from neuroncat.catalog.bags import Bag
    from neuroncat.catalog.store.reader import Catalog
    from neuroncat.catalog.store.rows import Rows
    from neuroncat.catalog.store.runs import Run


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"
    parquet = "parquet"
    markdown = "markdown"
    latex = "latex"


def check_printable(form: str) -> str:
    """Before the work, which may take hours."""
    if form == Format.parquet and sys.stdout.isatty():
        raise NeuroncatError(
            "Parquet is not text: send it to a file, as in `--format parquet > rows.parquet`"
        )
    return form


DB = DEFAULT_PATH
Db = Annotated[Path, Option("--db", metavar="FILE", help="The catalog file.")]
RunOption = Annotated[
    str | None, Option("--run", metavar="RUN", help="The run's name, if the catalog holds several.")
]
FormatOption = Annotated[
    Format, Option("--format", case_sensitive=False, callback=check_printable, help="How to print the rows.")
]
Output = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Default: standard output.")]
PLACE = "The answer's token, counted from the end. With a token a digit, 0 is the units digit and 1 the tens."
Place = Annotated[int, Option(help=PLACE)]
OnePlace = Annotated[int | None, Option(help=f"{PLACE} Default: every place.")]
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


def show(rows: Tabular, form: str) -> None:
    sys.stdout.flush()
    rows.write(sys.stdout.buffer, check_printable(form))
    sys.stdout.flush()  # here, a pipe that was closed early ends the command quietly


def show_of_run(catalog: "Catalog", run: "Run", rows: "Rows", form: str, legend: str = "") -> None:
    """A table is for people, so it names the run's places and units, and says how to read it."""
    from neuroncat.catalog.places import place_names, readable
    from neuroncat.catalog.store.runs import for_unit

    show(readable(rows, place_names(catalog, run), run.unit) if form == Format.table else rows, form)
    for line in for_unit(legend, run.unit).splitlines() if form == Format.table else ():
        say(line)


def say(message: str) -> None:
    """For what is not the result."""
    print(printable(message), file=sys.stderr)


def save(catalog: "Catalog", name: str, bag: "Bag", overwrite: bool) -> None:
    from neuroncat.catalog.bags import save_bag

    save_bag(catalog, name, bag, overwrite)
    say(f"Saved bag {name}: {len(bag):,} {bag.run.unit}s of run {bag.run.run}.")


def say_left_out(catalog: "Catalog", run: "Run | None" = None) -> None:
    """After rows that may come from an extract, which cannot say so themselves."""
    for lacking in filter(None, map(catalog.left_out, [run] if run else catalog.runs())):
        say(lacking)
