"""neuroncat: a SQL catalog of the heuristics that a language model uses for arithmetic.

    run = neuroncat.open("neuroncat.duckdb")["SmolLM2-360M-add"]
    run.neuron(31, 855).labels

Beneath those objects, `neuroncat.catalog` reads and writes the file and never imports torch,
and `neuroncat.ingest` runs models.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from neuroncat.app.objects.bound_catalog import open as open
    from neuroncat.catalog.errors import NeuroncatError
    from neuroncat.catalog.store.reader import Catalog
    from neuroncat.catalog.tasks.definitions import make_task

__all__ = ["Catalog", "NeuroncatError", "make_task"]  # a star import must not hide Python's own `open`
_HOMES = {
    "open": "app.objects.bound_catalog",
    "Catalog": "catalog.store.reader",
    "make_task": "catalog.tasks.definitions",
    "NeuroncatError": "catalog.errors",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `neuroncat --help` does not wait for the database.
    if name not in _HOMES:
        raise AttributeError(f"module 'neuroncat' has no attribute {name!r}")
    return getattr(import_module(f"neuroncat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*_HOMES, *(name for name in globals() if name.startswith("__"))]
