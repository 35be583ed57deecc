import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from neuroncat.ingest.model.packing import Sequences, pack

token_lists = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=40)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(token_lists, st.integers(0, 3), st.integers(1, 40))
def test_each_slot_sees_exactly_its_own_sequence(lists, first_hooked, width):
    packing = pack(Sequences.of(lists, first_hooked), width)
    cached = len(packing.prefix)
    assert cached <= first_hooked
    assert sorted(packing.order) == list(range(len(lists)))
    for at, sequence in enumerate(packing.order):
        row = np.searchsorted(packing.row_starts, at, side="right") - 1
        for position in range(cached, len(lists[sequence])):
            query = packing.columns[at, position - cached]
            seen = [key for key in range(query + 1) if query < packing.ends[row, key]]
            assert [*packing.prefix, *packing.tokens[row, seen]] == lists[sequence][: position + 1]
            assert list(packing.positions[row, seen]) == list(range(cached, position + 1))


@settings(derandomize=True, deadline=None)
@given(token_lists)
def test_a_wide_row_holds_each_prefix_once(lists):
    prefixes = {tuple(tokens[: end + 1]) for tokens in lists for end in range(len(tokens))}
    assert pack(Sequences.of(lists), 1000).tokens.size == len(prefixes)


def test_branches_part_equal_sequences_from_where_they_differ():
    sequences = Sequences(np.array([[5, 6, 7]] * 3), 0, branches=np.array([[0, 0, 0], [0, 1, 0], [0, 1, 0]]))
    assert pack(sequences, 100).tokens.tolist() == [[5, 6, 7, 6, 7]]
