"""Reading chosen neurons from the model, and adding their grids to a finished run."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from neuroncat.catalog.bags import Neuron, neuron_rows
from neuroncat.catalog.store.paths import check_writable
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.writer import insert, mark_grids
from neuroncat.ingest.interventions.edits import intervene
from neuroncat.ingest.interventions.subject import Subject
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Site
from neuroncat.ingest.model.packing import PAD, Sequences
from neuroncat.ingest.progress import CONSOLE, Progress
from neuroncat.ingest.prompts.scoring import not_finite
from neuroncat.ingest.prompts.tokens import Prompts
from neuroncat.ingest.run.outputs import Outputs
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
    run, wanted = catalog.run(run), sorted({Neuron(*neuron) for neuron in neurons})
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
        own = [neuron for neuron in missing if neuron.place == place]
        prompts = subject.prompts(catalog.problems(run, place)[0])
        with subject.running() as runner:
            marked = torch.zeros(run.shape, dtype=torch.bool, device=runner.network.device)
            marked[[neuron.layer for neuron in own], [neuron.neuron for neuron in own]] = True
            encoded = Encoded.of(read_neurons(runner, prompts, own, progress))
            outputs = Outputs.of(runner, marked, tokens).rows.to_pylist()
        grids = grid_table(encoded, marked, prompts, place, run.operand_lo, run.operand_hi).to_pylist()
        with catalog.session(write=True) as connection:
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


def read_neurons(runner: Runner, prompts: Prompts, neurons: list[Neuron], progress: Progress) -> Tensor:
    """[prompts, neurons]. The neurons share a place, which every prompt has."""
    every = np.arange(len(prompts))
    positions = prompts.position(every, neurons[0].place)
    sequences = Sequences(
        np.where(np.arange(prompts.tokens.shape[1]) <= positions[:, None], prompts.tokens, PAD), 0
    )
    _, layers, indices = np.array(neurons).T
    sites = [Site("neurons", layer) for layer in np.unique(layers).tolist()]
    values = torch.empty(len(prompts), len(neurons), device=runner.network.device)
    with progress.step("Recording", len(prompts)) as advance:
        for here, _, seen in intervene(runner, sequences, (), every, positions, sites, advance):
            for site in sites:
                own: np.ndarray = np.flatnonzero(layers == site.layer)
                values[here[:, None], own] = seen[site][:, indices[own]].float()
    if not values.isfinite().all():
        raise not_finite("activations", runner.network.dtype)
    return values
