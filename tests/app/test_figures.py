import base64
import io

import numpy as np
import pytest
from PIL import Image

from neuroncat.app import figures, plots
from neuroncat.catalog import survey
from neuroncat.catalog.portrait import portrait
from neuroncat.catalog.store.grids import Grid


def test_a_grid_downloads_the_activations_that_sql_gives(shared_catalog):
    place, layer, neuron = survey.best_examples(shared_catalog, place=1)[0]
    of = portrait(shared_catalog, layer, neuron, place)
    drawn, beside = figures.activation(of), figures.predicted(of)
    stored = shared_catalog.sql(f"FROM activations WHERE (place, layer, neuron) = (1, {layer}, {neuron})")
    assert {(row["a"], row["b"]): row["activation"] for row in plots.data_of(drawn)} == pytest.approx(
        {(row["a"], row["b"]): row["value"] for row in stored}, abs=1e-5
    )
    assert (drawn.layout.xaxis.title.text, drawn.layout.yaxis.title.text) == ("b", "a")
    assert -drawn.data[0].zmin == drawn.data[0].zmax == beside.data[0].zmax >= np.abs(of.activations).max()
    centred = plots.data_of(figures.activation(of, centred=True)).frame()["activation − mean"]
    assert abs(centred.mean()) < 0.01 * centred.std()


def test_text_in_a_figure_is_never_a_tag_and_downloads_as_it_was():
    drawn = plots.bars(["<b>7", "07"], {"<a href='x'>": [1, 2], "other": [3, 4]}, ("token", "weight"))
    assert "<" not in drawn.data[0].name + drawn.data[0].x[0] and drawn.layout.xaxis.type == "category"
    assert plots.data_of(drawn)[0] == {"series": "<a href='x'>", "token": "<b>7", "weight": 1}


def test_a_thumbnail_has_a_going_up_and_zero_in_the_middle_of_its_colours():
    values = np.array([[2, -2], [0, np.nan]], np.float32)
    png = base64.b64decode(Grid(values, np.arange(2), np.arange(2)).thumbnail().partition(",")[2])
    (zero, missing), (high, low) = np.array(Image.open(io.BytesIO(png)).convert("RGBA")).tolist()
    assert (zero, high, low, missing[3]) == ([247, 247, 247, 255], [103, 0, 31, 255], [5, 48, 97, 255], 0)
