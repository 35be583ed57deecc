"""Stored output weights, gradients and logits, lined up with neurons and prompts."""

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store.literals import listed
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.tasks.task import Problems


def weights_on_answers(catalog: Catalog, run: Run, layer: np.ndarray, neuron: np.ndarray) -> np.ndarray:
    """[neurons, answer tokens]. A token's column is its `weight_index`."""
    found = catalog.arrays(
        "SELECT weights[:(SELECT count(*) FROM tokens WHERE run = $run AND is_answer)] AS weights FROM neuron_outputs"
        f" JOIN {listed('layer, neuron', np.c_[layer, neuron])} USING (layer, neuron) WHERE run = $run ORDER BY position",
        run=run.run,
    )["weights"]
    if len(found) < len(layer):
        raise NeuroncatError(
            f"run {run.run} has no output weights: its {run.unit}s have no direct path to the logits"
        )
    return np.stack(list(found))


def gradient_sample(
    catalog: Catalog, run: Run, place: int, problems: Problems
) -> tuple[np.ndarray, np.ndarray]:
    """Which of the place's problems have stored gradients, and the column of each of those."""
    found = catalog.arrays(
        "FROM stored_samples WHERE run = $run AND place = $place ORDER BY a, b", run=run.run, place=place
    )
    return problems.among(Problems(problems.task, found["a"], found["b"]).pairs), found["position"]


def sampled_gradients(
    catalog: Catalog, run: Run, place: int, layer: np.ndarray, neuron: np.ndarray
) -> np.ndarray:
    """[top neurons, sampled prompts]"""
    found = catalog.arrays(
        f"SELECT gradients FROM stored_gradients JOIN {listed('layer, neuron', np.c_[layer, neuron])} USING (layer, neuron)"
        " WHERE run = $run AND place = $place ORDER BY position",
        run=run.run,
        place=place,
    )
    return np.stack(list(found["gradients"]))


def known_logits(catalog: Catalog, run: Run, count: int) -> Rows:
    """Some prompts with the logit of their last answer token, by which to recognise the run's model."""
    return catalog.sql(
        "SELECT a, b, token_ids, answer_ids, answer_logit FROM prompts JOIN predictions USING (run, a, b)"
        " WHERE run = $run AND place = 0 ORDER BY hash(a, b) LIMIT $count",
        run=run.run,
        count=count,
    )


def answer_columns(catalog: Catalog, run: Run, place: int) -> np.ndarray:
    """For each prompt of a place, the column of its right token."""
    return catalog.arrays(
        "SELECT weight_index FROM predictions JOIN tokens USING (run)"
        " WHERE run = $run AND place = $place AND token_id = answer_id ORDER BY a, b",
        run=run.run,
        place=place,
    )["weight_index"]
