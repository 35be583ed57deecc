"""A stored run together with its model, ready for interventions."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.catalog.store.literals import listed
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.store.weights import known_logits
from neuroncat.catalog.tasks.task import Problems
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest.dictionaries.lookup import dictionary_of, holds_dictionary
from neuroncat.ingest.interventions.edits import answers_under
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.devices import refusing_when_full
from neuroncat.ingest.model.loading import model_of
from neuroncat.ingest.model.packing import padded
from neuroncat.ingest.prompts.tokens import Origin, Prompts, tokenize


@dataclass
class Subject:
    """Loads the run's model on first use, and refuses one with other weights.

    Pass it as `subject=` to several calls to load once, or to supply a model or dictionary that is in memory
    or has moved. A dictionary's new folder may also be given as `model`.
    """

    catalog: Catalog
    run: Run
    model: Any = None
    tokenizer: Any = None
    device: str | None = None
    dictionary: Any = None

    def __post_init__(self) -> None:
        self.run = self.catalog.run(self.run)
        self.catalog.check_whole(self.run)
        if self.dictionary is not None and not self.run.dictionary:
            raise NeuroncatError(f"run {self.run.run} is of neurons, so it takes no {option('dictionary')}")
        if self.run.dictionary and holds_dictionary(self.model):
            self.model, self.dictionary = None, self.model

    @classmethod
    def of(
        cls, catalog: Catalog, run: Run, given: "Subject | None", model: Any = None, device: str | None = None
    ) -> "Subject":
        if given and given.run.identity != run.identity:
            raise NeuroncatError(f"the subject is of run {given.run.run}, not of run {run.run}")
        return given or cls(catalog, run, model, device=device)

    @contextmanager
    def running(self) -> Iterator[Runner]:
        with refusing_when_full(), self._runner.network.borrowed():
            yield self._runner

    @cached_property
    def _runner(self) -> Runner:
        source = model_of(self.run, self.model, self.tokenizer, self.device)
        if self.run.dictionary:
            source.dictionary = dictionary_of(self.run, self.dictionary, self.model, source.device)
        runner = Runner(source.load())
        runner.packed = self.run.packed  # checked at ingest, on these weights and prompts
        if self.run.untrained:
            self._check_redrawn(runner)
        return runner

    def _check_redrawn(self, runner: Runner) -> None:
        """A twin's weights are drawn again from its seed, and other versions of the libraries may draw others."""
        known = known_logits(self.catalog, self.run, 32)
        a, b, stored = (np.array([row[key] for row in known]) for key in ("a", "b", "answer_logit"))
        prompts = self.prompts(Problems(self.catalog.task(self.run), a, b))
        with runner.network.borrowed():
            found = answers_under(runner, prompts).answer_logit[:, 0]
        if np.linalg.norm(found - stored) > 0.2 * np.linalg.norm(stored):
            raise NeuroncatError(
                f"the seed of run {self.run.run} now draws other weights: ingest it again with {option('overwrite')}"
            )

    @cached_property
    def memo(self) -> dict[Hashable, Any]:
        """For what has been measured on this model and will be needed again."""
        return {}

    @property
    def template(self) -> Template:
        return Template(self.run.template, self.run.template_name, self.run.chat, self.run.start_token)

    @cached_property
    def answer_tokens(self) -> np.ndarray:
        query = "SELECT token_id FROM tokens WHERE run = $run AND is_answer ORDER BY token_id"
        return self.catalog.arrays(query, run=self.run.run)["token_id"]

    def asked(self, problem: Problems) -> Prompts:
        """One problem, which may lie outside the run's grid."""
        prompts = tokenize(self._runner.network.tokenizer, self.template, problem)
        stops = prompts.stops | self.run.checks_stop
        return replace(prompts, stops=stops, run_answer_tokens=self.answer_tokens)

    def prompts(self, problems: Problems) -> Prompts:
        """Some of the run's problems, with the exact ids that the ingest fed."""
        rows = self.catalog.arrays(
            "SELECT token_ids || answer_ids AS ids, len(answer_ids) AS answer FROM prompts"
            f" JOIN {listed('a, b', np.c_[problems.a, problems.b])} USING (a, b) WHERE run = $run ORDER BY position",
            run=self.run.run,
        )
        origin = Origin(self.template, problems)
        prompts = Prompts.of(padded(list(rows["ids"])), rows["answer"], self.run.checks_stop, origin)
        return replace(prompts, run_answer_tokens=self.answer_tokens)
