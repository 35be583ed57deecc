"""Keeping the paths of the author's machine out of what is shared. A path keeps only its last name."""

import re
from collections.abc import Iterable
from dataclasses import fields
from pathlib import PureWindowsPath
from typing import Any

from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.studies.results import list_studies

_ROOT = r"(?:file://|~|\.\.?|\$HOME)?/(?![\d/])[^\s/]+/|(?:~|\.\.?)[/\\]|[A-Za-z]:[/\\]+|\\\\+(?=\w)"
# A folder's name can have a few spaces, but none after a file's ending or a comma, or before another path.
_NAME = r"""(?:[^\s/\\<>"|.,;:]+ (?![.~'(]|\w:)){0,3}[^\s/\\<>"|]+"""
# From a root to the last separator. `a / b`, `a // 10` and a web address have no root.
_FOLDERS = re.compile(rf"(?<![\w/\\)\]}}.<])(?:{_ROOT})(?:{_NAME}[/\\]+)*")


def named_paths(catalog: Catalog) -> list[str]:
    """The folders that the catalog's runs and studies were made from."""
    values = [getattr(run, field.name) for run in catalog.runs() for field in fields(run)]
    values += [row[key] for row in list_studies(catalog) for key in ("model", "pairs")]
    return [
        value for value in values if isinstance(value, str) and "{" not in value and _FOLDERS.match(value)
    ]


def without_paths(value: Any, known: Iterable[str] = ()) -> Any:
    """Text, or lists and dicts of it. The `known` paths are found whatever characters they hold."""
    if isinstance(value, dict):  # `bdata` is Plotly's base 64
        return {key: item if key == "bdata" else without_paths(item, known) for key, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item, known) for item in value]
    if type(value) is not str:  # `Markup` was cleared piece by piece
        return value
    for path in sorted(known, key=len, reverse=True):
        value = value.replace(path, PureWindowsPath(path).name)
    return _FOLDERS.sub("", value)
