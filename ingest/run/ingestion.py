"""Making one run from a model, unless it has been made already."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.catalog.store.runs import Run, identity_of, now, twin_weights
from neuroncat.catalog.tasks.halves import split
from neuroncat.catalog.tasks.templates import Template
from neuroncat.catalog.writer import Tables, free_name
from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.model import devices
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.loading import Source
from neuroncat.ingest.progress import Progress
from neuroncat.ingest.prompts.distinct import check_distinct
from neuroncat.ingest.prompts.template_choice import choose_template, make_template, settle_space
from neuroncat.ingest.prompts.tokens import tokenize
from neuroncat.ingest.run.census import measure_features
from neuroncat.ingest.run.checkpoints import Checkpoint
from neuroncat.ingest.run.cost import estimate
from neuroncat.ingest.run.measure import measure
from neuroncat.ingest.run.settings import Job

LIBRARIES = ("neuroncat", "torch", "transformers", "transformer-lens", "numpy", "duckdb")


@dataclass
class Ingestion:
    """Jobs on one model, which is loaded when the first of them needs it."""

    source: Source
    overwrite: bool
    progress: Progress

    @cached_property
    def runner(self) -> Runner:
        self.progress.say(f"Loading {self.source.name} ({self.source.dtype}, {self.source.device}).")
        return Runner(self.source.load())

    def make(self, job: Job, known: list[Run], folder: Path) -> tuple[Run, Tables | None]:
        """A new run and its tables, or one of the known runs if it is the same. `folder` will hold it."""
        template = given = self.template(job)
        if done := self.finished(job, template, known):
            return done, None
        # Only the model can say whether it wants a space after the template, and so whether a run is this one.
        spaced = job.name and template and self.identity(job, f"{template.text} ")
        self.check_name(job, [run for run in known if run.identity != spaced])
        typical = template or make_template(
            job.wordings[0], job.task, self.source.tokenizer, job.chat, job.start_token
        )
        check_distinct(self.source.tokenizer, typical, job.task)
        if dictionary := self.source.dictionary:
            model = self.source.skeleton(), self.source.name, self.source.origin == "hub"
            for doubt in dictionary.check_suits(*model):
                self.progress.say(doubt)
        cost = estimate(self.source, job, typical)
        cost.check_fits(self.source, folder)
        self.source.reserved = cost.memory
        self.progress.say(f"{job.task}, {cost}.")
        if job.task.moduli and job.task.has_negative_results:
            self.progress.say(
                "Some results are negative. SQL's % keeps the sign: (x % m + m) % m never does."
            )

        problems, tokenizer = job.problems(), self.source.tokenizer
        with ThreadPoolExecutor(1) as pool:  # what needs no weights is done while they load
            book = pool.submit(Rulebook, problems)
            as_given = given and pool.submit(tokenize, tokenizer, given, problems)
            runner = self.runner
        held_out = job.like.held_out if job.like else split(problems, job.seed)
        with runner.network.borrowed(), devices.refusing_when_full():
            fitting = problems.take(~held_out)
            if template is None:
                template = choose_template(
                    runner, fitting, job.chat, job.seed, self.progress, job.start_token
                )
            if not job.like and not self.untrained:
                template = settle_space(runner, template, fitting, self.progress)
            if done := self.finished(job, template, known):
                return done, None
            self.check_name(job, known)
            prompts = (
                as_given.result()
                if as_given and template == given
                else tokenize(tokenizer, template, problems)
            )
            if not runner.check_packing(prompts.sequences()):
                self.progress.say("This model reads packed prompts differently, so it gets plain batches.")
            identity = self.identity(job, template.text)
            checkpoint = Checkpoint(folder, identity, self.progress, reserved=2 * cost.disk)
            measured = (measure_features if dictionary else measure)(
                runner, book.result(), prompts, held_out, job, self.progress, checkpoint
            )

        network, source = runner.network, self.source
        others = {run.run for run in known if run.identity != identity}
        libraries = (*LIBRARIES, "sae-lens", "eai-sparsify") if dictionary else LIBRARIES
        redone = next((run.run for run in known if run.identity == identity), None)
        run = Run(
            **self.settings(job),
            template=template.text,
            run=job.name or redone or free_name(self.default_name(job), others),
            identity=identity,
            model=source.name,
            revision=source.revision,
            origin=source.origin,
            commit=source.commit,
            adapter=source.adapter.name if source.adapter else None,
            tokenizer=source.tokenizer_name,
            untrained=self.untrained,
            dictionary=dictionary.name if dictionary else None,
            device=str(network.device),
            template_name=template.name,
            template_chosen=given is None,
            prompts=len(prompts),
            accuracy=measured.accuracy,
            false_label_rate=measured.false_label_rate,
            places=prompts.places,
            layers=network.layers,
            neurons_per_layer=network.width,
            heads_per_layer=network.heads,
            neuron_module=network.anatomy.neuron_module,
            packed=runner.packed,
            checks_stop=prompts.checks_stop,
            linear_writes=runner.readout.linear,
            versions=json.dumps({library: _version(library) for library in libraries}),
            created=now(),
        )
        return run, measured.tables

    @property
    def untrained(self) -> bool:
        return self.source.twin_seed is not None

    def template(self, job: Job) -> Template | None:
        if job.like:
            marks = self.source.tokenizer.get_added_vocab()
            if job.like.run.chat and not any(mark in job.like.run.template for mark in marks):
                raise NeuroncatError(
                    f"run {job.like.run.run} has chat markup that {self.source.name} does not know"
                )
            return Template(job.like.run.template, job.like.run.template_name, job.chat, job.start_token)
        given = None
        if job.template is not None:
            given = make_template(job.template, job.task, self.source.tokenizer, job.chat, job.start_token)
        # A twin is as bad at any template, so it is asked as its trained model last was, with any space that one wanted.
        asked = self.source.weights, job.chat, job.start_token
        for run in reversed(job.trained):
            suits = given is None or run.template in (given.text, f"{given.text} ")
            if suits and (twin_weights(run.weights, job.seed), run.chat, run.start_token) == asked:
                return Template(run.template, run.template_name, run.chat, run.start_token)
        return given

    def settings(self, job: Job) -> dict[str, Any]:
        source = self.source
        units = {"dictionary_weights": source.dictionary.fingerprint} if source.dictionary else {}
        return job.settings() | {"weights": source.weights, "dtype": source.dtype} | units

    def identity(self, job: Job, template: str) -> str:
        asked = {"task": job.task.identity, "template": template, "families": job.families}
        # Another list of templates could give another choice.
        choices = job.task.templates if job.template is None else ()
        return identity_of(self.settings(job) | asked | {"choices": choices})

    def check_name(self, job: Job, known: list[Run]) -> None:
        if not self.overwrite and job.name in {run.run for run in known}:
            raise NeuroncatError(
                f"another run is named {job.name!r}: pick another name, or replace it with {option('overwrite')}"
            )

    def finished(self, job: Job, template: Template | None, known: list[Run]) -> Run | None:
        for run in known:
            same_wording = run.template == template.text if template else run.template_chosen
            if same_wording and run.identity == self.identity(job, run.template):
                if not self.overwrite:
                    self.progress.say(f"Skipped: run {run.run} already has these weights and settings.")
                    if run.origin == "folder" and run.model != self.source.name:
                        self.progress.say(
                            f"It was made from {run.model}. If that has moved, give the new folder as"
                            f" {option('model')} wherever the model is run."
                        )
                    return run
                if job.name != run.run and job.name in {other.run for other in known}:
                    raise NeuroncatError(
                        f"that would replace two runs, {job.name} by its name and {run.run} by its settings:"
                        " delete one first"
                    )
        return None

    def default_name(self, job: Job) -> str:
        source = self.source
        parts = [
            Path(source.name).name,
            source.adapter and Path(source.adapter.name).name,
            job.revision,
            source.dictionary and source.dictionary.short_name,
            "untrained" if self.untrained else None,
            job.task.name if re.fullmatch(r"[\w.-]+", job.task.name) else "task",
        ]
        return "-".join(part[:60] for part in parts if part)


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:  # on the path, but not installed
        return None
