"""The run's mean of every embedding, head and neuron: what a part is set to in order to remove it.

The catalog has each neuron's mean where it predicts a place, over the whole fitting half. Every other mean is
taken here, on a sample of fitting prompts that have the place, among the tokens that play the same role.
"""

import numpy as np
import torch

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.ingest.interventions.activations import Activations, RoleMeans, sites
from neuroncat.ingest.interventions.subject import Subject
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Site
from neuroncat.ingest.prompts.spans import with_groups
from neuroncat.ingest.prompts.tokens import Prompts

SAMPLE = 24  # running these is the largest cost of a first trace
EMBEDDING = Site("residual", 0)


def varying(prompts: Prompts, place: int) -> np.ndarray:
    """The mask from each prompt's first operand to the position that predicts the place."""
    first = prompts.in_group.any(1).argmax(1)
    return (prompts.depth >= first[:, None]) & (
        prompts.depth <= prompts.position(slice(None), place)[:, None]
    )


def has_means(subject: Subject, place: int) -> bool:
    return place < subject.run.places and not subject.catalog.problems(subject.run, place)[1].all()


def run_means(subject: Subject, runner: Runner, prompts: Prompts, place: int, at: np.ndarray) -> Activations:
    """At the spots of `at`. The prompts have their token groups."""
    if (key := ("means", place)) not in subject.memo:
        subject.memo[key] = _means(subject, runner, place)
    sampled, stored = subject.memo[key]
    means = sampled.at(prompts, at)
    for predicted in range(place, min(prompts.places, subject.run.places)):
        spots = np.flatnonzero(prompts.at_place(predicted)[at])
        for site in sites(runner.network, "neurons"):
            means[site][spots] = torch.as_tensor(stored[predicted, site.layer]).to(means[site])
    return means


def _means(subject: Subject, runner: Runner, place: int) -> tuple[RoleMeans, np.ndarray]:
    """The sample's, and the catalog's [places, layers, neurons]."""
    catalog, run, network = subject.catalog, subject.run, runner.network
    with catalog.session():
        if not has_means(subject, place):
            raise NeuroncatError(f"no training prompt of run {run.run} has a place {place} to take means on")
        problems, held_out = catalog.problems(run, place)
        chosen = np.random.default_rng([run.seed, 7]).permutation(np.flatnonzero(~held_out))[:SAMPLE]
        fitting = with_groups(network.tokenizer, subject.prompts(problems.take(chosen)))
        stored = catalog.neuron_values(run, "fitting_mean")
    wanted = [EMBEDDING, *sites(network, "heads"), *sites(network, "neurons")]
    return RoleMeans.measure(runner, fitting, varying(fitting, place), wanted, place), stored
