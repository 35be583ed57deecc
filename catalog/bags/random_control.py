"""The random control of a knockout: as many other neurons, from the same layers and places."""

from collections.abc import Container, Iterator, Sequence

import numpy as np

from neuroncat.catalog.bags import Neuron
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import Run

Pool = int | np.ndarray  # a layer's width, or a mask [places, layers, units]


def control_pool(catalog: Catalog, run: Run) -> Pool:
    """What a control may be drawn from. Removing a feature that never fires would be no test."""
    return catalog.neuron_values(run, "fires") > 0 if run.dictionary else run.neurons_per_layer


def same_layers(
    neurons: Sequence[Neuron], avoided: Container[Neuron], pool: Pool, random: np.random.Generator
) -> list[Neuron]:
    """For each neuron, a random one of its layer and place. An avoided one comes only when no other is left."""

    def queue(place: int, layer: int, shuffled: np.ndarray) -> Iterator[Neuron]:
        for last_resort in (False, True):
            drawn = (Neuron(place, layer, index) for index in shuffled.tolist())
            yield from (neuron for neuron in drawn if (neuron in avoided) == last_resort)

    layers = dict.fromkeys(neuron[:2] for neuron in neurons)
    among = {at: np.arange(pool) if isinstance(pool, int) else np.flatnonzero(pool[at]) for at in layers}
    queues = {at: queue(*at, random.permutation(among[at])) for at in layers}
    return [next(queues[neuron[:2]]) for neuron in neurons]
