"""The command that opens the app."""

from typing import Annotated

from typer import Option, Typer

from neuroncat.app.commands.options import DB, Db

commands = Typer()


@commands.command()
def app(
    port: Annotated[int | None, Option(help="Default: the first free one from 8501.")] = None,
    read_only: Annotated[
        bool, Option("--read-only", help="For others to browse: nothing is saved and no model runs.")
    ] = False,
    db: Db = DB,
) -> None:
    """Browse the catalog and build bags in a web browser."""
    from neuroncat.app.server import serve

    serve(db, port, read_only)
