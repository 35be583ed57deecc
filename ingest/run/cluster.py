"""Spreading runs over an existing Ray cluster. Workers measure; only the caller writes to the catalog."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from neuroncat.catalog.errors import NeuroncatError, first_line, option
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.writer import Tables
from neuroncat.ingest.model.loading import Source
from neuroncat.ingest.progress import QUIET, Progress
from neuroncat.ingest.run.checkpoints import Checkpoint
from neuroncat.ingest.run.ingestion import Ingestion
from neuroncat.ingest.run.settings import Job

RETRIES = 3  # of a run whose worker died


def spread(
    address: str,
    find: Callable[..., Source],
    jobs: list[Job],
    known: list[Run],
    overwrite: bool,
    device: str | None,
    progress: Progress,
) -> Iterator[tuple[Job, tuple[Run, Tables | None]]]:
    """Each job's result as it finishes. If some fail, the others are still finished first."""
    try:
        import ray
    except ImportError as error:
        raise NeuroncatError(
            f"{option('ray')} needs the ray extra: install neuroncat again, with [ray]"
        ) from error
    try:
        connection = (
            nullcontext()
            if ray.is_initialized()
            else ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        )
    except (ConnectionError, ValueError) as error:
        raise NeuroncatError(f"there is no Ray cluster at {address}: {first_line(error)}") from error

    with connection, progress.step("Runs on the cluster", len(jobs)) as advance:
        # A run takes one GPU or, without any, a whole node: two models on one would compete for its memory.
        cpus = min(
            filter(None, (node["Resources"].get("CPU") for node in ray.nodes() if node["Alive"])), default=1
        )
        on_gpu = device != "cpu" and "GPU" in ray.cluster_resources()
        # A worker that lived on would keep its GPU's memory, and stay on that card when it was given another.
        needs: dict[str, Any] = (
            {"num_gpus": 1, "num_cpus": 1, "max_calls": 1} if on_gpu else {"num_cpus": cpus}
        )
        task = ray.remote(max_retries=RETRIES, **needs)(_make)
        pending = {task.remote(find, job, known, overwrite): job for job in jobs}
        failures = []
        while pending:
            [done], _ = ray.wait(list(pending))
            job = pending.pop(done)
            try:
                run, tables = ray.get(done)
            except ray.exceptions.RayError as error:
                failures.append(f"{job.task.name}: {first_line(getattr(error, 'cause', error))}")
            else:
                progress.say(
                    f"Finished run {run.run} on {run.device}."
                    if tables
                    else f"Skipped: run {run.run} is already there."
                )
                yield job, (run, tables)
            advance(1)
    if failures:
        raise NeuroncatError(f"{len(failures)} of {len(jobs)} runs failed; the first was {failures[0]}")


def _make(
    find: Callable[..., Source], job: Job, known: list[Run], overwrite: bool
) -> tuple[Run, Tables | None]:
    folder = Path(tempfile.gettempdir())
    run, tables = Ingestion(find(revision=job.revision), overwrite, QUIET).make(job, known, folder)
    Checkpoint(folder, run.identity).remove()
    return run, tables
