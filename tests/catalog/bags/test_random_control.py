import numpy as np

from neuroncat.catalog.bags import Neuron
from neuroncat.catalog.bags.random_control import same_layers


def test_a_control_is_other_neurons_of_the_same_layers():
    neurons = [Neuron(0, 1, index) for index in range(20)] + [Neuron(0, 2, 5)]
    drawn = same_layers(neurons, set(neurons), 48, np.random.default_rng(0))
    assert [neuron[:2] for neuron in drawn] == [neuron[:2] for neuron in neurons]
    assert len({*drawn, *neurons}) == 42


def test_avoided_neurons_come_only_when_a_layer_has_no_others():
    neurons = [Neuron(0, 1, index) for index in range(5)]
    drawn = same_layers(neurons, set(neurons), 8, np.random.default_rng(0))
    assert [neuron in neurons for neuron in drawn] == [False, False, False, True, True]
    assert len(set(drawn)) == 5
