"""Telling the user how a long job is going. Everything goes to stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

from neuroncat.catalog.store.rows import printable

Advance = Callable[[int], object]


class Progress:
    """Reports nothing. Subclass it to show progress elsewhere."""

    def say(self, message: str) -> None:
        pass

    @contextmanager
    def step(self, label: str, total: int) -> Iterator[Advance]:
        """Yields a function to call with each amount of work done."""
        yield lambda done: None


class ConsoleProgress(Progress):
    """A bar with the time left, in a terminal or a notebook; in a log, an update every 15 seconds."""

    def say(self, message: str) -> None:
        tqdm.write(printable(message), file=sys.stderr)

    @contextmanager
    def step(self, label: str, total: int) -> Iterator[Advance]:
        with tqdm(desc=label, total=total, **_style()) as bar:
            yield bar.update


class DownloadBar(tqdm):
    """The same bar, for the model hub to drive. A file that comes within a second shows none."""

    def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
        super().__init__(desc="Downloading", total=total, initial=initial, delay=1, **_style())

    def update_transfer(self, *_: Any, **__: Any) -> None:
        """Without this, the hub draws a second bar."""

    set_transfer_postfix_str = update_transfer


def _style() -> dict[str, Any]:
    shape = "{desc:<27}{percentage:3.0f}% |{bar:24}| {elapsed} so far, {remaining} left"
    pause = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 15
    return {"bar_format": shape, "mininterval": pause, "smoothing": 0.05}


QUIET = Progress()
CONSOLE = ConsoleProgress()
