"""Remembering answers until the file changes, for a program that asks the same thing again and again."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from neuroncat.catalog.store.reader import Catalog

T = TypeVar("T")


def stamp(catalog: Catalog) -> tuple[tuple[int, ...], ...]:
    """Changes with every write, whether it has reached the file or only its log."""
    marks = []
    for path in (catalog.path, Path(f"{catalog.path}.wal")):
        with suppress(OSError):
            status = path.stat()
            marks.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return tuple(marks)


def remembered(ask: Callable[..., T], catalog: Catalog, *arguments: Hashable) -> T:
    """`ask(catalog, *arguments)`. Callers share the answer, so they must not change it."""
    slot = _slot(ask, catalog.path, stamp(catalog), arguments)
    if not slot:
        slot.append(ask(catalog, *arguments))
    return slot[0]


@lru_cache(maxsize=64)
def _slot(*key: Hashable) -> list[Any]:
    return []
