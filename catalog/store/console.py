"""Typed SQL, run in a process of its own that is killed when it takes too long or too much memory.

`Catalog.sql` already keeps a query from touching files, but some queries ignore DuckDB's own memory limit
and its interrupt. This module is also the program that the other process runs.
"""

import faulthandler
import json
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from importlib import import_module
from itertools import chain, islice

import psutil

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store import file, schema
from neuroncat.catalog.store.literals import quoted
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.store.sql_errors import QueryError, no_condition, refusing
from neuroncat.catalog.tasks import phrases


@dataclass(frozen=True)
class Limits:
    seconds: float = 10  # less than a writer waits for the file, so that no query can make an ingest fail
    megabytes: int = 1000
    rows: int = 10_000
    characters: int = 20_000_000
    waiting: float = (
        4  # seconds for a busy file; fewer than `seconds`, so that it is not taken for a slow query
    )


LIMITS = Limits()
_TURN = threading.Lock()  # one query at a time, so that the memory limit holds for the whole app
_spare: list[subprocess.Popen[str]] = []


def query(catalog: Catalog, text: str, limits: Limits = LIMITS) -> tuple[Rows, bool]:
    """The first rows of one SELECT, and whether there were more."""
    request = {
        "path": str(catalog.path.resolve()),
        "text": text,
        "rows": limits.rows,
        "waiting": limits.waiting,
        "seconds": limits.seconds,
        "characters": limits.characters,
    }
    with _TURN:
        _start_spare()
        with _spare.pop() as process:
            try:
                answer = json.loads(_wait(process, json.dumps(request), limits))
            finally:
                process.kill()
    if isinstance(answer, dict):
        raise (QueryError if answer["of_query"] else NeuroncatError)(answer["error"])
    columns, rows = answer
    return Rows.of(columns, rows[: limits.rows]), len(rows) > limits.rows


def try_condition(catalog: Catalog, condition: str, view: str, run: str) -> None:
    """Raises if a typed condition on a view is invalid or runs away, before it is used in this process."""
    sql = phrases.as_sql(condition, catalog.task(run)) if view == "prompts" else condition
    if view == "prompts" and phrases.is_plain(sql):
        catalog.matching(condition, run)
    else:
        rows = f"(FROM {view} WHERE run = {quoted(run)}) AS {view}"
        with refusing(no_condition(condition, view)):
            query(catalog, f"SELECT count(*) FROM {rows} WHERE ({sql}\n)")


def prepare() -> None:
    """Start the next query's process now, so that its imports are done by then."""
    if _TURN.acquire(blocking=False):
        try:
            _start_spare()
        finally:
            _TURN.release()


def columns(catalog: Catalog) -> dict[str, list[tuple[str, str]]]:
    """The columns and their types, for each table and view that is meant to be read."""
    names = sorted(schema.definitions("TABLE") | schema.definitions("VIEW"))
    with catalog.session():
        return {
            name: [(row["column_name"], row["column_type"]) for row in catalog.sql(f"DESCRIBE {name}")]
            for name in names
            if not name.startswith(("stored_", "neuroncat_"))
        }


def _start_spare() -> None:
    if not _spare or _spare[0].poll() is not None:
        # -P: a file that came with a stranger's catalog must not be imported from the working folder.
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        _spare[:] = [
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, encoding="utf-8")
        ]


def _wait(process: subprocess.Popen[str], request: str, limits: Limits) -> str:
    assert process.stdin
    with suppress(OSError):  # a process that has died is reported below
        # `communicate` would not go on with a long request after its first timeout.
        print(request, file=process.stdin, flush=True)
    deadline = time.monotonic() + limits.seconds
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            output, _ = process.communicate(timeout=0.01)
            if process.returncode:
                raise NeuroncatError("the query crashed its process, and was stopped")
            return output
        with suppress(psutil.Error):
            if psutil.Process(process.pid).memory_info().rss > limits.megabytes * 1e6:
                raise NeuroncatError(
                    f"the query was stopped: it needs more than {limits.megabytes:,} MB of memory"
                )
    raise NeuroncatError(f"the query was stopped: it takes more than {limits.seconds:g} seconds")


def _as_json(value: object) -> object:
    return float(value) if isinstance(value, Decimal) else str(value)


def _answer() -> str:
    """A message, or the columns and the rows, as JSON."""
    for module in ("duckdb_sqlalchemy", "pandas"):  # DuckDB imports pandas when it first binds a parameter
        import_module(module)
    request = json.loads(sys.stdin.readline())
    faulthandler.dump_traceback_later(request["seconds"] + 5, exit=True)  # in case the app itself was killed
    file.PATIENCE_SECONDS = request["waiting"]
    try:
        with Catalog(request["path"]).stream(request["text"]) as stream:
            rows = list(islice(chain.from_iterable(stream.pages()[1]), request["rows"] + 1))
        # Unlike standard JSON, it has NaN and infinity.
        if len(answer := json.dumps([stream.columns, rows], default=_as_json)) > request["characters"]:
            raise NeuroncatError(
                f"the result is too large to show: over {request['characters']:,} characters"
            )
    except NeuroncatError as error:
        return json.dumps({"error": str(error), "of_query": isinstance(error, QueryError)})
    return answer


if __name__ == "__main__":
    sys.stdout.buffer.write(_answer().encode())
