"""Opening the catalog file: its format and its locks.

DuckDB lets one writer or many readers hold a file, so connections are brief and wait for their turn.

A catalog may come from a stranger, and can hold SQL: views, and macros that stand in for built-in functions.
So no connection can reach another file, and the built-in functions and our own views hide the file's.
"""

import os
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
from sqlalchemy import Connection

from neuroncat.catalog.errors import CatalogBusyError, NeuroncatError, first_line
from neuroncat.catalog.store import migration, paths, schema
from neuroncat.catalog.store.sandbox import Sandbox, borrowed
from neuroncat.catalog.store.sql_errors import translated

PATIENCE_SECONDS = 20.0

# File locks belong to the process, so they cannot keep its threads apart.
_TURN = threading.RLock()


@contextmanager
def connect(path: Path, write: bool = False) -> Iterator[Connection]:
    """One transaction on an existing catalog. It commits only if the block ends without an error."""
    if not path.is_file():
        raise NeuroncatError(f"there is no catalog at {path}: make one with `neuroncat ingest`")
    if write:
        _check_path(path)
    with _TURN, borrowed(path, write) as sandbox, translated(path):
        if write:  # opening for writing can change a file, so first see that it is ours
            _attach(sandbox, path, False)
            _format(sandbox.raw, path)
            sandbox.detach()
        _attach(sandbox, path, write)
        # Only now is the stamp safe to trust: another program may have been writing while we waited for the file.
        if sandbox.migrated and (write or sandbox.migrated != paths.stamp(sandbox.path)):
            sandbox.drop_views()
        old = _format(sandbox.raw, path) < schema.VERSION
        with sandbox.engine.begin() as connection:
            connection.info["driver"] = sandbox.raw
            if old and not sandbox.migrated:
                sandbox.migrated, sandbox.objects = paths.stamp(sandbox.path), 0
                migrate = migration.upgrade if write else migration.show_as_current
                migrate(sandbox.raw, (sandbox.path, sandbox.migrated))
            if not sandbox.objects:
                sandbox.define_views()
            yield connection


def driver(connection: Connection) -> duckdb.DuckDBPyConnection:
    """DuckDB's own connection, for moving columns in bulk."""
    return connection.info["driver"]


def create(path: Path, small: bool = False) -> None:
    """Make an empty catalog unless the path exists. A half-made file never has the catalog's name."""
    if path.exists():
        return
    with _draft(path, schema.text(), small) as draft:
        try:
            os.link(draft, path.resolve())  # unlike a rename, it never replaces a rival's file
        except OSError:
            if not path.exists():  # a file system without links, such as a mounted cloud drive
                draft.rename(path.resolve())


def check_can_store(path: Path) -> None:
    """Fail now, before hours of work, if a catalog could not be written here. A busy file may be free by then."""
    with _draft(path, "SELECT 1"):
        pass


def _check_path(path: Path) -> None:
    paths.check_writable(path)
    if "?" in str(path.resolve()):  # DuckDB takes the rest for a URL's query, and misplaces its log
        raise NeuroncatError(f"cannot write to {path.resolve()}: DuckDB needs a path without a '?'")


@contextmanager
def _draft(path: Path, statements: str, small: bool = False) -> Iterator[Path]:
    """A new DuckDB file beside the path or, if that is a link, beside its target."""
    _check_path(path)
    try:
        with tempfile.TemporaryDirectory(prefix=".neuroncat-", dir=path.resolve().parent) as folder:
            draft = Path(folder) / "draft.duckdb"
            # In DuckDB's own blocks of 256 kB, two fifths of a small catalog are padding.
            with duckdb.connect(draft, config={"default_block_size": 2**16} if small else {}) as raw:
                raw.execute(f"BEGIN; {statements}; COMMIT; CHECKPOINT")
            yield draft
    except (OSError, duckdb.Error) as error:
        raise NeuroncatError(f"cannot write to {path}: {_obstacle(error) or first_line(error)}") from error


def _obstacle(error: BaseException) -> str | None:
    """What is in the way, if that is neither the file's content nor another program."""
    if re.search(r"set lock.*: .*(not supported|No locks available|not implemented)", str(error)):
        return (
            "its file system has no locks, which DuckDB needs: use a local disk, and copy the file afterwards"
        )
    found = re.search(
        r"Permission denied|Read-only file system|No space left on device|quota exceeded", str(error)
    )
    return found[0].lower() if found else None


def _attach(sandbox: Sandbox, path: Path, write: bool) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return sandbox.attach(write)
        except duckdb.Error as error:
            if obstacle := _obstacle(error):
                raise NeuroncatError(f"cannot open {path}: {obstacle}") from error
            if not any(sign in str(error) for sign in ("set lock", "handle conflict", "already open")):
                raise NeuroncatError(
                    f"{path} is not a neuroncat catalog, or is damaged: {first_line(error)}"
                ) from error
            if time.monotonic() > deadline:
                raise CatalogBusyError(
                    f"{path} is held open by another connection, such as a notebook's: close it and try again"
                ) from error
            time.sleep(0.05)


def _format(raw: duckdb.DuckDBPyConnection, path: Path) -> int:
    views = raw.execute(
        "SELECT lower(view_name) FROM duckdb_views() WHERE database_name = 'neuroncat'"
    ).fetchall()
    if posing := [name for (name,) in views if name in schema.definitions("TABLE")]:
        raise NeuroncatError(f"{path} is not a neuroncat catalog: its table {posing[0]} is a view")
    try:
        [(version,)] = raw.execute("SELECT max(version)::INTEGER FROM neuroncat_format").fetchall()
    except (duckdb.CatalogException, duckdb.BinderException) as error:
        raise NeuroncatError(f"{path} is a DuckDB file, but not a neuroncat catalog") from error
    if version not in range(1, schema.VERSION + 1):
        raise NeuroncatError(
            f"{path} has catalog format {version}, and this neuroncat reads up to {schema.VERSION}: upgrade it"
        )
    return version
