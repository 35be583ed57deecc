"""The random control of a knockout: as many other neurons, from the same layers and places."""

from collections.abc import Container, Sequence

import numpy as np

from neuroncat.catalog.bags import Neuron


def same_layers(
    neurons: Sequence[Neuron], avoided: Container[Neuron], width: int, random: np.random.Generator
) -> list[Neuron]:
    """For each neuron, a random one of its layer and place. An avoided one comes only when no other is left."""
    queues = {}
    for place, layer in dict.fromkeys(neuron[:2] for neuron in neurons):
        shuffled = [Neuron(place, layer, index) for index in random.permutation(width).tolist()]
        queues[place, layer] = iter(sorted(shuffled, key=lambda neuron: neuron in avoided))
    return [next(queues[neuron[:2]]) for neuron in neurons]
