"""Adding the grids of chosen neurons to a finished run."""

from collections.abc import Iterable
from operator import itemgetter
from pathlib import Path

import numpy as np
import torch

from neuroncat.catalog.bags import Neuron, neuron_rows
from neuroncat.catalog.merge import ADDITIONS
from neuroncat.catalog.rescue import store
from neuroncat.catalog.store.file import check_can_store
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.writer import insert, mark_grids, write_run
from neuroncat.ingest.interventions.activations import read_neurons
from neuroncat.ingest.interventions.subject import Subject
from neuroncat.ingest.progress import CONSOLE, Progress
from neuroncat.ingest.run.outputs import OutputWeights
from neuroncat.ingest.run.tables import grid_table
from neuroncat.ingest.run.top_neurons import Encoded


def record(
    catalog: Catalog,
    neurons: Iterable[tuple[int, int, int]],
    run: RunName = None,
    *,
    subject: Subject | None = None,
    model: str | Path | None = None,
    device: str | None = None,
    progress: Progress = CONSOLE,
) -> list[Neuron]:
    """Store the grids and output weights of these (place, layer, neuron); return those that had none.

    It takes a sweep of the grid for each place, however few the neurons. Their labels stay as they are.
    """
    check_can_store(catalog.path)
    run, wanted = catalog.run(run), sorted(set(map(Neuron.of, neurons)))
    for place, layer, neuron in wanted:
        catalog.check_place(run, place)
        catalog.check_neuron(run, layer, neuron)
    missing = [
        neuron
        for neuron, row in zip(wanted, neuron_rows(catalog, run, wanted), strict=True)
        if not row["has_grid"]
    ]
    subject = Subject.of(catalog, run, subject, model, device)
    tokens = catalog.sql(
        "FROM tokens WHERE run = $run AND weight_index >= 0 ORDER BY weight_index", run=run.run
    )
    weighted = np.array([row["token_id"] for row in tokens])
    asked = {
        place: subject.prompts(catalog.problems(run, place)[0])
        for place in sorted({neuron.place for neuron in missing})
    }
    tables: dict[str, list[Row]] = {"grids": [], "neuron_outputs": []}
    for place, prompts in asked.items():
        of_place = [neuron for neuron in missing if neuron.place == place]
        with subject.running() as runner:
            marked = torch.zeros(run.shape, dtype=torch.bool, device=runner.network.device)
            marked[[neuron.layer for neuron in of_place], [neuron.neuron for neuron in of_place]] = True
            encoded = Encoded.of(read_neurons(runner, prompts, of_place, progress))
            tables["neuron_outputs"] += OutputWeights.of(runner, marked, weighted).rows.to_pylist()
        tables["grids"] += grid_table(encoded, marked, prompts, place).to_pylist()
    if missing:
        store(
            catalog,
            "recording",
            lambda target: _add(target, run, tables),
            lambda spare: write_run(spare, run, {"tokens": tokens}),
        )
    return missing


def _add(catalog: Catalog, run: Run, tables: dict[str, list[Row]]) -> None:
    with catalog.session(write=True) as connection:
        catalog.run(run)  # it may have been replaced while the model ran
        # Checked inside the transaction: a neuron's other place, or another process, may have added some.
        for name, rows in tables.items():
            key = itemgetter(*ADDITIONS[name].split(", "))
            held = set(
                map(key, catalog.sql(f"SELECT {ADDITIONS[name]} FROM {name} WHERE run = $run", run=run.run))
            )
            insert(
                connection,
                name,
                list({key(row): row for row in rows if key(row) not in held}.values()),
                run=run.run,
            )
        mark_grids(connection, run.run)
