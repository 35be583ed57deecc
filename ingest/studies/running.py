"""`study`: from a study's name to its stored result."""

import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.catalog.rescue import save_result
from neuroncat.catalog.store import file
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.store.runs import METHOD, Run, identity_of, now
from neuroncat.catalog.studies.plans import SAMPLE, Head, Plan, make_plans
from neuroncat.catalog.studies.results import TABLES, Result, is_stored
from neuroncat.catalog.tasks.pairs import PairsFile
from neuroncat.catalog.writer import numbered
from neuroncat.ingest.interventions.subject import Subject
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.loading import Source, find_model, model_of
from neuroncat.ingest.model.network import UnservedError
from neuroncat.ingest.progress import CONSOLE, Progress
from neuroncat.ingest.studies import (
    circuits,
    diagnosis,
    failures,
    head_knockouts,
    mean_edges,
    neuron_knockouts,
    patching,
    probes,
    redirecting,
    sources,
)
from neuroncat.ingest.studies.context import NO_GROUPS, Context, Findings, halves_of

METHODS: dict[str, Callable[[Context], Findings]] = {
    "patching": patching.activation_patching,
    "circuit": circuits.head_circuit,
    "neuron-circuit": circuits.neuron_circuit,
    "probes": probes.probes,
    "heuristic-knockout": neuron_knockouts.by_heuristic,
    "prompt-knockout": neuron_knockouts.by_prompt,
    "failures": failures.failures,
    "errors": diagnosis.errors,
    "path-patching": patching.path_patching,
    "head-knockout": head_knockouts.head_knockout,
    "transfer": head_knockouts.transfer,
    "sources": sources.sources,
    "attention": redirecting.redirect,
    "edges": mean_edges.edges,
}


def study(
    catalog: Catalog,
    name: str,
    run: RunName = None,
    *,
    sample: int = SAMPLE,
    seed: int = 0,
    top: int | None = None,
    heads: str | Sequence[Head] | None = None,
    to: str | None = None,
    senders: str | None = None,
    mode: str | None = None,
    from_layer: int | None = None,
    pairs: str | Path | None = None,
    model: Any = None,
    tokenizer: Any = None,
    revision: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    subject: Subject | None = None,
    overwrite: bool = False,
    progress: Progress = CONSOLE,
) -> list[Result]:
    """Run one study, or "all", on a run or on a pairs file, and store it. A stored one is only read.

    A pairs file goes to `model`, or else to the run's. `plans.Options` explains the studies' own keywords.
    In "all", a study that cannot be applied to this model gives a result with no rows and the reason.
    """
    given = {"top": top, "heads": heads, "to": to, "senders": senders, "mode": mode, "from_layer": from_layer}
    plans = make_plans(name, pairs is not None, sample=sample, seed=seed, **given)
    pairs_file = None if pairs is None else PairsFile.read(pairs)
    on_run = pairs_file is None or plans[0].study.needs_run
    file.check_can_store(catalog.path)
    of_run = on_run or model is None or run is not None  # then `model` only says where the run's model is now
    if of_run and (revision or dtype):
        raise NeuroncatError(
            f"{option('revision')} and {option('dtype')} are for a pairs file's own {option('model')}: a run has its own"
        )
    if model is None and not on_run and not (catalog.path.exists() and catalog.runs()):
        raise NeuroncatError(f"say which model the pairs are for, with {option('model')}")

    origin: Subject | Source
    if of_run:
        found = catalog.run(run)
        origin = subject = Subject.of(
            catalog, found, subject or Subject(catalog, found, model, tokenizer, device)
        )
        if pairs_file:
            source = model_of(subject.run, subject.model, subject.tokenizer, subject.device)
            # A bad row fails here, before the weights load.
            halves_of(pairs_file, source.tokenizer, plans[0].options)
            origin = subject if on_run else source
    else:
        origin = find_model(model, tokenizer, revision, None, device, dtype)
    series = StudySeries(catalog, origin, pairs_file, progress)
    for plan in plans:
        plan.check_fits(*series.shape)
    return [series.result(plan, overwrite, lenient=name == "all") for plan in plans]


@dataclass
class StudySeries:
    """Studies of a run, or of a model on a pairs file. The model loads when the first of them needs it."""

    catalog: Catalog
    origin: Subject | Source
    pairs_file: PairsFile | None
    progress: Progress
    memo: dict[Hashable, Any] = field(default_factory=dict)
    _runner: Runner | None = None

    @property
    def subject(self) -> Subject | None:
        return self.origin if isinstance(self.origin, Subject) else None

    @property
    def shape(self) -> tuple[int, int]:
        if isinstance(self.origin, Subject):
            return self.origin.run.layers, self.origin.run.heads_per_layer
        config = self.origin.config.get_text_config()
        return config.num_hidden_layers, config.num_attention_heads

    def result(self, plan: Plan, overwrite: bool, lenient: bool) -> Result:
        made = self.origin.run if isinstance(self.origin, Subject) else self.origin
        run, model = (made, made.model) if isinstance(made, Run) else (None, made.name)
        about = {
            "study": plan.study.name,
            "weights": made.weights,
            "pairs_hash": self.pairs_file and self.pairs_file.hash,
            "settings": json.dumps(plan.settings),
            "method": METHOD,
        }
        experiment = identity_of(about | {"dtype": made.dtype, "run": run and run.identity})[:12]
        if is_stored(self.catalog, experiment) and not overwrite:
            self.progress.say(
                f"Study {plan.study.name} is stored already: pass {option('overwrite')} to redo it."
            )
            return Result.load(self.catalog, experiment)
        run_name, pairs = run.run if run else None, self.pairs_file.name if self.pairs_file else None
        try:
            self._check_serves(plan)
            with self._running(plan) as runner:
                context = Context(runner, plan, self.subject, self.pairs_file, self.progress, self.memo)
                tables = {name: numbered(rows) for name, rows in METHODS[plan.study.name](context).items()}
        except UnservedError as error:
            if not lenient:
                raise
            notes, empty = [f"Not done: {error}."], {name: Rows() for name in TABLES}
            return Result(
                experiment,
                run_name,
                plan.study,
                model,
                pairs,
                plan.settings,
                notes,
                empty,
                run.unit if run else Result.unit,
            )
        tables["studies"] = [
            about | {"model": model, "pairs": pairs, "notes": context.notes, "created": now()}
        ]
        return Result.load(
            self.catalog, save_result(self.catalog, experiment, tables, run, overwrite=overwrite)
        )

    def _check_serves(self, plan: Plan) -> None:
        """What can be known before the model loads."""
        name = plan.study.name
        if name == "errors" and self.subject and (run := self.subject.run).method == 1:
            raise UnservedError(
                f"neuroncat 0.2.0 made run {run.run}, so it has no gradients: ingest the model again"
            )
        if name in ("sources", "attention") and self.pairs_file and not self.pairs_file.groups:
            raise UnservedError(NO_GROUPS)

    @contextmanager
    def _running(self, plan: Plan) -> Iterator[Runner]:
        if isinstance(self.origin, Subject):
            with self.origin.running() as runner:
                yield runner
            return
        assert self.pairs_file
        prompts = halves_of(self.pairs_file, self.origin.tokenizer, plan.options)[0].prompts
        first = self._runner is None
        runner = self._runner = self._runner or Runner(self.origin.load())
        with runner.network.borrowed():
            if first:
                runner.check_packing(prompts.sequences())
            yield runner
