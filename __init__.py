"""neuroncat: a SQL catalog of the heuristics that a language model uses for arithmetic.

`neuroncat.catalog` reads and writes the file and never imports torch; `neuroncat.ingest` runs models.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from neuroncat.catalog.errors import NeuroncatError
    from neuroncat.catalog.store.reader import Catalog

__all__ = ["Catalog", "NeuroncatError"]
_HOMES = {"Catalog": "store.reader", "NeuroncatError": "errors"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `neuroncat --help` does not wait for the database.
    if name not in _HOMES:
        raise AttributeError(f"module 'neuroncat' has no attribute {name!r}")
    return getattr(import_module(f"neuroncat.catalog.{_HOMES[name]}"), name)
