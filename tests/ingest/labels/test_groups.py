import numpy as np
import pytest
import torch

from neuroncat.ingest.labels.groups import Grouping, Groups


@pytest.mark.parametrize("sizes", [[3, 7, 1], [100, 27], [300, 2]])
@pytest.mark.parametrize("swap", [False, True])
def test_counts_and_sums_are_those_of_one_hot_products(sizes, swap, monkeypatch):
    monkeypatch.setattr("neuroncat.ingest.labels.groups.PROMPTS_AT_ONCE", 128)
    random = np.random.default_rng(0)
    codes, held_out = [random.integers(size, size=500) for size in sizes], random.random(500) < 0.3
    values = torch.as_tensor(random.normal(size=(500, 4))).float()
    groups = Groups(codes, sizes, held_out, torch.device("cpu"))
    if swap:
        groups.sums(values)  # what it remembers of its own halves must not carry over
        groups, held_out = groups.swapped(), ~held_out
    member, sums = (
        np.hstack([np.eye(size)[own] for own, size in zip(codes, sizes, strict=True)]),
        groups.sums(values),
    )
    for at, half in enumerate((~held_out, held_out)):
        assert groups.prompts[at] == half.sum()
        assert (groups.counts[at].numpy() == member[half].sum(0)).all()
        assert (groups.shared_counts[at].numpy() == member[half].T @ member[half]).all()
        assert sums.groups[at].numpy() == pytest.approx(
            member[half].T @ (values - sums.centre).numpy()[half], abs=1e-4
        )


def test_one_odd_prompt_is_enough_to_split_a_group():
    values = np.arange(1000) % 7
    grouping = Grouping.by(values)
    assert grouping.determines(values)
    assert not grouping.determines(values + (np.arange(1000) == 500))
