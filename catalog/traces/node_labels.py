"""Which label speaks for each unit of a trace, and which units fold into one node.

A unit is in a trace because of its swing: its activation less its mean. Each of its labels predicts a swing too,
coefficient * (whether the rule holds - how often it does). The label that predicts the most of it speaks for the unit.
"""

from collections.abc import Sequence
from dataclasses import replace

from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.tasks.task import Problems
from neuroncat.catalog.traces import Node


def labelled_and_folded(catalog: Catalog, run: Run, problem: Problems, nodes: Sequence[Node]) -> list[Node]:
    """Units at one position fold together if one heuristic, or near copies of it, speak for them all."""
    known = {node.neuron: node for node in nodes if node.neuron}
    with catalog.session():
        fits = catalog.fits(run, list(known))
        halves = {place: catalog.problems(run, place) for place in {neuron.place for neuron in known}}
        leaders = {
            (row["place"], row["heuristic"]): row["leader"]
            for row in catalog.sql("FROM heuristic_leaders WHERE run = $run", run=run.run)
        }
    fitting = {place: problems.take(~held_out) for place, (problems, held_out) in halves.items()}
    changed: dict[str, Node] = {}
    folds: dict[tuple[int, str], str] = {}
    for ((place, _, _), node), fit in zip(known.items(), fits, strict=True):
        assert node.activation is not None and node.mean_activation is not None
        swing, readings = node.activation - node.mean_activation, []
        for label in fit.labels:
            rule, holds = label.rule.sql, bool(label.rule.mask(problem)[0])
            accounted = float(label.coefficient * (holds - label.rule.mask(fitting[place]).mean()) / swing)
            readings.append(
                replace(node, heuristic=rule, holds=holds, is_echo=label.is_echo, accounted=accounted)
            )
        node = max(readings, key=lambda reading: reading.accounted or 0, default=node)
        if node.heuristic and node.speaks:
            leader = leaders.get((place, node.heuristic), node.heuristic)
            node = replace(node, fold=folds.setdefault((place, leader), node.node))
        changed[node.node] = node
    return [changed.get(node.node, node) for node in nodes]
