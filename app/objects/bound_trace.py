"""A trace, as a notebook shows it."""

from dataclasses import dataclass, field

from neuroncat.app.objects import recast
from neuroncat.app.objects.bound_bag import BoundBag
from neuroncat.app.trace_drawing import trace_svg
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import html_block
from neuroncat.catalog.traces import Trace
from neuroncat.catalog.traces.graph_file import neuronpedia_graph


@dataclass(frozen=True, eq=False, repr=False)
class BoundTrace(Trace):
    """The graph behind one token of one answer. `edges`, `node_rows()` and `check_rows()` are its tables."""

    catalog: Catalog = field(kw_only=True)

    def svg(self) -> str:
        """The drawing, as the text of an SVG file."""
        return trace_svg(self.catalog, self)

    def neuronpedia(self) -> str:
        """The text of Neuronpedia's graph JSON."""
        return neuronpedia_graph(self)

    def bag(self) -> BoundBag:
        """A new bag, not yet saved, of its neurons at the positions that predict the answer."""
        return recast(self.as_bag(self.catalog), BoundBag, catalog=self.catalog)

    def _repr_html_(self) -> str:
        return self.svg() + html_block(self.check_rows())
