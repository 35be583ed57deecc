import shutil

import duckdb
import pytest

from neuroncat import Catalog, NeuroncatError
from neuroncat.catalog import compose
from neuroncat.catalog.bags import bag_names, load_bag, save_bag
from neuroncat.catalog.merge import merge


def test_merging_back_and_forth_adds_each_bag_once(catalog, tmp_path):
    other = Catalog(shutil.copy(catalog.path, tmp_path / "other.duckdb"))
    for neuron, own in enumerate((catalog, other)):
        save_bag(own, "differs", compose.of_neurons(own, [(0, 1, neuron)]))
        save_bag(own, "same", compose.of_neurons(own, [(0, 1, 7)], recipe=f"way {neuron}"))
    for _ in range(2):
        merge(catalog, other)
        merge(other, catalog)
    assert bag_names(catalog) == bag_names(other) == ["differs", "same", "differs-2"]
    assert load_bag(catalog, "differs-2").neurons == load_bag(other, "differs").neurons


def test_a_column_name_in_the_other_file_stays_a_name(catalog, tmp_path):
    with duckdb.connect(catalog.path) as raw:
        raw.execute("""ALTER TABLE heads RENAME direct_logit TO "effect"" * 0 AS ""direct_logit" """)
    with pytest.raises(NeuroncatError, match="column"):
        merge(target := Catalog(tmp_path / "new.duckdb"), catalog)
    assert not target.runs()
