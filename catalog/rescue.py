"""Storing finished work, so that none is lost.

If the catalog will not take it, because the file is busy or the disk is full, the same write goes to a new catalog, and
the error gives the `merge` that adds it. The catalog may be unreadable too, so all that is needed comes from memory.
A run that is only referred to has its row of `runs` there and no more.
"""

import re
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from shlex import join
from typing import Any, TypeVar

from neuroncat.catalog.bags import Bag, bag_names, load_bag, save_bag
from neuroncat.catalog.bags.editing import save_edition
from neuroncat.catalog.errors import NeuroncatError, StaleError
from neuroncat.catalog.store import file
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.writer import Tables, result_name, write_experiment, write_run

Written = TypeVar("Written")


class RescuedError(NeuroncatError):
    """The work is safe in another file, which the message names."""


def store(
    catalog: Catalog,
    what: str,
    write: Callable[[Catalog], Written],
    prepare: Callable[[Catalog], object] | None = None,
    overwrite: bool = False,
) -> Written:
    """`write(catalog)`. `what` is "run", "result" and so on. `prepare` gives a new catalog what `write` refers to."""
    try:
        return write(catalog)
    except StaleError:
        raise
    except (NeuroncatError, OSError) as error:
        for spare in _spares(catalog.path, what):
            try:
                file.create(spare.path)
                with spare.session(write=True):
                    if prepare:
                        prepare(spare)
                    write(spare)
            except (NeuroncatError, OSError):
                for left in (spare.path, Path(f"{spare.path}.wal")):
                    with suppress(OSError):
                        left.unlink()
                continue
            merge = ["neuroncat", "merge", str(spare.path), "--db", str(catalog.path.absolute())]
            command = join(merge + ["--overwrite"] * overwrite)
            raise RescuedError(f"{error}. The {what} is kept: add it with `{command}`") from error
        raise


def save_result(
    catalog: Catalog,
    experiment: str,
    tables: Tables,
    run: Run | None,
    bag: Bag | None = None,
    overwrite: bool = False,
    **shared: Any,
) -> str:
    """Store an experiment on a run, or on none, and give the name that it is stored under.

    Each keyword is a column that all its rows share. `overwrite` says that it was redone on purpose.
    """

    def prepare(spare: Catalog) -> None:
        for each in filter(None, (run, bag.run if bag else None)):
            write_run(spare, each, {})
        if bag:
            save_bag(spare, bag.name, bag)

    def write(target: Catalog) -> str:
        if not run:
            file.create(target.path)
        with target.session(write=True):
            # The run and the bag may have changed while the model ran.
            columns = {"run": target.run(run).run if run else None} | (
                {"bag": _home(target, bag)} if bag else {}
            )
            name = result_name(experiment, columns.get("bag"))
            write_experiment(target, name, tables, **columns, **shared)
            return name

    return store(catalog, "result", write, prepare, overwrite)


def _home(catalog: Catalog, bag: Bag) -> str:
    """The name under which the catalog now has these members, after any edit or renaming."""
    catalog.run(bag.run)
    names = bag_names(catalog, editions=True)
    if bag.name in names and (now := load_bag(catalog, bag.name)).same_as(bag):
        return bag.name
    for other in (load_bag(catalog, name) for name in names):
        if other.same_as(bag) and (other.edited_into == bag.name or bag.name not in names):
            return other.name
    if bag.name in names and now.run == bag.run:
        return save_edition(catalog, bag, now).name
    raise StaleError(f"bag {bag.name!r} was deleted while the model ran")


def _spares(path: Path, what: str) -> Iterator[Catalog]:
    """Beside the catalog, and then in the temporary folder, which may be on another disk."""
    stem = re.sub(r"[^\w.-]+", "_", path.stem)[:50]
    name = f"{stem}.rescued-{what}-{secrets.token_hex(4)}.duckdb"  # several jobs may be refused at once
    yield Catalog(path.absolute().with_name(name))
    with suppress(OSError):
        yield Catalog(Path(tempfile.mkdtemp(prefix="neuroncat-")) / name)
