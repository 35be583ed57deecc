"""Commands that make something small enough to send."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from neuroncat.app.commands.options import DB, Db, Overwrite, open_catalog, say, say_left_out

commands = Typer()
OneRun = Annotated[str | None, Option("--run", metavar="RUN", help="Only this run. Default: every run.")]


@commands.command()
def publish(
    folder: Annotated[Path, Argument(help="Where the pages go.")],
    top: Annotated[int, Option(help="Leading neurons of each place that get a page.")] = 50,
    run: OneRun = None,
    overwrite: Overwrite = False,
    db: Db = DB,
) -> None:
    """Write the results as static web pages.

    They open in a browser, with no Python and no network.
    """
    from neuroncat.app.publishing import FILES, publish

    index = publish(open_catalog(db), folder, run, top, overwrite)
    size = sum(path.stat().st_size for path in (index, *(index.parent / FILES).iterdir()))
    say(f"Wrote {size / 1e6:.1f} MB of pages. Open {index}, and send {FILES} along with it.")


@commands.command()
def extract(
    file: Annotated[Path, Argument(help="The new catalog.")],
    top: Annotated[int, Option(help="Leading neurons to keep at each place.")] = 100,
    run: OneRun = None,
    overwrite: Overwrite = False,
    db: Db = DB,
) -> None:
    """Write a small catalog of only the leading neurons.

    It keeps the prompts, bags and results.
    """
    from neuroncat.catalog.extract import extract

    made = extract(open_catalog(db), file, run, top, overwrite)
    say(f"Wrote {made.path}: {made.path.stat().st_size / 1e6:.1f} MB.")
    say_left_out(made)
