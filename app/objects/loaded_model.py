"""A run's model as an object. `neuroncat.ingest` brings torch, so it is imported only inside the methods."""

import gc
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from neuroncat.app.objects import recast
from neuroncat.app.objects.bound_bag import BoundBag
from neuroncat.app.objects.bound_neuron import Address, BoundNeuron, addressed
from neuroncat.app.objects.bound_trace import BoundTrace
from neuroncat.app.objects.findings import BoundExplanation, StudyReport
from neuroncat.catalog.bags import Bag, designs
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store.rows import Rows, one_line
from neuroncat.catalog.studies import plans
from neuroncat.catalog.traces.requests import NODES

if TYPE_CHECKING:
    from neuroncat.ingest import Subject
    from neuroncat.ingest.progress import Progress


class LoadedModel:
    """It stays in memory until its `with` block ends, or until `close`. Results are stored in the catalog."""

    def __init__(self, subject: "Subject", progress: "Progress") -> None:
        self.catalog, self.run, self._progress = subject.catalog, subject.run, progress
        with subject.running():  # loads it, so that missing or wrong weights fail here
            self._subject: Subject | None = subject

    @property
    def subject(self) -> "Subject":
        """For the `subject=` of the functions in `neuroncat.ingest`."""
        if self._subject is None:
            raise NeuroncatError("this model has been closed: get another with `run.load()`")
        return self._subject

    def ablate(
        self,
        bag: str | Bag,
        *,
        on: str | None = None,
        mode: designs.Mode = "mean",
        value: float | None = None,
        sizes: int | Sequence[int] | None = None,
        sample: int = designs.SAMPLE,
        seed: int = 0,
    ) -> Rows:
        """Accuracy without a saved bag, and without each of its two controls, on held-out prompts.

        `on` is a SQL condition for the prompts that count as matching. `sample` of those are taken, and as many
        others. Each of the `sizes` ablates the bag's first so many neurons. `value` is for "clamp" and "scale".
        """
        from neuroncat.ingest import ablate

        return ablate(
            self.catalog,
            _saved(bag),
            on=on,
            mode=mode,
            value=value,
            sizes=sizes,
            sample=sample,
            seed=seed,
            **self._shared,
        )

    def steer(
        self,
        bag: str | Bag,
        to: int | str | Sequence[int | str],
        variable: str | None = None,
        *,
        mode: Literal["clamp", "shift"] = "clamp",
        scale: float = 1.0,
        sample: int = 100,
        seed: int = 0,
    ) -> Rows:
        """Move a saved bag's neurons towards each chosen value of `variable`: how often does the answer follow?"""
        from neuroncat.ingest import steer

        return steer(
            self.catalog,
            _saved(bag),
            to,
            variable,
            mode=mode,
            scale=scale,
            sample=sample,
            seed=seed,
            **self._shared,
        )

    def replay(
        self,
        bag: str | Bag | None = None,
        *,
        place: int | None = None,
        labels: int | Sequence[int] | None = None,
        layers: Sequence[int] | None = None,
        sample: int = 200,
        seed: int = 0,
    ) -> Rows:
        """Accuracy with every neuron replaced by what the labels predict: all, the best so many, or a saved bag's."""
        from neuroncat.ingest import replay

        bag = None if bag is None else _saved(bag)
        return replay(
            self.catalog,
            bag,
            place=place,
            labels=labels,
            layers=layers,
            sample=sample,
            seed=seed,
            **self._shared,
        )

    def shrink(
        self, bag: Bag, fall: float, *, on: str | None = None, sample: int = designs.SAMPLE, seed: int = 0
    ) -> BoundBag:
        """The fewest of a bag's first neurons whose removal loses the share `fall` of the matching right answers."""
        from neuroncat.ingest import shrink

        smaller = shrink(
            self.catalog,
            bag,
            fall,
            on=on,
            sample=sample,
            seed=seed,
            subject=self.subject,
            progress=self._progress,
        )
        return recast(smaller, BoundBag, catalog=self.catalog)

    def explain(self, prompt: str) -> BoundExplanation:
        """What every neuron and head adds to each token of one answer. The prompt need not be in the grid."""
        from neuroncat.ingest import explain

        found = explain(self.catalog, prompt, self.run, live=True, subject=self.subject)
        return recast(found, BoundExplanation, catalog=self.catalog)

    def trace(
        self,
        prompt: str,
        place: int | None = None,
        *,
        nodes: int = NODES,
        seed: int = 0,
        overwrite: bool = False,
    ) -> BoundTrace:
        """The graph behind one token of an answer: by default the first wrong one, or else the last."""
        from neuroncat.ingest import trace

        found = trace(
            self.catalog,
            prompt,
            self.run,
            place=place,
            nodes=nodes,
            seed=seed,
            overwrite=overwrite,
            subject=self.subject,
        )
        return recast(found, BoundTrace, catalog=self.catalog)

    def record(self, neurons: Iterable[Address]) -> list[BoundNeuron]:
        """Store the grids of a bag, or of a list of neurons, and give those that had none."""
        from neuroncat.ingest import record

        added = record(self.catalog, addressed(neurons, self.run), **self._shared)
        return [BoundNeuron(self.catalog, self.run, each.layer, each.neuron, each.place) for each in added]

    def study(
        self,
        name: str,
        *,
        sample: int = plans.SAMPLE,
        seed: int = 0,
        top: int | None = None,
        heads: str | Sequence[plans.Head] | None = None,
        to: Literal["logits", "queries", "keys", "values"] | None = None,
        senders: Literal["heads", "mlps"] | None = None,
        mode: Literal["mean", "zero"] | None = None,
        from_layer: int | None = None,
        pairs: str | Path | None = None,
        overwrite: bool = False,
    ) -> StudyReport:
        """One published experiment, such as "head-knockout", on the run or on a pairs file. A stored one is only read."""
        if name == "all":
            raise NeuroncatError("`study` gives one result: for all of them, call `study_all`")
        [report] = self._studies(
            name,
            sample=sample,
            seed=seed,
            top=top,
            heads=heads,
            to=to,
            senders=senders,
            mode=mode,
            from_layer=from_layer,
            pairs=pairs,
            overwrite=overwrite,
        )
        return report

    def study_all(
        self,
        *,
        sample: int = plans.SAMPLE,
        seed: int = 0,
        pairs: str | Path | None = None,
        overwrite: bool = False,
    ) -> list[StudyReport]:
        """Every study. One that cannot be applied to this model has no rows, and a note that says why."""
        return self._studies("all", sample=sample, seed=seed, pairs=pairs, overwrite=overwrite)

    def close(self) -> None:
        """Let go of the weights."""
        self._subject = None
        gc.collect()  # hooks leave cycles, which would keep the weights until some later collection

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return one_line(f"Model of {self.run.run}: {'loaded' if self._subject else 'closed'}")

    @property
    def _shared(self) -> dict[str, Any]:
        return {"run": self.run, "subject": self.subject, "progress": self._progress}

    def _studies(self, name: str, **options: Any) -> list[StudyReport]:
        from neuroncat.ingest.studies import study

        return [
            recast(result, StudyReport) for result in study(self.catalog, name, **options, **self._shared)
        ]


def _saved(bag: str | Bag) -> str | Bag:
    if isinstance(bag, Bag) and not bag.name:
        raise NeuroncatError("results are stored under a bag's name: pass `bag.save(name)`")
    return bag
