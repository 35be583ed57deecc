"""The command line. Each command is a thin call of a function that users can call from Python."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from typer import Exit, Option, Typer

from neuroncat.app.commands import (
    app_command,
    bag_commands,
    device_command,
    edit_commands,
    label_commands,
    model_commands,
    run_commands,
    share_commands,
    study_commands,
    trace_command,
)
from neuroncat.app.commands.options import say
from neuroncat.catalog.errors import NeuroncatError, naming_options

cli = Typer(
    help="A SQL catalog of the heuristics that a language model uses for arithmetic.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (
    run_commands,
    bag_commands,
    edit_commands,
    model_commands,
    trace_command,
    label_commands,
    study_commands,
    share_commands,
    device_command,
    app_command,
):
    cli.add_typer(group.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"neuroncat {version('neuroncat')}")
        raise Exit


@cli.callback()
def _options(
    _: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@contextmanager
def _showing_the_log() -> Iterator[None]:
    """The library logs what every command should say, such as the device that a model runs on."""
    log, handler = logging.getLogger("neuroncat"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # it hides those of transformers too
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        with naming_options(lambda keyword: f"--{keyword.replace('_', '-')}"), _showing_the_log():
            cli(prog_name="neuroncat")
    except (NeuroncatError, OSError) as error:
        say(f"neuroncat: {error}")
        sys.exit(1)
