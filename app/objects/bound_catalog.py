"""`neuroncat.open`: a catalog whose runs and bags are objects."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Literal

from neuroncat.app.objects import recast
from neuroncat.app.objects.bound_bag import BoundBag
from neuroncat.app.objects.bound_run import BoundRun
from neuroncat.catalog.bags import list_bags, load_bag
from neuroncat.catalog.browsing.showcase import EXTRACTED, PUBLISHED
from neuroncat.catalog.compare import Comparison, compare
from neuroncat.catalog.extract import extract
from neuroncat.catalog.store.paths import DEFAULT_PATH
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Rows, html_block
from neuroncat.catalog.store.runs import Run


def open(path: str | PathLike[str] = DEFAULT_PATH) -> "BoundCatalog":
    """The catalog in this file. It holds the file only during a call, so there is nothing to close."""
    catalog = BoundCatalog(path)
    catalog.runs()  # a missing or foreign file fails here, and not at the first query
    return catalog


class BoundCatalog(Catalog):
    """`catalog[name]` is a run, and iterating gives the runs' names."""

    def __getitem__(self, name: str | Run) -> BoundRun:
        return recast(self.run(name), BoundRun, catalog=self)

    def __iter__(self) -> Iterator[str]:
        return (run.run for run in self.runs())

    def bag(self, name: str) -> BoundBag:
        """The bag that was saved under this name."""
        return recast(load_bag(self, name), BoundBag, catalog=self)

    def bags(self) -> Rows:
        """A row for each saved bag."""
        return list_bags(self)

    def compare(
        self,
        *runs: str | Run,
        show: Literal["overlap", "neurons", "timeline", "use", "features"] | None = None,
        place: int | None = None,
        top: int | None = None,
        related: bool = False,
    ) -> Comparison:
        """How far runs, or pairs files that were studied, share their heads, neurons and heuristics."""
        names = [run if isinstance(run, str) else self.run(run).run for run in runs]
        return compare(self, names, show, place, top, related)

    def publish(self, folder: str | PathLike[str], top: int = PUBLISHED, *, overwrite: bool = False) -> Path:
        """Write static pages of every run, and give the first. `top` neurons of each place get a page."""
        from neuroncat.app.publishing import publish

        return publish(self, folder, None, top, overwrite)

    def extract(
        self, path: str | PathLike[str], top: int = EXTRACTED, *, overwrite: bool = False
    ) -> "BoundCatalog":
        """Write a small catalog that has the `top` leading neurons of each place, and open it."""
        return open(extract(self, path, None, top, overwrite))

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def _repr_html_(self) -> str:
        runs = self.sql("SELECT run, model, operator, prompts, accuracy FROM runs ORDER BY created, run")
        return html_block(repr(self), runs)
