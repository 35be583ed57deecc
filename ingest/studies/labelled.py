"""A run's top neurons and their labels, as the studies of neurons need them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from neuroncat.catalog.heuristics.labels import Label
from neuroncat.catalog.tasks.task import Problems
from neuroncat.ingest.model.network import UnservedError
from neuroncat.ingest.studies.context import Context


@dataclass(frozen=True, eq=False)
class Labelled:
    """The top neurons of the later layers that have a label other than an echo, the largest effect first."""

    neurons: np.ndarray  # [neurons, (place, layer, neuron)]
    effect: np.ndarray
    labels: list[list[Label]]

    @classmethod
    def of(cls, context: Context) -> Self:
        catalog, run = context.subject.catalog, context.subject.run
        found = catalog.arrays(
            "SELECT DISTINCT place, layer, neuron, effect FROM stored_labels"
            " WHERE run = $run AND layer >= $first AND is_top AND NOT is_echo ORDER BY effect DESC, 1, 2, 3",
            run=run.run,
            first=first_layer(context),
        )
        if not len(found["effect"]):
            raise UnservedError(f"run {run.run} has no labelled top {run.unit}s in these layers")
        neurons = np.stack([found[name] for name in ("place", "layer", "neuron")], axis=1)
        return cls(neurons, found["effect"], [fit.real for fit in catalog.fits(run, neurons.tolist())])

    def matching(self, problems: Problems) -> np.ndarray:
        """[problems, neurons]: one of the neuron's labels calls it active."""
        return np.stack(
            [np.any([label.active(problems) for label in labels], axis=0) for labels in self.labels], axis=1
        )


def first_layer(context: Context) -> int:
    """Early MLPs turn tokens into numbers. The heuristics that give the answer come later."""
    run, layers = context.subject.run, context.network.units.layers
    if (first := context.options.from_layer) is None:
        first = min(run.layers // 2, layers[-1])
    if first > layers[-1]:
        raise UnservedError(f"run {run.run} has no {run.unit}s after layer {layers[-1]}")
    context.note(f"{run.unit.title()}s are those of layers {max(first, layers[0])}-{layers[-1]}.")
    return first


def neuron_column(context: Context, column: str) -> np.ndarray:
    """[places, layers, neurons]"""
    return context.subject.catalog.neuron_values(context.subject.run, column)
