"""What a user asks to trace, and the stored traces that answer it. A request is checked before any model loads."""

from dataclasses import dataclass, replace
from typing import Self

from neuroncat.catalog.errors import NeuroncatError, check_count, check_seed, option
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.store.runs import METHOD, Run, identity_of
from neuroncat.catalog.tasks.asking import find_problem
from neuroncat.catalog.tasks.task import Problems
from neuroncat.catalog.traces import Trace

NODES, MOST_NODES = 30, 200


@dataclass(frozen=True, eq=False)
class TraceRequest:
    run: Run
    problem: Problems
    place: int | None  # None: the default, which only the model can tell for a prompt outside the grid
    size: int
    seed: int

    @classmethod
    def of(
        cls, catalog: Catalog, text: str, run: RunName, place: int | None, nodes: int = NODES, seed: int = 0
    ) -> Self:
        check_count(nodes, option("nodes"), MOST_NODES)
        check_seed(seed)
        with catalog.session():
            run, problem = find_problem(catalog, text, run)
            request = cls(run, problem, place, nodes, seed)
            right = catalog.arrays(
                "SELECT predicted_id = answer_id AS is_right FROM predictions"
                " WHERE run = $run AND a = $a AND b = $b ORDER BY place",
                run=run.run,
                **problem.operands,
            )["is_right"].tolist()
        catalog.check_place(run, place or 0)
        return request.settled(right) if right else request

    def settled(self, right: list[bool]) -> Self:
        """Given whether the model is right at each place. By default, its first wrong token is traced, or its last."""
        if self.place is not None and self.place >= len(right):
            raise NeuroncatError(f"this answer has places 0-{len(right) - 1}, not {self.place}")
        wrong = [place for place, is_right in enumerate(right[: self.run.places]) if not is_right]
        return replace(self, place=max(wrong, default=0) if self.place is None else self.place)

    @property
    def experiment(self) -> str:
        return identity_of(
            {"trace": [self.run.identity, self.problem.operands, self.place, self.size, self.seed, METHOD]}
        )[:12]

    def stored(self, catalog: Catalog) -> Trace | None:
        with catalog.session():
            known = catalog.sql("FROM traces WHERE experiment = $experiment", experiment=self.experiment)
            return Trace.load(catalog, self.experiment) if known else None


def list_traces(catalog: Catalog, run: RunName = None) -> Rows:
    """A run's stored traces, the newest first."""
    return catalog.sql(
        "SELECT * EXCLUDE (run, tokens) FROM traces WHERE run = $run ORDER BY created DESC, experiment",
        run=catalog.run(run).run,
    )


def latest_trace(catalog: Catalog, text: str, run: RunName = None, place: int | None = None) -> Trace | None:
    """The newest stored trace of a prompt and place, whatever its size and seed."""
    with catalog.session():
        request = TraceRequest.of(catalog, text, run, place)
        for row in list_traces(catalog, request.run):
            if request.problem.operands.items() <= row.items() and request.place in (None, row["place"]):
                return Trace.load(catalog, row["experiment"])
    return None
