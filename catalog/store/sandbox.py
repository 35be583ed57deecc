"""The DuckDB instances that statements run in. Each can reach one catalog file and nothing else.

Starting an instance and defining our views in it takes twice as long as attaching the file. So the last few
are kept between calls, with the file detached: they hold no lock on it, and none of its rows.
"""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
from sqlalchemy import create_engine
from sqlalchemy.pool import StaticPool

from neuroncat.catalog.store import schema
from neuroncat.catalog.store.literals import quoted

KEPT = 6
SMALL_BYTES, LARGE_BYTES = 16_000_000, 400_000_000
Tuning = tuple[tuple[str, int], ...]  # settings of DuckDB

# DuckDB goes on allowing the files that are attached at this moment.
_SEAL = (
    "SET enable_external_access = false; SET python_enable_replacements = false;"
    "PRAGMA disable_progress_bar;"  # as a SET, it fails in a Jupyter that lacks ipywidgets
    "SET lock_configuration = true"
)
_OBJECTS = (
    "SELECT count(*) FROM (SELECT database_name FROM duckdb_tables() UNION ALL"
    " SELECT database_name FROM duckdb_views() WHERE NOT internal) WHERE database_name != 'neuroncat'"
)
# By process: a fork lacks the threads of its parent's instances, so it can neither use nor close them.
_idle: defaultdict[int, dict[tuple[Path, Tuning], "Sandbox"]] = defaultdict(dict)


class Sandbox:
    def __init__(self, path: Path, tuning: Tuning, spill: Path) -> None:
        from duckdb_sqlalchemy import ConnectionWrapper

        settings: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        self.path, self.spill, self.sealed = path, spill, False
        self.objects = 0  # how many views of ours it holds
        self.migrated: Hashable = None  # if some of them show an older format as today's, that file's stamp
        self.raw = raw = duckdb.connect(config={**settings, **dict(tuning), "temp_directory": str(spill)})
        self.engine = create_engine("duckdb://", creator=lambda: ConnectionWrapper(raw), poolclass=StaticPool)

    def attach(self, write: bool) -> None:
        self.raw.execute(f"ATTACH {quoted(str(self.path))} AS neuroncat (TYPE duckdb, READ_ONLY {not write})")
        self.raw.execute("SET search_path = 'system.main,neuroncat.main'")
        if not self.sealed:
            self.raw.execute(_SEAL)
            self.sealed = True

    def detach(self) -> None:
        self.raw.execute("SET search_path = 'system.main'; DETACH neuroncat")

    def define_views(self) -> None:
        for name, body in schema.definitions("VIEW").items():
            self.raw.execute(f"CREATE OR REPLACE TEMP VIEW {name} {body}")
        [(self.objects,)] = self.raw.execute(_OBJECTS).fetchall()

    def drop_views(self) -> None:
        listing = "SELECT view_name FROM duckdb_views() WHERE temporary AND NOT internal"
        for (name,) in self.raw.execute(listing).fetchall():
            self.raw.execute(f'DROP VIEW temp.main."{name}"')
        self.objects, self.migrated = 0, None

    def release(self) -> bool:
        """Let go of the file, and say whether our views are all that is left."""
        try:
            self.detach()
            [(objects,)] = self.raw.execute(_OBJECTS).fetchall()
        except duckdb.Error:
            return False  # no room to fold the log into the file, say: what was committed is safe in the log
        return objects == self.objects


@contextmanager
def borrowed(path: Path, write: bool) -> Iterator[Sandbox]:
    """An instance for the block to attach the file to. The caller keeps threads apart."""
    idle, key = _idle[os.getpid()], (path.resolve(), _tuning(path.stat().st_size, write))
    sandbox, keep = _woken(idle.pop(key, None)), False
    sandbox = sandbox or Sandbox(*key, spill=Path(tempfile.mkdtemp(prefix="neuroncat-")))
    try:
        yield sandbox
        keep = sandbox.release()
    finally:
        if not keep:
            sandbox.raw.close()
        shutil.rmtree(sandbox.spill, ignore_errors=True)
    if keep:
        idle[key] = sandbox
        if len(idle) > KEPT:
            idle.pop(next(iter(idle))).raw.close()


def _tuning(size: int, write: bool) -> Tuning:
    if size > LARGE_BYTES:
        # After a write, DuckDB merges row groups that have few rows. That keeps bags compact, but a run's grids
        # are few rows too: it would copy gigabytes, and leave the file nearly twice as large.
        return (("max_vacuum_tasks", 0),)
    # Tables this small are not split between threads, and waking the others adds a third to a call.
    return (("threads", 1),) if size < SMALL_BYTES and not write else ()


def _woken(sandbox: Sandbox | None) -> Sandbox | None:
    """The idle instance, if it can serve this call."""
    if not sandbox:
        return None
    try:
        sandbox.spill.mkdir(mode=0o700)  # for what does not fit in memory; it exists only during a call
    except OSError:
        return None
    return sandbox
