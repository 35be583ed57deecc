"""The random control of a knockout: as many other neurons, from the same layers and places."""

from collections.abc import Container, Iterator, Sequence

import numpy as np

from neuroncat.catalog.bags import Neuron


def same_layers(
    neurons: Sequence[Neuron], avoided: Container[Neuron], width: int, random: np.random.Generator
) -> list[Neuron]:
    """For each neuron, a random one of its layer and place. An avoided one comes only when no other is left."""

    def queue(place: int, layer: int, shuffled: np.ndarray) -> Iterator[Neuron]:
        for last_resort in (False, True):
            drawn = (Neuron(place, layer, index) for index in shuffled.tolist())
            yield from (neuron for neuron in drawn if (neuron in avoided) == last_resort)

    layers = dict.fromkeys(neuron[:2] for neuron in neurons)
    queues = {at: queue(*at, random.permutation(width)) for at in layers}
    return [next(queues[neuron[:2]]) for neuron in neurons]
