from dataclasses import replace

import numpy as np
import pytest

from neuroncat.catalog import survey
from neuroncat.catalog.errors import NeedsModelError
from neuroncat.catalog.portrait import answer_weights, elsewhere, portrait, tokens_written


@pytest.fixture(scope="module")
def best(shared_catalog):
    """At place 1, which the prompts with short answers lack."""
    _, layer, neuron = survey.best_examples(shared_catalog, place=1)[0]
    return portrait(shared_catalog, layer, neuron, place=1)


def own(best):
    return "activations JOIN prompts USING (a, b) WHERE (place, layer, neuron) = ({}, {}, {})".format(
        *best.neuron
    )


@pytest.mark.parametrize(("variable", "modulus"), [("a", None), ("b", None), ("result", None), ("result", 7)])
def test_means_are_those_of_sql(shared_catalog, best, variable, modulus):
    expected = shared_catalog.arrays(
        f"SELECT {variable} % {modulus or 1000} AS x, avg(value) AS mean FROM {own(best)} GROUP BY x ORDER BY x"
    )
    x, series = best.means(variable, modulus)
    assert x.tolist() == expected["x"].tolist()
    assert series["measured"] == pytest.approx(expected["mean"], abs=1e-5)


def test_the_histogram_and_the_extremes_are_those_of_sql(shared_catalog, best):
    expected = shared_catalog.arrays(
        f"SELECT a, b, value, {best.rules[0].sql} AS holds FROM {own(best)} ORDER BY value, a, b"
    )
    centres, counts = best.histogram()
    nearest = np.abs(expected["value"][:, None] - centres).argmin(1)
    assert (
        counts["primary label holds"].tolist()
        == np.bincount(nearest[expected["holds"]], minlength=51).tolist()
    )
    assert sum(counts.values()).sum() == len(nearest) < 400
    assert [(row["a"], row["b"]) for row in best.strongest(-1)] == list(
        zip(expected["a"], expected["b"], strict=True)
    )[:8]
    assert best.strongest()[0]["activation"] == pytest.approx(expected["value"][-1], abs=1e-5)


def test_what_it_writes_and_its_other_places(shared_catalog, best):
    tokens, weights = answer_weights(shared_catalog, best)
    written = tokens_written(shared_catalog, best)
    assert tokens == list("0123456789")
    assert written["suppressed"][0][1] <= weights.min() < weights.max() <= written["promoted"][0][1]
    assert [(row["run"], row["place"]) for row in elsewhere(shared_catalog, best)] == [("tiny", 0)]


def test_a_feature_is_not_the_neuron_of_its_number(shared_catalog, best):
    as_feature = replace(best, run=replace(best.run, run="features", dictionary_weights="other"))
    assert not elsewhere(shared_catalog, as_feature)


def test_a_neuron_without_a_grid_has_only_its_prediction(shared_catalog):
    row = shared_catalog.sql("FROM neurons WHERE place = 0 AND NOT has_grid")[0]
    bare = portrait(shared_catalog, row["layer"], row["neuron"])
    assert list(bare.means("a")[1]) == ["labels predict"]
    with pytest.raises(NeedsModelError, match="no stored grid"):
        bare.histogram()
