"""An explanation and a study's result, as a notebook shows them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from neuroncat.catalog.explain import COUNT, Explanation
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Rows, html_block
from neuroncat.catalog.studies.results import Result

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@dataclass(frozen=True, eq=False, repr=False)
class BoundExplanation(Explanation):
    """What neurons add directly to each token of one answer."""

    catalog: Catalog = field(kw_only=True)

    def table(self, count: int = COUNT) -> Rows:
        """For each token: the `count` parts that raised it most, as many that lowered it, and the rest."""
        return self.rows(self.catalog, count)

    def text(self, count: int = COUNT) -> str:
        """The same as the command prints it, with how to read it."""
        return self.describe(self.catalog, count)

    def _repr_html_(self) -> str:
        return html_block(self.text())


class StudyReport(Result):
    """A stored study. `rows` has every figure, and `digest` the few that give the finding."""

    def plots(self) -> "dict[str, Figure]":
        """Its figures, by heading."""
        from neuroncat.app.study_figures import figures

        return figures(self)
