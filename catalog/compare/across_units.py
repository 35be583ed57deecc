"""A dictionary's features beside neurons, or beside another dictionary's, on the layers that both have."""

from collections.abc import Iterator, Sequence

import numpy as np

from neuroncat.catalog import dictionaries, usage
from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.catalog.similar import standardised
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.store.runs import Run

ENOUGH = 0.9  # of the intact model's accuracy
MOST_PROMPTS = 10_000  # on which grids are correlated
LEGEND = (
    "`median_explained` is over the top units, and `weighted_explained` over all, each weighted by its effect."
    " `means` and `replay` are accuracies with those layers' units at their means, and at their labels' predictions."
    f" `labels_needed` is the smallest replayed number of labels that keeps {ENOUGH:.0%} of the `intact` accuracy."
)


def shared_layers(catalog: Catalog, runs: Sequence[Run]) -> list[int]:
    layers = sorted(set.intersection(*(set(dictionaries.unit_layers(catalog, run)) for run in runs)))
    if not layers:
        raise NeuroncatError("these runs have no layer in common")
    return layers


def side_by_side(
    catalog: Catalog, runs: Sequence[Run], places: Sequence[int], notes: list[str]
) -> Iterator[Row]:
    layers = shared_layers(catalog, runs)
    listed = ",".join(map(str, layers))
    notes += [f"Only layers {listed} count.", LEGEND]
    for place in (at for at in usage.open_places(catalog, runs[0]) if at in places):
        for run in runs:
            [figures] = catalog.sql(
                """
                SELECT count(*) AS units, avg((explained IS NOT NULL)::INT) FILTER (is_top) AS top_labelled,
                    median(coalesce(explained, 0)) FILTER (is_top) AS median_explained,
                    sum(effect * coalesce(explained, 0)) / nullif(sum(effect), 0) AS weighted_explained
                FROM stored_neurons WHERE run = $run AND place = $place AND list_contains($layers, layer)
                """,
                run=run.run,
                place=place,
                layers=layers,
            )
            some = None if layers == dictionaries.unit_layers(catalog, run) else layers
            rows = usage.replay_at(catalog, run, place, layers=some)
            if not rows:
                notes.append(f"For its empty cells, replay {run.run} with {option('layers')} {listed}.")
            yield {"place": place, "run": run.run, **figures, **_replayed(catalog, run, place, layers, rows)}


def _replayed(catalog: Catalog, run: Run, place: int, layers: list[int], rows: list[Row]) -> Row:
    accuracy = {(row["arm"], row["labels"]): row["accuracy"] for row in rows}
    intact, means, every = (accuracy.get((arm, None)) for arm in ("intact", "means", "labels"))
    [found] = catalog.sql(
        "SELECT count(*) AS labels FROM stored_labels"
        " WHERE run = $run AND place = $place AND list_contains($layers, layer) AND NOT is_echo",
        run=run.run,
        place=place,
        layers=layers,
    )
    curve = [
        (min(size or found["labels"], found["labels"]), x)
        for (arm, size), x in accuracy.items()
        if arm == "labels"
    ]
    enough = [size for size, x in [(0, means), *curve] if intact and x >= ENOUGH * intact]
    return found | {
        "intact": intact,
        "means": means,
        "replay": every,
        "labels_needed": min(enough, default=None),
    }


def most_alike(
    catalog: Catalog, runs: Sequence[Run], places: Sequence[int], notes: list[str]
) -> Iterator[Row]:
    """For each top feature, the largest contribution first: the other run's top unit that it correlates with most."""
    first, other = runs if runs[0].dictionary else runs[::-1]
    if catalog.task(first).identity != catalog.task(other).identity or first.checks_stop != other.checks_stop:
        raise NeuroncatError(
            f"{first.run} and {other.run} have other prompts: ingest one with {option('like')}"
        )
    layers = shared_layers(catalog, runs)
    notes.append(
        f"For each top feature of {first.run}, the top {other.unit} of {other.run} whose grid is most like it."
    )
    for place in places:
        (features, grids), (units, other_grids) = (
            _top(catalog, run, place, layers) for run in (first, other)
        )
        for feature, correlations in zip(features, grids @ other_grids.T, strict=True) if units else ():
            best = int(np.abs(correlations).argmax())
            if correlations[best]:  # a constant grid is like no other
                like = {
                    f"other_{key}": units[best][key] for key in ("layer", "neuron", "heuristic", "explained")
                }
                yield {
                    "place": place,
                    **feature,
                    **like,
                    "correlation": float(correlations[best].clip(-1, 1)),
                }


def _top(catalog: Catalog, run: Run, place: int, layers: list[int]) -> tuple[list[Row], np.ndarray]:
    """The top units with their primary labels, and their grids [units, prompts] with mean 0 and length 1."""
    rows = catalog.sql(
        """
        SELECT layer, neuron, unit.contribution, heuristic, unit.explained FROM stored_neurons AS unit
        LEFT JOIN (FROM neuron_labels WHERE is_primary) USING (run, place, layer, neuron)
        WHERE run = $run AND place = $place AND unit.is_top AND list_contains($layers, layer)
        ORDER BY unit.contribution DESC NULLS LAST, unit.effect DESC, layer, neuron
        """,
        run=run.run,
        place=place,
        layers=layers,
    )
    found, count = dict[tuple[int, int], np.ndarray](), len(catalog.problems(run, place)[0])
    some = np.sort(np.random.default_rng(0).permutation(count)[:MOST_PROMPTS])
    for layer in layers:
        stack = catalog.grids(place, run, [(layer, row["neuron"]) for row in rows if row["layer"] == layer])
        found |= dict(zip(zip(stack.layer, stack.neuron, strict=True), stack.values[:, some], strict=True))
    grids = np.array([found[row["layer"], row["neuron"]] for row in rows], np.float32).reshape(-1, len(some))
    return list(rows), standardised(grids)
