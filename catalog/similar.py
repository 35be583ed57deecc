"""Neurons whose grids look alike: a neuron's nearest neighbours, and clusters of the poorly explained."""

import numpy as np

from neuroncat.catalog.errors import NeuroncatError, check_count, option
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Rows

MOST_CLUSTERED = 1000


def similar(catalog: Catalog, layer: int, neuron: int, place: int = 0, run: RunName = None) -> Rows:
    """The top neurons whose grids correlate best with this one's, in either polarity, with their primary labels."""
    with catalog.session():
        run = catalog.run(run)
        grid = catalog.grid(layer, neuron, place, run)
        at = {"run": run.run, "place": place}
        query = "SELECT other_layer, other_neuron, correlation FROM similar_neurons WHERE run = $run AND place = $place"
        found = [
            tuple(row.values())
            for row in catalog.sql(
                f"{query} AND layer = $layer AND neuron = $neuron", layer=layer, neuron=neuron, **at
            )
        ]
        if not found:  # its grid was added after the ingest
            unit = standardised(grid.values[~grid.missing][None])[0]
            for stack in catalog.grid_stacks(place, run):
                found += zip(
                    stack.layer.tolist(),
                    stack.neuron.tolist(),
                    (standardised(stack.values) @ unit).tolist(),
                    strict=True,
                )
            found = sorted(
                (row for row in found if row[2] and row[:2] != (layer, neuron)), key=lambda row: -abs(row[2])
            )[:8]
        return catalog.sql(
            """
            SELECT layer, neuron, correlation, heuristic, polarity, explained
            FROM (SELECT unnest($layers::INT[]) AS layer, unnest($neurons::INT[]) AS neuron,
                unnest($correlations::DOUBLE[]) AS correlation)
            LEFT JOIN (FROM stored_labels WHERE run = $run AND place = $place AND is_top = true AND turn = 1
                AND NOT is_echo)
            USING (layer, neuron)
            ORDER BY abs(correlation) DESC
            """,
            **{
                name: [row[column] for row in found]
                for column, name in enumerate(("layers", "neurons", "correlations"))
            },
            **at,
        )


def clusters(
    catalog: Catalog, place: int = 0, run: RunName = None, below: float = 0.3, count: int = 12
) -> Rows:
    """Group the most important of the poorly explained neurons by the likeness of their grids.

    Those are the top neurons whose labels and written tokens together explain less than `below`.
    Clusters are numbered by total effect. `likeness` is a member's mean |correlation| with the others.
    """
    from scipy.cluster.hierarchy import cut_tree, linkage

    check_count(count, option("count"))
    if not 0 < below <= 1:
        raise NeuroncatError(f"{option('below')} is a share of variance, above 0 and at most 1, not {below}")
    catalog.check_whole(run := catalog.run(run))
    catalog.check_place(run, place)
    rows = catalog.sql(
        "FROM (SELECT layer, neuron, effect, explained FROM stored_neurons WHERE run = $run AND place = $place AND is_top"
        " AND std_activation > 0 AND coalesce(explained, 0) + greatest(forced_token_explained, 0) < $below"
        " ORDER BY effect DESC LIMIT $most) ORDER BY layer, neuron",
        run=run.run,
        place=place,
        below=below,
        most=MOST_CLUSTERED,
    )
    if len(rows) < 2:
        raise NeuroncatError(f"fewer than two top {run.unit}s at place {place} are explained below {below}")
    unit = standardised(catalog.grids(place, run, [(row["layer"], row["neuron"]) for row in rows]).values)
    likeness = np.abs(unit @ unit.T).clip(max=1)
    tree = linkage(1 - likeness[np.triu_indices(len(rows), 1)], "average")
    found = cut_tree(tree, min(count, len(rows)))[:, 0]
    number = np.argsort(np.argsort(-np.bincount(found, [row["effect"] for row in rows]), kind="stable")) + 1
    together = (found[:, None] == found) & ~np.eye(len(rows), dtype=bool)
    within = (likeness * together).sum(1) / together.sum(1).clip(min=1)
    members = (
        {"cluster": int(number[cluster]), **row, "likeness": float(mean)}
        for cluster, row, mean in zip(found, rows, within, strict=True)
    )
    return Rows(sorted(members, key=lambda row: (row["cluster"], -row["likeness"])))


def standardised(values: np.ndarray) -> np.ndarray:
    """Each row with mean 0 and length 1, so that their products are correlations."""
    centred = values - values[:, :1]  # exactly zero for a constant grid
    centred -= centred.mean(1, keepdims=True)
    centred /= np.sqrt(np.vecdot(centred, centred))[:, None].clip(min=1e-30)
    return centred
