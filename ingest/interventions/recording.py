"""Adding the grids of chosen neurons to a finished run."""

from collections.abc import Iterable
from pathlib import Path

import torch

from neuroncat.catalog.bags import Neuron, neuron_rows
from neuroncat.catalog.store.paths import check_writable
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.writer import insert, mark_grids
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
    check_writable(catalog.path)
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
    tokens = catalog.arrays(
        "FROM tokens WHERE run = $run AND weight_index >= 0 ORDER BY weight_index", run=run.run
    )["token_id"]
    for place in sorted({neuron.place for neuron in missing}):
        of_place = [neuron for neuron in missing if neuron.place == place]
        prompts = subject.prompts(catalog.problems(run, place)[0])
        with subject.running() as runner:
            marked = torch.zeros(run.shape, dtype=torch.bool, device=runner.network.device)
            marked[[neuron.layer for neuron in of_place], [neuron.neuron for neuron in of_place]] = True
            encoded = Encoded.of(read_neurons(runner, prompts, of_place, progress))
            outputs = OutputWeights.of(runner, marked, tokens).rows.to_pylist()
        grids = grid_table(encoded, marked, prompts, place).to_pylist()
        with catalog.session(write=True) as connection:
            catalog.run(run)  # it may have been replaced while the model ran
            # Checked inside the transaction: a neuron's other place, or another process, may have added some.
            for name, rows, where in (
                ("grids", grids, f"place = {place}"),
                ("neuron_outputs", outputs, "true"),
            ):
                held = catalog.sql(
                    f"SELECT layer, neuron FROM {name} WHERE run = $run AND {where}", run=run.run
                )
                keys = {(row["layer"], row["neuron"]) for row in held}
                insert(
                    connection,
                    name,
                    [row for row in rows if (row["layer"], row["neuron"]) not in keys],
                    run=run.run,
                )
            mark_grids(connection, run.run)
    return missing
