"""Where results go: a bad path fails before the work, and no file is replaced unasked."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from neuroncat.catalog.errors import NeuroncatError, option

DEFAULT_PATH = Path("neuroncat.duckdb")


def stamp(path: Path) -> tuple[tuple[int, ...], ...]:
    """Changes with every write to a catalog, whether that has reached the file or only its log."""
    marks = []
    for each in (path, Path(f"{path}.wal")):
        with suppress(OSError):
            status = each.stat()
            marks.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return tuple(marks)


def check_writable(path: Path) -> None:
    """Fail now, before hours of work, if a result could not be saved here."""
    if path.is_symlink():
        path = Path(os.path.realpath(path))
    if path.is_dir():
        raise NeuroncatError(f"cannot write to {path}: it is a folder")
    if path.is_symlink():
        raise NeuroncatError(f"cannot write to {path}: it is a link that leads back to itself")
    if not path.parent.is_dir():
        raise NeuroncatError(f"cannot write to {path}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise NeuroncatError(f"cannot write to {path}: permission denied")
    if (log := Path(f"{path}.wal")).exists() and not path.exists():  # DuckDB would replay it into a new file
        raise NeuroncatError(
            f"{log} is the log of a catalog that is gone: move it to that catalog, or delete it"
        )


def write_text(path: Path, text: str, overwrite: bool = False) -> None:
    with drafting(path, overwrite) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def drafting(path: Path, overwrite: bool) -> AbstractContextManager[Path]:
    """Where to write a file so that it appears whole or not at all, and never over another unless asked."""
    check_new(path, overwrite)
    return replacing(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    path = path.expanduser().resolve()  # a link stays a link
    try:
        with tempfile.TemporaryDirectory(prefix=".neuroncat-", dir=path.parent) as folder:
            yield (draft := Path(folder) / "draft")
            draft.replace(path)
    except OSError as error:
        raise NeuroncatError(f"cannot write to {path}: {error.strerror or error}") from error


def check_new(path: Path, overwrite: bool) -> None:
    check_writable(path := path.expanduser())
    if path.exists() and not overwrite:
        raise NeuroncatError(f"{path} exists: name another file, or pass {option('overwrite')} to replace it")
    if path.exists() and not path.is_file():
        raise NeuroncatError(f"cannot write to {path}: it is not a plain file")
    if path.exists():
        with path.open("rb") as existing:
            if existing.read(12)[8:] == b"DUCK":
                raise NeuroncatError(f"{path} is a DuckDB file, which an export never replaces")
