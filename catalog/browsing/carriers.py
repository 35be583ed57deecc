"""The few heuristics that carry a place, each with its pictures."""

from dataclasses import dataclass

from neuroncat.catalog import usage
from neuroncat.catalog.bags import Neuron
from neuroncat.catalog.browsing.browse import grids_of, neurons_in
from neuroncat.catalog.store.grids import Grid
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.runs import Run

SHOWN = 4  # of each place, on an overview


@dataclass(frozen=True, eq=False)
class Carrier:
    row: Row  # of `usage.heuristics`
    prompts: Grid  # 1 where the rule holds
    neuron: Neuron | None  # of the top neurons with this label, the one that it carries most in
    grid: Grid | None


def leading(catalog: Catalog, run: Run, place: int, count: int = SHOWN) -> list[Carrier]:
    with catalog.session():
        rows = [row for row in usage.heuristics(catalog, run, place, count) if row["contribution"] > 0]
        texts = [row["heuristic"] for row in rows]
        best = catalog.sql(
            "SELECT DISTINCT ON (heuristic) heuristic, place, layer, neuron FROM stored_labels"
            " WHERE run = $run AND place = $place AND is_top = true AND NOT is_echo"
            " AND list_contains($texts::VARCHAR[], heuristic)"
            " ORDER BY heuristic, contribution DESC NULLS LAST, layer, neuron",
            run=run.run,
            place=place,
            texts=texts,
        )
        neurons = dict(zip((row["heuristic"] for row in best), neurons_in(best), strict=True))
        grids, rules = grids_of(catalog, run, list(neurons.values())), catalog.heuristics(run, texts)
        problems, _ = catalog.problems(run, place)
    found = []
    for row, text in zip(rows, texts, strict=True):
        neuron = neurons.get(text)
        found.append(
            Carrier(row, Grid.of(problems, rules[text].mask(problems)), neuron, neuron and grids[neuron])
        )
    return found


def nearly_equal(catalog: Catalog, run: Run, place: int, heuristic: str) -> Rows:
    """The other heuristics that stand under one line with this one."""
    return catalog.sql(
        """
        WITH led AS (FROM heuristic_leaders WHERE run = $run AND place = $place),
        line AS (SELECT coalesce(any_value(leader), $heuristic) AS leader FROM led WHERE heuristic = $heuristic)
        SELECT heuristic, description FROM heuristics WHERE run = $run AND heuristic != $heuristic
        AND heuristic IN (FROM line UNION SELECT heuristic FROM led JOIN line USING (leader)) ORDER BY heuristic
        """,
        run=run.run,
        place=place,
        heuristic=heuristic,
    )
