import numpy as np
import pytest
import tiny

from neuroncat import Catalog
from neuroncat.catalog.merge import merge
from neuroncat.catalog.similar import similar
from neuroncat.ingest import record
from neuroncat.ingest.progress import QUIET


def test_a_recorded_grid_is_the_models(catalog):
    [row] = catalog.sql(
        "SELECT place, layer, neuron FROM neurons WHERE place = 1 AND layer = 1 AND rank = 48"
    )
    neuron = tuple(row.values())
    assert (record(catalog, [neuron], progress=QUIET), record(catalog, [neuron])) == ([neuron], [])
    grid = catalog.grid(**row)
    for prompt in catalog.sql("FROM prompts WHERE a = 12"):
        true = tiny.plain_pass(tiny.model(), prompt["token_ids"] + prompt["answer_ids"])[1][
            1, -3, row["neuron"]
        ]
        assert grid.values[12, prompt["b"]] == pytest.approx(
            float(true), abs=float(np.ptp(grid.values[~grid.missing])) / 500 + 1e-5
        )
    assert (
        len(catalog.sql("FROM neuron_outputs WHERE layer = 1 AND neuron = $neuron", neuron=row["neuron"]))
        == 1
    )
    assert len(similar(catalog, **row)) == 8


def test_a_merge_takes_no_grid_whose_weights_are_on_other_tokens(catalog, shared_catalog, tmp_path):
    [last] = catalog.sql(
        "SELECT place, layer, neuron FROM neurons WHERE place = 0 AND layer = 0 AND rank = 48"
    )
    record(catalog, [tuple(last.values())], progress=QUIET)
    with catalog.session(write=True) as connection:
        connection.exec_driver_sql("UPDATE tokens SET weight_index = NULL WHERE weight_index = 10")
    joined = Catalog(tmp_path / "joined.duckdb")
    merge(joined, shared_catalog.path, catalog.path)
    assert joined.sql("FROM grids ORDER BY ALL") == shared_catalog.sql("FROM grids ORDER BY ALL")
