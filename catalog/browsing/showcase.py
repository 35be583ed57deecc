"""The neurons that stand for a run when it is shared."""

from neuroncat.catalog import usage
from neuroncat.catalog.bags import Neuron
from neuroncat.catalog.browsing import carriers
from neuroncat.catalog.browsing.browse import neurons_in
from neuroncat.catalog.errors import check_count, option
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import Run

PUBLISHED, EXTRACTED = 50, 100  # of each place, by default


def leading_neurons(catalog: Catalog, run: Run, top: int) -> list[Neuron]:
    """At each place, the `top` neurons whose labels carry the most lead; then that of each leading heuristic."""
    check_count(top, option("top"))
    order = "contribution DESC NULLS LAST, effect DESC, layer, neuron"  # a run of 0.2.0 has only effects
    with catalog.session():
        neurons = neurons_in(
            catalog.sql(
                "SELECT place, layer, neuron FROM stored_neurons WHERE run = $run"
                f" QUALIFY row_number() OVER (PARTITION BY place ORDER BY {order}) <= $top ORDER BY place, {order}",
                run=run.run,
                top=top,
            )
        )
        for place in usage.open_places(catalog, run) if run.method > 1 else ():
            neurons += (each.neuron for each in carriers.leading(catalog, run, place) if each.neuron)
    return list(dict.fromkeys(neurons))
