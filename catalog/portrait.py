"""All that the catalog knows about one neuron, and the summaries of its grid."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from neuroncat.catalog.bags import Neuron, neuron_rows
from neuroncat.catalog.errors import NeedsModelError
from neuroncat.catalog.heuristics import Heuristic, Residues
from neuroncat.catalog.heuristics.vocabulary import PLAIN_VARIABLES
from neuroncat.catalog.store.grids import LEVELS, Grid
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.tasks.task import Problems, Task

BY_VALUE = "length(trim(token)), trim(token), token"  # the order in which answer tokens are shown
BINS = 51  # five stored levels each: bins that cut across the levels would show a false comb


@dataclass(frozen=True, eq=False)
class Portrait:
    run: Run
    task: Task
    neuron: Neuron
    facts: Row  # its row of `neurons`
    labels: Rows  # its rows of `neuron_labels`, the primary first and echoes last
    rules: list[Heuristic]  # of those labels
    predicted: Grid
    grid: Grid | None

    @cached_property
    def problems(self) -> Problems:
        """The prompts of its place."""
        rows, columns = np.nonzero(~self.predicted.missing)
        return Problems(self.task, self.predicted.a[rows], self.predicted.b[columns])

    @property
    def measured(self) -> Grid:
        if self.grid is None:
            place, layer, neuron = self.neuron
            raise NeedsModelError(f"L{layer} N{neuron} has no stored grid at place {place}")
        return self.grid

    @property
    def activations(self) -> np.ndarray:
        return self.measured.values[~self.predicted.missing]

    @property
    def natural_residue(self) -> tuple[str, int]:
        """The variable and modulus of its first label that has one; else the result, and the task's modulus or 10."""
        terms = (term for rule in self.rules for term in rule.terms if isinstance(term, Residues))
        return next(((term.variable, term.modulus) for term in terms), ("result", (*self.task.moduli, 10)[0]))

    @cached_property
    def range_of_means(self) -> tuple[float, float]:
        """The least and the greatest of the means by a, b and result."""
        means = np.concatenate([each for name in PLAIN_VARIABLES for each in self.means(name)[1].values()])
        return means.min(), means.max()

    def means(self, variable: str, modulus: int | None = None) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The variable's values or residues, and the mean on each: measured, if stored, and as labels predict."""
        values = self.problems[variable]
        found, group, counts = np.unique(
            values % modulus if modulus else values, return_inverse=True, return_counts=True
        )
        grids = {"measured": self.grid, "labels predict": self.predicted}
        return found, {
            name: np.bincount(group, grid.values[~self.predicted.missing]) / counts
            for name, grid in grids.items()
            if grid is not None
        }

    def histogram(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The centres of the bins, and the prompts in each: apart by whether the primary label holds."""
        values = self.activations.astype(float)
        half_step = np.ptp(values) / (LEVELS - 1) / 2 or 0.5
        edges = np.linspace(values.min() - half_step, values.max() + half_step, BINS + 1)
        groups = {"prompts": values}
        if self.labels and not self.labels[0]["is_echo"]:
            holds = self.rules[0].mask(self.problems)
            groups = {"primary label holds": values[holds], "other prompts": values[~holds]}
        return (edges[:-1] + edges[1:]) / 2, {
            name: np.histogram(group, edges)[0] for name, group in groups.items()
        }

    def strongest(self, sign: int = 1, count: int = 8) -> Rows:
        """The prompts with the highest activations, or for a negative sign the lowest."""
        problems, values = self.problems, self.activations
        order = np.argsort(-sign * values, kind="stable")[:count]
        columns = {"a": problems.a, "b": problems.b, "result": problems.result, "activation": values}
        return Rows({name: column[at].item() for name, column in columns.items()} for at in order)


def portrait(catalog: Catalog, layer: int, neuron: int, place: int = 0, run: RunName = None) -> Portrait:
    with catalog.session():
        run, address = catalog.run(run), Neuron(place, layer, neuron)
        task = catalog.task(run)
        predicted = catalog.predicted_grid(layer, neuron, place, run)
        [facts] = neuron_rows(catalog, run, [address])
        labels = labels_of(catalog, run, address)
        rules = catalog.heuristics(run, [label["heuristic"] for label in labels])
        grid = catalog.grid(layer, neuron, place, run) if facts["has_grid"] else None
    return Portrait(
        run, task, address, facts, labels, [rules[label["heuristic"]] for label in labels], predicted, grid
    )


def labels_of(catalog: Catalog, run: Run, neuron: Neuron) -> Rows:
    """Its rows of `neuron_labels`, the primary first and echoes last."""
    return catalog.sql(
        "FROM neuron_labels"
        " WHERE run = $run AND place = $place AND layer = $layer AND neuron = $neuron ORDER BY is_echo, turn",
        run=run.run,
        **neuron._asdict(),
    )


def tokens_written(catalog: Catalog, of: Portrait) -> dict[str, list[tuple[str, float]]]:
    """The promoted and the suppressed tokens with their weights; nothing if they are not stored."""
    rows = catalog.sql(
        "SELECT * EXCLUDE (weights) FROM neuron_outputs WHERE run = $run AND layer = $layer AND neuron = $neuron",
        run=of.run.run,
        layer=of.neuron.layer,
        neuron=of.neuron.neuron,
    )
    return {
        side: list(zip(row[side], row[f"{side}_weights"], strict=True))
        for row in rows
        for side in ("promoted", "suppressed")
    }


def answer_weights(catalog: Catalog, of: Portrait) -> tuple[list[str], np.ndarray]:
    """The run's answer tokens, and the neuron's weight on each; nothing if they are not stored."""
    found = catalog.arrays(
        "SELECT token, weight FROM neuron_weights WHERE run = $run AND layer = $layer AND neuron = $neuron"
        f" AND is_answer ORDER BY {BY_VALUE}",
        run=of.run.run,
        layer=of.neuron.layer,
        neuron=of.neuron.neuron,
    )
    return found["token"].tolist(), found["weight"]


def elsewhere(catalog: Catalog, of: Portrait) -> Rows:
    """The same neuron of the same weights and dictionary in every other place and run, with its primary label there."""
    return catalog.sql(
        """
        SELECT run, operator, place, polarity, description, strength, effect, rank, is_echo
        FROM (SELECT run, place, effect, rank FROM stored_neurons WHERE layer = $layer AND neuron = $neuron)
        JOIN runs USING (run) LEFT JOIN (
            SELECT run, place, polarity, description, explained AS strength, is_echo
            FROM neuron_labels WHERE layer = $layer AND neuron = $neuron AND turn = 1
        ) USING (run, place)
        WHERE weights = $weights AND dictionary_weights IS NOT DISTINCT FROM $units AND (run, place) != ($run, $place)
        ORDER BY run != $run, created, run, place
        """,
        run=of.run.run,
        weights=of.run.weights,
        units=of.run.dictionary_weights,
        **of.neuron._asdict(),
    )
