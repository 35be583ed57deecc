"""Where the model is wrong, and which neurons break their labels there. The stored grids are enough.

A neuron's slip is its activation less what its labels predict. To first order it costs the lead

    lost = -gradient * slip

Gradients are stored for a sample of prompts only, so a prompt takes the mean gradient of its side of the
neuron's first label. The sides differ: more of a carry neuron helps where there is a carry, and harms elsewhere.
"""

from dataclasses import dataclass

import numpy as np

from neuroncat.catalog.bags import Neuron
from neuroncat.catalog.heuristics.labels import Fit, Label
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.store.weights import gradient_sample
from neuroncat.catalog.tasks.task import Problems


@dataclass(frozen=True, eq=False)
class Suspect:
    """A labelled top neuron."""

    neuron: Neuron
    fit: Fit
    gradients: tuple[float, float]  # of the lead: where its label calls it silent, and active

    @property
    def label(self) -> Label:
        return self.fit.real[0]

    def lost(self, problems: Problems, activations: np.ndarray) -> np.ndarray:
        """The lead that its slip costs on each problem."""
        silent, active = self.gradients
        return np.where(self.label.active(problems), active, silent) * (
            self.fit.predict(problems) - activations
        )


def wrong_tokens(catalog: Catalog, run: Run, place: int) -> np.ndarray:
    """On which of `catalog.problems(run, place)` the model's token at that place is wrong."""
    return catalog.arrays(
        "SELECT predicted_id != answer_id AS wrong FROM predictions WHERE run = $run AND place = $place ORDER BY a, b",
        run=run.run,
        place=place,
    )["wrong"]


def suspects(catalog: Catalog, run: Run, place: int, wrong: np.ndarray, right: np.ndarray) -> list[Suspect]:
    """The neurons whose slips cost more on the `wrong` prompts than on the `right` ones, the costliest first.

    Both are indices into `catalog.problems(run, place)`.
    """
    costs = {}
    with catalog.session():
        labelled = _labelled(catalog, run, place)
        for stack in catalog.grid_stacks(place, run, prompts=np.append(wrong, right)):
            for layer, neuron, values in zip(stack.layer, stack.neuron, stack.values, strict=True):
                if suspect := labelled.get(Neuron(place, layer, neuron)):
                    lost = suspect.lost(stack.problems, values)
                    costs[suspect] = lost[: len(wrong)].mean() - lost[len(wrong) :].mean()
    return sorted((suspect for suspect in costs if costs[suspect] > 0), key=lambda suspect: -costs[suspect])


def _labelled(catalog: Catalog, run: Run, place: int) -> dict[Neuron, Suspect]:
    stored = catalog.arrays(
        "FROM stored_gradients WHERE run = $run AND place = $place", run=run.run, place=place
    )
    problems, _ = catalog.problems(run, place)
    in_sample, columns = gradient_sample(catalog, run, place, problems)
    sampled = problems.take(in_sample)
    neurons = [Neuron(place, *pair) for pair in np.c_[stored["layer"], stored["neuron"]].tolist()]
    found = {}
    for neuron, fit, gradients in zip(neurons, catalog.fits(run, neurons), stored["gradients"], strict=True):
        if fit.real:
            side = fit.real[0].active(sampled)
            # A side with no sampled prompt counts as costing nothing.
            means = np.bincount(side, gradients[columns], 2) / np.bincount(side, minlength=2).clip(1)
            found[neuron] = Suspect(neuron, fit, (means[0], means[1]))
    return found
