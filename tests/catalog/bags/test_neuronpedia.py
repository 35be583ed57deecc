import json
from dataclasses import replace

import pytest

from neuroncat import NeuroncatError
from neuroncat.catalog import compose
from neuroncat.catalog.export import export
from neuroncat.catalog.writer import write_run


def listed(catalog, count, **about):
    tables = {name: list(catalog.sql(f"FROM {name}")) for name in ("stored_neurons", "tasks", "prompts")}
    for row in tables["prompts"]:
        del row["variables"]
    write_run(catalog, replace(catalog.run(), run="other", identity="other", **about), tables)
    neurons = [(0, *divmod(index, 48)) for index in range(count)]
    return json.loads(export(catalog, compose.of_neurons(catalog, neurons, "other"), "neuronpedia"))


@pytest.mark.parametrize(
    ("hub", "own"),
    [
        ("openai-community/gpt2", "gpt2-small"),
        ("meta-llama/Llama-3.1-8B", "llama3.1-8b"),
        ("google/gemma-2-2b", "gemma-2-2b"),
    ],
)
def test_a_list_names_the_model_as_neuronpedia_does(catalog, hub, own):
    assert listed(catalog, 1, model=hub) == [{"modelId": own, "layer": "0", "index": "0"}]


def test_a_list_that_neuronpedia_would_not_take_is_refused(catalog, monkeypatch):
    monkeypatch.setattr("neuroncat.catalog.bags.neuronpedia.MOST_ENTRIES", 50)
    with pytest.raises(NeuroncatError, match="holds 50 neurons, and this bag has 51"):
        listed(catalog, 51)


def test_an_adapted_models_neurons_are_not_listed_as_the_base_models(catalog):
    with pytest.raises(NeuroncatError, match="has an adapter"):
        listed(catalog, 1, adapter="lab/lora")
