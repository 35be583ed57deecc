"""A run's top neurons and their labels, as the studies of neurons need them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from neuroncat.catalog.heuristics import NO_ECHO, Heuristic
from neuroncat.catalog.tasks.arithmetic import Problems
from neuroncat.ingest.model.network import UnservedError
from neuroncat.ingest.studies.context import Context


@dataclass(frozen=True, eq=False)
class Labelled:
    """The labelled top neurons of the later layers, the largest effect first."""

    neurons: np.ndarray  # [neurons, (place, layer, neuron)]
    effect: np.ndarray
    labels: list[list[str]]
    rules: dict[str, Heuristic]

    @classmethod
    def of(cls, context: Context) -> Self:
        catalog, run = context.subject.catalog, context.subject.run
        found = catalog.arrays(
            "SELECT place, layer, neuron, effect, list(heuristic ORDER BY turn) AS labels FROM stored_labels"
            f" WHERE run = $run AND layer >= $first AND rank <= $top AND {NO_ECHO}"
            " GROUP BY ALL ORDER BY effect DESC, 1, 2, 3",
            run=run.run,
            first=first_layer(context),
            top=run.top,
        )
        if not len(found["effect"]):
            raise UnservedError(f"run {run.run} has no labelled top neurons in these layers")
        if run.places > 1:
            context.note("Labels that only echo the forced token are left out.")
        labels = [list(texts) for texts in found["labels"]]
        neurons = np.stack([found[name] for name in ("place", "layer", "neuron")], axis=1)
        return cls(neurons, found["effect"], labels, catalog.heuristics(run, list(set().union(*labels))))

    def matching(self, problems: Problems) -> np.ndarray:
        """[problems, neurons]: one of the neuron's labels holds."""
        masks = {text: rule.mask(problems) for text, rule in self.rules.items()}
        return np.stack([np.any([masks[text] for text in texts], axis=0) for texts in self.labels], axis=1)


def first_layer(context: Context) -> int:
    """Early MLPs turn tokens into numbers. The heuristics that give the answer come later."""
    first = context.network.layers // 2 if context.options.from_layer is None else context.options.from_layer
    context.note(f"Neurons are those of layers {first}-{context.network.layers - 1}.")
    return first


def neuron_column(context: Context, column: str) -> np.ndarray:
    """[places, layers, neurons]"""
    return context.subject.catalog.neuron_values(context.subject.run, column)
