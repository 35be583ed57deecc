"""The run and place that a page is looking at, and answers that are kept until the file changes."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from shlex import quote
from typing import Any, TypeVar
from urllib.parse import urlencode

from neuroncat.catalog.places import place_names
from neuroncat.catalog.store.paths import stamp
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.tasks.folds import Fold

T = TypeVar("T")


@dataclass(frozen=True)
class View:
    catalog: Catalog
    run: Run
    place: int
    read_only: bool
    fold: Fold | None = None

    @property
    def unit(self) -> str:
        """What the pages call one of the run's units: "neuron", or "feature" for a dictionary's."""
        return self.run.unit

    @property
    def place_names(self) -> list[str]:
        return place_names(self.catalog, self.run)

    @property
    def place_name(self) -> str:
        return self.place_names[self.place]

    def link(self, page: str, **parameters: object) -> str:
        """The address of a page, in this run and place unless the parameters name others."""
        here = {"run": self.run.run, "place": self.place} | ({"fold": self.fold} if self.fold else {})
        return f"./{page}?" + urlencode(here | parameters)

    def neuron_link(self, layer: int, neuron: int, **elsewhere: object) -> str:
        return self.link("neuron", neuron=f"{layer}:{neuron}", **elsewhere)

    def command(self, words: str) -> str:
        """A command on this run, to copy. Visitors are not told where the file is."""
        db = self.catalog.path.name if self.read_only else str(self.catalog.path)
        return f"neuroncat {words} --run {quote(self.run.run)} --db {quote(db)}"


def remembered(ask: Callable[..., T], catalog: Catalog, *arguments: Hashable) -> T:
    """`ask(catalog, *arguments)`, kept until the file changes. Callers share the answer, so they must not change it."""
    return _ask(stamp(catalog.path), ask, catalog, *arguments)


@lru_cache(maxsize=64)
def _ask(_stamp: Hashable, ask: Callable[..., Any], *arguments: Hashable) -> Any:
    return ask(*arguments)
