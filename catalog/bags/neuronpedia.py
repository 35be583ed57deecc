"""A bag as Neuronpedia's list, under the names that it has for models and dictionaries."""

import re
from pathlib import Path

from neuroncat.catalog import dictionaries
from neuroncat.catalog.bags import Bag
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.store.runs import Run

MOST_ENTRIES = 150


def quick_list(catalog: Catalog, bag: Bag, run: Run) -> Rows:
    if run.adapter:
        raise NeuroncatError(
            f"run {run.run} has an adapter, and Neuronpedia would show the base model's {run.unit}s"
        )
    distinct = dict.fromkeys((neuron.layer, neuron.neuron) for neuron in bag.neurons)
    if len(distinct) > MOST_ENTRIES:
        raise NeuroncatError(
            f"a Neuronpedia list holds {MOST_ENTRIES} {run.unit}s, and this bag has {len(distinct):,}:"
            " make a smaller bag"
        )
    sources = {layer: (model_id(run), str(layer)) for layer, _ in distinct}
    for layer, coder in dictionaries.coders(catalog, run).items():
        if layer in sources and not coder["neuronpedia"]:
            raise NeuroncatError(
                f"Neuronpedia is not known to host layer {layer} of the dictionary {run.dictionary}"
            )
        sources[layer] = (coder["neuronpedia"] or "").partition("/")[::2]
    return Rows(
        {"modelId": sources[layer][0], "layer": sources[layer][1], "index": str(index)}
        for layer, index in distinct
    )


def model_id(run: Run) -> str:
    model = Path(run.model).name.lower()
    for hub, theirs in (
        (r"^gpt2$", "gpt2-small"),
        (r"^(meta-)?llama-(?=\d)", "llama"),
        (r"-instruct$", "-it"),
    ):
        model = re.sub(hub, theirs, model)
    return model
