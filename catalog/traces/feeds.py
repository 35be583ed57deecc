"""What feeds a neuron and what it feeds, over a run: the stored edges of the latest study `edges`."""

from typing import Literal

from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Rows

LATEST = """
    FROM mean_edges WHERE place = $place AND experiment = (
        SELECT arg_max(experiment, created) FROM studies WHERE run = $run AND study = 'edges'
    )
"""
PRIMARY = """
    SELECT layer, neuron, heuristic, description, polarity, is_echo FROM neuron_labels
    WHERE run = $run AND place = $place AND turn = 1
"""


def has_edges(catalog: Catalog, place: int, run: RunName = None) -> bool:
    return bool(catalog.sql(f"{LATEST} LIMIT 1", run=catalog.run(run).run, place=place))


def linked_nodes(
    catalog: Catalog, node: str, side: Literal["source", "target"], place: int = 0, run: RunName = None
) -> Rows:
    """The sources of the edges into a node such as N24:1679, or the targets of those out of it, the strongest first.

    A neuron among them comes with its primary label. There are none unless the study took this node.
    """
    near, other = ("target", "source") if side == "source" else ("source", "target")
    return catalog.sql(
        f"""
        SELECT {other} AS node, {other}_kind AS kind, {other}_layer AS layer, {other}_number AS number,
            weight, low, high, description, polarity, is_echo
        FROM ({LATEST}) LEFT JOIN ({PRIMARY}) AS label
            ON {other}_kind = 'unit' AND {other}_layer = label.layer AND {other}_number = label.neuron
        WHERE {near} = $node ORDER BY abs(weight) DESC, node
        """,
        run=catalog.run(run).run,
        place=place,
        node=node,
    )


def heuristics_served(catalog: Catalog, place: int = 0, run: RunName = None) -> Rows:
    """For each head, its edges into neurons, summed by those neurons' primary labels. Near copies count as one.

    Only edges whose interval leaves out zero are counted. The head with the most comes first, and its strongest first.
    """
    return catalog.sql(
        f"""
        WITH served AS (
            SELECT source_layer AS layer, source_number AS head, coalesce(leader, label.heuristic) AS heuristic,
                sum(weight) AS weight, count(*) AS neurons
            FROM ({LATEST}) JOIN ({PRIMARY}) AS label ON (target_layer, target_number) = (label.layer, label.neuron)
            LEFT JOIN (FROM heuristic_leaders WHERE run = $run AND place = $place) USING (heuristic)
            WHERE source_kind = 'head' AND target_kind = 'unit' AND NOT is_echo AND low * high > 0 GROUP BY 1, 2, 3
        )
        SELECT layer, head, heuristic, description, weight, neurons
        FROM served JOIN (FROM heuristics WHERE run = $run) USING (heuristic) WHERE weight > 0
        ORDER BY sum(weight) OVER (PARTITION BY layer, head) DESC, layer, head, weight DESC
        """,
        run=catalog.run(run).run,
        place=place,
    )
