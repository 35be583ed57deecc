"""DuckDB's errors, each as one plain line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

import duckdb
from sqlalchemy.exc import DBAPIError

from neuroncat.catalog.errors import NeuroncatError, first_line

EXAMPLES = {"prompts": ("ends in 3", "result % 10 = 3"), "neuron_labels": ("family = 'modulo'",)}


class QueryError(NeuroncatError):
    """The fault is in the SQL, and not in the file."""


@contextmanager
def translated(path: Path) -> Iterator[None]:
    try:
        yield
    except (DBAPIError, duckdb.Error) as error:
        cause = getattr(error, "orig", error)
        if isinstance(cause, duckdb.IOException | duckdb.FatalException | duckdb.TransactionException):
            raise NeuroncatError(f"cannot use {path}: {first_line(cause)}") from error
        raise QueryError(_reason(cause)) from error
    except RuntimeError as error:
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):  # DuckDB's form of Ctrl-C
            raise KeyboardInterrupt from None
        raise


@contextmanager
def refusing(refusal: str) -> Iterator[None]:
    """For SQL that holds a user's text: if it fails, say what that text should have been, and then why."""
    try:
        yield
    except QueryError as error:
        raise NeuroncatError(f"{refusal}: {error}") from error


def no_condition(text: str, view: str) -> str:
    return f"{text!r} is not a condition on {view}, such as {' or '.join(map(repr, EXAMPLES[view]))}"


def _reason(error: BaseException) -> str:
    # DuckDB follows its message with suggestions, then a blank line and an excerpt of the query.
    said = " ".join(str(error).split("\n\n")[0].split())
    reason, _, candidates = re.sub(r"^(Binder|Parser|Catalog|Conversion) Error: ", "", said).partition(
        " Candidate "
    )
    if unknown := re.match(r'Referenced column "(.*?)" ', reason):
        near = get_close_matches(unknown[1], re.findall(r'"(.*?)"', candidates), 1)
        return f"there is no column {unknown[1]!r}" + (f"; did you mean {near[0]!r}?" if near else "")
    return reason
