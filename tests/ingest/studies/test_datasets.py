import numpy as np

from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.task import Problems
from neuroncat.ingest.studies import datasets


def test_carries_and_number_words():
    a, b = np.array([15, 14, 150, 199, 203]), np.array([5, 4, 60, 100, 94])
    assert datasets.carries(Problems(make_task("add", operands="0-203"), a, b))["carry"].tolist() == [
        True,
        False,
        True,
        False,
        False,
    ]
    assert datasets.carries(Problems(make_task("sub", operands="0-203"), a, b))["borrow"].tolist() == [
        False,
        False,
        True,
        False,
        True,
    ]
    assert list(map(datasets.number_words, (0, 13, 40, 97, 100, 2401))) == [
        *("zero", "thirteen", "forty", "ninety-seven", "one hundred", "two thousand four hundred one")
    ]
