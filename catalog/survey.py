"""A run seen from above: where the model is right, what each layer holds, and the clearest examples."""

from dataclasses import dataclass

import numpy as np

from neuroncat.catalog.bags import Neuron
from neuroncat.catalog.browsing.browse import neurons_in
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.heuristics import Heuristic
from neuroncat.catalog.store.grids import Grid
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.tasks.asking import operator_in, read_pair
from neuroncat.catalog.tasks.task import Problems

UNLABELLED = "no label"
HEAD_MEASURES = ("direct_logit", "effect", "attention_to_a", "attention_to_operator", "attention_to_b")


def accuracy_grid(catalog: Catalog, run: RunName = None) -> Grid:
    """1 where the whole answer is right, else 0."""
    run = catalog.run(run)
    found = catalog.arrays("SELECT a, b, correct FROM prompts WHERE run = $run", run=run.run)
    return Grid.of(Problems(catalog.task(run), found["a"], found["b"]), found["correct"])


def families_by_layer(catalog: Catalog, place: int = 0, run: RunName = None) -> dict[str, np.ndarray]:
    """How many top neurons of each layer have a primary label of each family; the commonest family first."""
    catalog.check_whole(run := catalog.run(run))
    rows = catalog.sql(
        """
        SELECT coalesce(family, $unlabelled) AS family, layer, count(*) AS neurons
        FROM (SELECT layer, neuron FROM stored_neurons WHERE run = $run AND place = $place AND is_top)
        LEFT JOIN (FROM neuron_labels WHERE run = $run AND place = $place AND is_top = true AND is_primary)
        USING (layer, neuron) GROUP BY ALL
        """,
        run=run.run,
        place=place,
        unlabelled=UNLABELLED,
    )
    counts = {row["family"]: np.zeros(run.layers, dtype=int) for row in rows}
    for row in rows:
        counts[row["family"]][row["layer"]] = row["neurons"]
    return dict(sorted(counts.items(), key=lambda item: (item[0] == UNLABELLED, -item[1].sum(), item[0])))


def commonest_families(catalog: Catalog, run: Run) -> list[str]:
    """The families of the top neurons' primary labels, over all places."""
    rows = catalog.sql(
        "SELECT family FROM neuron_labels WHERE run = $run AND is_top = true AND is_primary"
        " GROUP BY family ORDER BY count(*) DESC, family",
        run=run.run,
    )
    return [row["family"] for row in rows]


def best_examples(catalog: Catalog, place: int = 0, run: RunName = None, count: int = 6) -> list[Neuron]:
    """Top neurons that matter and that one label describes well, of as many kinds of rule as there are."""
    return neurons_in(
        catalog.sql(
            """
            SELECT place, layer, neuron, explained ** 4 * sqrt(greatest(coalesce(contribution, effect), 0)) AS score
            FROM neuron_labels WHERE run = $run AND place = $place AND is_primary AND is_top = true
            ORDER BY row_number() OVER (PARTITION BY family, variable ORDER BY score DESC, layer, neuron), score DESC
            LIMIT $count
            """,
            run=catalog.run(run).run,
            place=place,
            count=count,
        )
    )


def head_maps(catalog: Catalog, place: int = 0, run: RunName = None) -> dict[str, np.ndarray]:
    """[layers, heads] for each measure that the run has; NaN in a layer without attention."""
    run = catalog.run(run)
    found = catalog.arrays("FROM heads WHERE run = $run AND place = $place", run=run.run, place=place)
    maps = {
        measure: np.full((run.layers, run.heads_per_layer), np.nan, np.float32) for measure in HEAD_MEASURES
    }
    for measure, values in maps.items():
        values[found["layer"], found["head"]] = np.ma.filled(found[measure], np.nan)
    return {measure: values for measure, values in maps.items() if not np.isnan(values).all()}


def leading_heads(catalog: Catalog, place: int = 0, run: RunName = None, count: int = 12) -> Rows:
    return catalog.sql(
        "FROM heads WHERE run = $run AND place = $place ORDER BY effect DESC, layer, head LIMIT $count",
        run=catalog.run(run).run,
        place=place,
        count=count,
    )


@dataclass(frozen=True, eq=False)
class Reach:
    """The prompts of a place on which a heuristic holds."""

    rule: Heuristic
    grid: Grid  # 1 where it holds
    prompts: Problems
    correct: np.ndarray  # [prompts]

    def examples(self, count: int = 12) -> Problems:
        return self.prompts.take(np.sort(np.random.default_rng(0).permutation(len(self.prompts))[:count]))


def reach(catalog: Catalog, heuristic: str, run: RunName = None, place: int = 0) -> Reach:
    with catalog.session():
        run = catalog.run(run)
        if not (rule := catalog.heuristics(run, [heuristic]).get(heuristic)):
            raise NeuroncatError(f"run {run.run} has no heuristic {heuristic!r}")
        problems, _ = catalog.problems(run, place)
        correct = catalog.matching("correct", run, place)
    holds = rule.mask(problems)
    return Reach(rule, Grid.of(problems, holds), problems.take(holds), correct[holds])


def run_for(catalog: Catalog, text: str, near: Run) -> Run:
    """The run to explain a prompt in: this one or, for another task, the first with the same weights."""
    for run in (near, *catalog.runs()):
        if run.weights == near.weights and read_pair(catalog.task(run), text):
            return run
    if operator := operator_in(text):
        raise NeuroncatError(
            f"this model has no run of {operator}: add one with `neuroncat ingest --ops {operator}`"
        )
    return near


def sample_prompt(catalog: Catalog, run: Run) -> str:
    """A problem from the middle of the grid, which the model gets right if there is such a one."""
    task = catalog.task(run)
    found = catalog.arrays(
        "SELECT a, b FROM prompts WHERE run = $run ORDER BY correct DESC, abs(a - $a) + abs(b - $b), a, b LIMIT 1",
        run=run.run,
        a=task.a.codes[len(task.a) * 59 // 100],
        b=task.b.codes[len(task.b) * 36 // 100],
    )
    return Problems(task, found["a"], found["b"]).questions()[0]
