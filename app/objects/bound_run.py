"""A run as an object: the way to its neurons, its bags and its model."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from neuroncat.app.objects import recast
from neuroncat.app.objects.bound_bag import BoundBag
from neuroncat.app.objects.bound_neuron import Address, BoundNeuron, addressed
from neuroncat.app.objects.bound_trace import BoundTrace
from neuroncat.app.objects.findings import BoundExplanation, StudyReport
from neuroncat.app.objects.loaded_model import LoadedModel
from neuroncat.catalog import compose, summary, usage
from neuroncat.catalog.browsing.showcase import EXTRACTED, PUBLISHED
from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.catalog.explain import explain
from neuroncat.catalog.extract import extract
from neuroncat.catalog.importing import read_bag
from neuroncat.catalog.places import place_names, readable
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Rows, html_block
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.studies.results import Result, list_studies
from neuroncat.catalog.tasks.folds import Fold
from neuroncat.catalog.tasks.task import Task
from neuroncat.catalog.traces import Trace
from neuroncat.catalog.traces.requests import list_traces

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@dataclass(frozen=True, eq=False, repr=False)
class BoundRun(Run):
    """One model on one task. Its fields are the columns of `runs`."""

    catalog: Catalog = field(kw_only=True)

    @property
    def task(self) -> Task:
        """Its values and results, as the catalog holds them."""
        return self.catalog.task(self)

    def neuron(self, layer: int, neuron: int, place: int = 0) -> BoundNeuron:
        """A neuron where it predicts one token of the answer. Place 0 is the last token."""
        return BoundNeuron(self.catalog, self, layer, neuron, place)

    def bag(
        self,
        *,
        matching: str | None = None,
        where: str | None = None,
        prompt: str | None = None,
        neurons: Iterable[Address] | None = None,
        file: str | Path | None = None,
        place: int | None = None,
        limit: int | None = None,
    ) -> BoundBag:
        """A new bag, not yet saved, chosen in one of five ways.

        matching: the neurons that do most for the prompts that meet a SQL condition, such as "result % 10 = 3"
        where:    those with a label that meets a SQL condition on `neuron_labels`, such as "family = 'modulo'"
        prompt:   those that a label calls active on one prompt, such as "36 + 59"
        neurons:  these, each an object, (layer, neuron) or (layer, neuron, place)
        file:     those of an exported bag, or of a CSV with the columns layer and neuron

        In the last two, `place` is the place of the neurons that name none.
        """
        ways = {"matching": matching, "where": where, "prompt": prompt, "neurons": neurons, "file": file}
        if sum(given is not None for given in ways.values()) != 1:
            raise NeuroncatError(f"give exactly one of {', '.join(map(option, ways))}")
        catalog = self.catalog
        if matching is not None:
            bag = compose.for_prompts(catalog, matching, self, place, limit)
        elif where is not None:
            bag = compose.where(catalog, where, self, place, limit)
        elif prompt is not None:
            bag = compose.for_prompt(catalog, prompt, self, place, limit)
        elif neurons is not None:
            bag = compose.of_neurons(catalog, addressed(neurons, self, place or 0), self).narrowed(
                None, limit
            )
        elif file is not None:
            bag = read_bag(catalog, file, self, place).narrowed(None, limit)
        return recast(bag, BoundBag, catalog=catalog)

    def sql(self, query: str, /, **parameters: Any) -> Rows:
        """The rows of one SELECT, in which every table holds only this run's rows."""
        with self.catalog.session():
            listing = "SELECT DISTINCT table_name FROM information_schema.columns WHERE column_name = 'run'"
            named = {"runs", *re.findall(r"\w+", query.lower())}
            tables = [name for name in self.catalog.arrays(listing)["table_name"] if name in named]
            narrowed = (f"{name} AS NOT MATERIALIZED (FROM main.{name} WHERE run = $run)" for name in tables)
            parameters["run"] = self.catalog.run(self).run
            query = query.strip().removesuffix(";")
            return self.catalog.sql(f"WITH {', '.join(narrowed)} FROM ({query}\n)", **parameters)

    def heuristics(
        self, place: int | None = None, count: int = 10, by: Literal["heuristic", "family"] = "heuristic"
    ) -> Rows:
        """The heuristics, or the families, that carry the most of the answer's lead."""
        return usage.heuristics(self.catalog, self, place, count, by)

    def important_neurons(self, per_place: int = 6) -> Rows:
        """At each place, the neurons whose labels carry the most lead, with their primary labels."""
        return summary.important_neurons(self.catalog, self, per_place)

    def explain(self, prompt: str) -> BoundExplanation:
        """What the top neurons add to each token of one answer, such as to "36 + 59". It needs no model."""
        return recast(explain(self.catalog, prompt, self), BoundExplanation, catalog=self.catalog)

    def studies(self) -> list[StudyReport]:
        """The studies of this run that are stored, oldest first."""
        name = self.catalog.run(self).run
        stored = (row["experiment"] for row in list_studies(self.catalog) if row["run"] == name)
        return [recast(Result.load(self.catalog, experiment), StudyReport) for experiment in stored]

    def traces(self) -> list[BoundTrace]:
        """The traces of this run that are stored, newest first. `load().trace` makes them."""
        with self.catalog.session():
            stored = [Trace.load(self.catalog, row["experiment"]) for row in list_traces(self.catalog, self)]
        return [recast(trace, BoundTrace, catalog=self.catalog) for trace in stored]

    def plot(self, *, fold: Fold | None = None) -> "Figure":
        """Where on the grid the model is right."""
        from neuroncat.app import figures

        return figures.accuracy(self.catalog, self, fold=fold)

    def publish(self, folder: str | Path, top: int = PUBLISHED, *, overwrite: bool = False) -> Path:
        """Write static pages of this run, and give the first. `top` neurons of each place get a page."""
        from neuroncat.app.publishing import publish

        return publish(self.catalog, folder, self, top, overwrite)

    def extract(self, path: str | Path, top: int = EXTRACTED, *, overwrite: bool = False) -> "BoundRun":
        """Write a small catalog that has the `top` leading neurons of each place, and give the run as it is there."""
        made = extract(self.catalog, path, self, top, overwrite)
        return recast(made.run(), BoundRun, catalog=made)

    def load(
        self,
        model: Any = None,
        tokenizer: Any = None,
        *,
        dictionary: Any = None,
        device: str | None = None,
        quiet: bool = False,
    ) -> LoadedModel:
        """Load the run's model. Pass `model` or `dictionary` if it is in memory already, or if its folder has moved."""
        from neuroncat.ingest import Subject
        from neuroncat.ingest.progress import CONSOLE, QUIET

        subject = Subject(self.catalog, self, model, tokenizer, device, dictionary)
        return LoadedModel(subject, QUIET if quiet else CONSOLE)

    def __eq__(self, other: object) -> bool:
        return recast(self, Run) == other

    def __hash__(self) -> int:
        return hash(recast(self, Run))

    def _repr_html_(self) -> str:
        warnings = summary.warnings(self.catalog, self)
        return html_block(
            repr(self),
            *warnings,
            readable(summary.coverage(self.catalog, self), place_names(self.catalog, self)),
        )
