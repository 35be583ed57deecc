"""A run's top neurons and their labels, as the studies of neurons need them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from neuroncat.catalog.heuristics import NO_ECHO, Heuristic
from neuroncat.catalog.tasks.arithmetic import Problems
from neuroncat.ingest.model.network import UnservedError
from neuroncat.ingest.studies.lab import Lab


@dataclass(frozen=True, eq=False)
class Labelled:
    """The labelled top neurons of the later layers, the largest effect first."""

    neurons: np.ndarray  # [neurons, (place, layer, neuron)]
    effect: np.ndarray
    labels: list[list[str]]
    rules: dict[str, Heuristic]

    @classmethod
    def of(cls, lab: Lab) -> Self:
        catalog, run = lab.subject.catalog, lab.subject.run
        found = catalog.arrays(
            "SELECT place, layer, neuron, effect, list(heuristic ORDER BY turn) AS labels FROM stored_labels"
            f" WHERE run = $run AND layer >= $first AND rank <= $top AND {NO_ECHO}"
            " GROUP BY ALL ORDER BY effect DESC, 1, 2, 3",
            run=run.run,
            first=first_layer(lab),
            top=run.top,
        )
        if not len(found["effect"]):
            raise UnservedError(f"run {run.run} has no labelled top neurons in these layers")
        if run.places > 1:
            lab.note("Labels that only echo the forced token are left out.")
        labels = [list(texts) for texts in found["labels"]]
        neurons = np.stack([found[name] for name in ("place", "layer", "neuron")], axis=1)
        return cls(neurons, found["effect"], labels, catalog.heuristics(run, list(set().union(*labels))))

    def matching(self, problems: Problems) -> np.ndarray:
        """[problems, neurons]: one of the neuron's labels holds."""
        masks = {text: rule.mask(problems) for text, rule in self.rules.items()}
        return np.stack([np.any([masks[text] for text in texts], axis=0) for texts in self.labels], axis=1)


def first_layer(lab: Lab) -> int:
    """Early MLPs turn tokens into numbers. The heuristics that give the answer come later."""
    first = lab.network.layers // 2 if lab.options.from_layer is None else lab.options.from_layer
    lab.note(f"Neurons are those of layers {first}-{lab.network.layers - 1}.")
    return first


def neuron_column(lab: Lab, column: str) -> np.ndarray:
    """[places, layers, neurons]"""
    return lab.subject.catalog.neuron_values(lab.subject.run, column)
