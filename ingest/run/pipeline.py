"""`ingest`: from a model's name to finished runs in a catalog."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.catalog.rescue import RescuedError, store
from neuroncat.catalog.store import file, paths
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import DEMO_MODEL, Run
from neuroncat.catalog.tasks.axes import Values
from neuroncat.catalog.tasks.expressions import Expression
from neuroncat.catalog.tasks.task import Task
from neuroncat.catalog.writer import Tables, belongings, replaced_by, write_run
from neuroncat.ingest.dictionaries.lookup import Dictionary, find_dictionary
from neuroncat.ingest.model.loading import Source, find_model
from neuroncat.ingest.progress import CONSOLE, Progress
from neuroncat.ingest.run.checkpoints import Checkpoint
from neuroncat.ingest.run.ingestion import Ingestion
from neuroncat.ingest.run.settings import TaskRequest, plan


def ingest(
    model: Any = DEMO_MODEL,
    db: str | Path | Catalog = paths.DEFAULT_PATH,
    *,
    ops: str | Sequence[str] | None = None,
    task: str | Path | Task | None = None,
    result: Expression | None = None,
    operands: Values | None = None,
    sample: int | None = None,
    template: str | None = None,
    revision: str | Sequence[str] | None = None,
    tokenizer: Any = None,
    adapter: str | Path | None = None,
    dictionary: Any = None,
    chat: bool = False,
    start_token: bool = True,
    untrained: bool = False,
    device: str | None = None,
    dtype: str | None = None,
    max_memory: dict[int | str, str] | None = None,
    top: int | None = None,
    seed: int = 0,
    name: str | None = None,
    like: str | None = None,
    overwrite: bool = False,
    ray: str | None = None,
    progress: Progress = CONSOLE,
) -> list[Run]:
    """Sweep a model, label its neurons, and store a run for each revision and task.

    `model` is a hub name, a folder or a model in memory, and so is `tokenizer`. By default: addition on 0-99,
    the most accurate built-in template, and grids for the top 200 neurons of each layer. A finished run is
    skipped. `start_token=False` is for a model that was trained without one. `untrained=True` measures the same
    architecture with random weights, drawn from `seed`.
    `task` is a built-in's name, a TOML file, or what `make_task` gave; `result` is a task's SQL by itself.
    `sample` draws about so many prompts from a large range of `operands`.
    With a `dictionary`, the units are its features: it is a name or a folder, an sae-lens object or a list of them,
    or a mapping from hook names to objects that encode.
    `ray` is the address of a Ray cluster to spread the runs over.
    """
    catalog = Catalog(db)
    file.check_can_store(catalog.path)
    request = TaskRequest(ops, task, result, operands, sample)
    known = stored_runs(catalog)  # a file that is not a catalog fails here, before the model loads
    jobs = plan(
        catalog,
        request,
        template,
        revision,
        chat,
        top,
        seed,
        name,
        like,
        start_token,
        known if untrained else (),
    )
    if untrained and like is not None:
        raise NeuroncatError(
            f"a twin's neurons are its own, so {option('untrained')} takes no {option('like')}:"
            " give the same operands and seed instead"
        )
    if untrained and dictionary is not None:
        raise NeuroncatError(f"a dictionary is of the trained weights, so it takes no {option('untrained')}")

    found: dict[Any, Dictionary] = {}  # by device: one copy serves every revision

    def find(revision: str | None) -> Source:
        source = find_model(model, tokenizer, revision, adapter, device, dtype, max_memory)
        if dictionary is not None:
            found[source.device] = found.get(source.device) or find_dictionary(dictionary, source.device)
            source.dictionary = found[source.device]
        return source.twin(seed) if untrained else source

    if ray is not None:
        from neuroncat.ingest.run.cluster import spread

        runs, refusals = {}, []
        for job, made in spread(ray, find, jobs, known, overwrite, device, progress):
            try:
                runs[job] = _save(catalog, *made, overwrite, progress)
            except NeuroncatError as error:  # the other runs are still worth collecting
                progress.say(str(error))
                refusals.append(error)
        if refusals:
            raise NeuroncatError(f"{len(refusals)} runs could not be saved; the first: {refusals[0]}")
        return [runs[job] for job in jobs]

    # Every revision is found before the first is run, and its weights are let go before the next.
    sources = {at: find(revision=at) for at in dict.fromkeys(job.revision for job in jobs)}
    saved = []
    for at, own in groupby(jobs, key=lambda job: job.revision):
        ingestion = Ingestion(sources.pop(at), overwrite, progress)
        saved += [
            _save(
                catalog,
                *ingestion.make(job, stored_runs(catalog), catalog.path.resolve().parent),
                overwrite,
                progress,
            )
            for job in own
        ]
    return saved


def stored_runs(catalog: Catalog) -> list[Run]:
    return catalog.runs() if catalog.path.exists() else []


def _save(catalog: Catalog, run: Run, tables: Tables | None, overwrite: bool, progress: Progress) -> Run:
    checkpoint = Checkpoint(catalog.path.resolve().parent, run.identity)

    def write(target: Catalog) -> Run:
        assert tables is not None
        file.create(target.path)
        with target.session(write=True):
            old = replaced_by(run, target.runs()) if overwrite else []
            gone = [f"Replaced run {each.run}, which had {belongings(target, each)}." for each in old]
            stored = write_run(target, run, tables, overwrite)
        for line in gone:
            progress.say(line)
        return stored

    try:
        stored = run if tables is None else store(catalog, "run", write, overwrite=overwrite)
    except RescuedError:
        checkpoint.remove()
        raise
    checkpoint.remove()
    return stored
