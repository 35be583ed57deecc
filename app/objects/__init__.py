"""Objects for notebooks, all reached from `neuroncat.open`. Each method is a thin call of a documented function.

A bound object is one of the catalog's records that also knows its catalog, so every function still accepts it.
"""

from dataclasses import fields
from typing import Any, TypeVar

Record = TypeVar("Record")


def recast(record: Any, kind: type[Record], **more: Any) -> Record:
    """The same dataclass record as its subclass, given the further fields, or as its base class."""
    names = (field.name for field in fields(kind) if field.name not in more)  # type: ignore[arg-type]
    return kind(**{name: getattr(record, name) for name in names}, **more)
