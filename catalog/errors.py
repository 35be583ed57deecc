"""Errors that a user can act on. The command line shows each as one line."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_OPTION_NAMES: ContextVar[Callable[[str], str]] = ContextVar("option_names", default="`{}=`".format)


class NeuroncatError(Exception):
    """Bad input, or a situation that the user can mend. The message names the cause."""


class CatalogBusyError(NeuroncatError):
    """Another program holds the catalog file."""


class StaleError(NeuroncatError):
    """The run or bag that an object stands for has been replaced or deleted."""


class NeedsModelError(NeuroncatError):
    """The catalog alone cannot answer this; the same call in `neuroncat.ingest` can."""


def option(keyword: str) -> str:
    """What the user calls this option, for a message: a keyword in Python, a flag, or a control of the app."""
    return _OPTION_NAMES.get()(keyword)


@contextmanager
def naming_options(name: Callable[[str], str]) -> Iterator[None]:
    """For a front end: inside the block, `option` gives its own name for each keyword."""
    token = _OPTION_NAMES.set(name)
    try:
        yield
    finally:
        _OPTION_NAMES.reset(token)


def check_count(count: int, of: str, most: int = 10**9) -> None:
    if not 1 <= count <= most:
        raise NeuroncatError(f"{of} must be at least 1 and at most {most:,}, not {count}")


def check_choice(given: object, choices: Collection[str], of: str) -> None:
    if given not in choices:
        raise NeuroncatError(f"{of} is one of {', '.join(choices)}, not {given!r}")


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**31:
        raise NeuroncatError(f"the seed must be from 0 to {2**31 - 1}, not {seed}")


def first_line(error: BaseException) -> str:
    """The gist of a library's error, whose further lines are context for developers."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
