"""`Catalog`: everything that reads the file goes through here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from datetime import datetime
from pathlib import Path

import numpy as np

from neuroncat.catalog.errors import NeuroncatError, StaleError, option
from neuroncat.catalog.heuristics import Heuristic, from_term_rows
from neuroncat.catalog.heuristics.labels import Fit, Label
from neuroncat.catalog.store import schema
from neuroncat.catalog.store.grids import Grid, GridStack, decode
from neuroncat.catalog.store.literals import listed
from neuroncat.catalog.store.queries import Database
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.store.sql_errors import no_condition, refusing
from neuroncat.catalog.store.stored_tasks import read_task
from neuroncat.catalog.tasks import phrases
from neuroncat.catalog.tasks.task import Problems, Task

RunName = str | Run | None  # None is the catalog's only run
KEPT_TASKS = 16
_tasks: dict[tuple[Path, str, datetime], Task] = {}  # a run's task never changes


class Catalog(Database):
    """A catalog file. It is open only during a call, so an ingest can write to it in between."""

    def runs(self) -> list[Run]:
        columns = ", ".join(f'"{field.name}"' for field in fields(Run))
        return [Run(**row) for row in self.sql(f"SELECT {columns} FROM runs ORDER BY created, run")]

    def run(self, name: RunName = None, operator: str | None = None) -> Run:
        """The run with this name. With no name: the only run, or the only one with this operator."""
        runs = self.runs()
        if isinstance(name, Run):
            if (name.run, name.identity) not in [(run.run, run.identity) for run in runs]:
                raise StaleError(f"run {name.run} has been replaced or deleted since this object was made")
            name = name.run
        if not runs:
            raise NeuroncatError(f"{self.path} has no runs: add one with `neuroncat ingest`")
        if name is not None:
            found = [run for run in runs if run.run == name]
        else:
            found = [run for run in runs if operator in (None, run.operator)]
        if len(found) == 1:
            if operator not in (None, found[0].operator):
                raise NeuroncatError(f"run {name} is of {found[0].operator}, not of {operator}")
            return found[0]
        choices = ", ".join(run.run for run in found or runs)
        if found:
            raise NeuroncatError(f"{self.path} has several runs; pick one with {option('run')}: {choices}")
        wanted = f"named {name!r}" if name is not None else f"with the operator {operator}"
        raise NeuroncatError(f"{self.path} has no run {wanted}; it has: {choices}")

    def task(self, run: RunName = None) -> Task:
        """The run's task, from the catalog alone."""
        run = run if isinstance(run, Run) else self.run(run)
        if (task := _tasks.get(key := (self.path, run.identity, run.created))) is None:
            with self.session():
                rows = self.sql("FROM tasks WHERE run = $run", run=self.run(run).run)
                if not rows:
                    raise NeuroncatError(f"run {run.run} is damaged: it has no task")
                task = read_task(run.run, run.operator, rows[0], self.arrays)
            if len(_tasks) >= KEPT_TASKS:
                _tasks.clear()
            _tasks[key] = task
        return task

    def problems(self, run: RunName = None, place: int = 0) -> tuple[Problems, np.ndarray]:
        """The problems whose answer has this place, ordered by a then b, and which of them are held out."""
        with self.session():
            run = self.run(run)
            self.check_place(run, place)
            found = self.arrays(
                "SELECT a, b, held_out FROM prompts WHERE run = $run AND len(answer_ids) > $place ORDER BY a, b",
                run=run.run,
                place=place,
            )
            return Problems(self.task(run), found["a"], found["b"]), found["held_out"]

    def written(self, run: Run, place: int) -> np.ndarray:
        """For each of `problems(run, place)`, the answer tokens before the place: aligned right, and -1 for none."""
        earlier = [f"coalesce(answer_ids[{-1 - before}], -1)" for before in range(run.places - 1, place, -1)]
        found = self.arrays(
            f"SELECT {', '.join(['a', *earlier])} FROM prompts WHERE run = $run AND len(answer_ids) > $place ORDER BY a, b",
            run=run.run,
            place=place,
        )
        return np.column_stack([*found.values()])[:, 1:]

    def matching(self, condition: str, run: RunName = None, place: int = 0) -> np.ndarray:
        """Which of `problems(run, place)` meet a condition: a phrase such as "ends in 3", or SQL on `prompts`."""
        with self.session():
            sql = phrases.as_sql(condition, self.task(run := self.run(run)))
            query = f"SELECT coalesce(({sql}\n), false) AS holds, len(answer_ids) AS length FROM prompts"
            with self.using_condition(sql, "prompts", condition):
                found = self.arrays(f"{query} WHERE run = $run ORDER BY a, b", run=run.run)
        if len(found["holds"]) != run.prompts:
            raise NeuroncatError(f"{condition!r} is not a condition on each prompt by itself")
        return found["holds"][found["length"] > place]

    @contextmanager
    def using_condition(self, sql: str, view: str, typed: str) -> Iterator[None]:
        """Around the query that holds a user's condition. SQL alone would take a number, such as `layer % 2`, for true."""
        with refusing(refusal := no_condition(typed, view)):
            if [row["column_type"] for row in self.sql(f"DESCRIBE SELECT ({sql}\n) FROM {view}")] != [
                "BOOLEAN"
            ]:
                raise NeuroncatError(refusal)
            yield

    def heuristics(self, run: RunName = None, texts: Sequence[str] | None = None) -> dict[str, Heuristic]:
        """The run's heuristics, or those named, by their text. They are rebuilt from the stored terms."""
        rows = self.sql(
            "SELECT * FROM stored_terms WHERE run = $run"
            " AND ($texts IS NULL OR heuristic IN (SELECT unnest($texts::VARCHAR[]))) ORDER BY heuristic, term",
            run=self.run(run).run,
            texts=None if texts is None else list(texts),
        )
        return from_term_rows(rows)

    def holding(self, run: Run, problem: Problems) -> list[str]:
        """The run's heuristics that hold on one problem, which need not be in its grid."""
        view = schema.definitions("VIEW")["prompt_heuristics"].removeprefix("AS")
        found = self.arrays(
            f"WITH prompts AS (SELECT $run AS run, $a::BIGINT AS a, $b::BIGINT AS b, $result::BIGINT AS result,"
            f" MAP($names::VARCHAR[], $values::BIGINT[]) AS variables) {view}",
            names=list(problem.task.variables),
            values=[int(problem[name][0]) for name in problem.task.variables],
            run=run.run,
            **{name: problem[name][0] for name in ("a", "b", "result")},
        )
        return found["heuristic"].tolist()

    def fits(self, run: Run, neurons: Sequence[tuple[int, int, int]]) -> list[Fit]:
        """The labels of each of these (place, layer, neuron). One with none predicts its mean."""
        with self.session():
            self.check_kept(run, neurons)
            rows = self.sql(
                "SELECT position, heuristic, coefficient, active_inside, is_echo,"
                f" coalesce(baseline, fitting_mean) AS baseline FROM {listed('place, layer, neuron', neurons)}"
                " JOIN (FROM stored_neurons WHERE run = $run) USING (place, layer, neuron)"
                " LEFT JOIN (FROM stored_labels WHERE run = $run) USING (place, layer, neuron, rank)"
                " ORDER BY position, turn",
                run=run.run,
            )
            rules = self.heuristics(run, list({row["heuristic"] for row in rows}))
        fits = {row["position"]: Fit(row["baseline"], []) for row in rows}
        for row in rows:
            if rule := rules.get(row["heuristic"]):
                fits[row["position"]].labels.append(
                    Label(rule, row["coefficient"], row["active_inside"], row["is_echo"])
                )
        return list(fits.values())

    def neuron_values(self, run: Run, column: str, place: int | None = None) -> np.ndarray:
        """A column of `stored_neurons` as [places, layers, neurons]; at one place, [layers, neurons].

        It is zero for a feature that never fires, and in a layer that has no features.
        """
        self.check_whole(run)
        found = self.arrays(
            f"SELECT place, layer, neuron, {column} AS value FROM stored_neurons"
            " WHERE run = $run AND place = coalesce($place, place)",
            run=run.run,
            place=place,
        )
        values = np.zeros((run.places, *run.shape), found["value"].dtype)
        values[found["place"], found["layer"], found["neuron"]] = found["value"]
        return values if place is None else values[place]

    def grid(self, layer: int, neuron: int, place: int = 0, run: RunName = None) -> Grid:
        """A top neuron's activation on every prompt."""
        with self.session():
            run = self.run(run)
            self.check_neuron(run, layer, neuron)
            stack = self.grids(place, run, [(layer, neuron)])
            self.check_kept(run, [(place, layer, neuron)])
        if not len(stack.values):
            raise NeuroncatError(
                f"L{layer} N{neuron} has no stored grid at place {place}: "
                f"add it with `neuroncat record {layer}:{neuron} --place {place}`"
            )
        return Grid.of(stack.problems, stack.values[0])

    def grids(
        self, place: int = 0, run: RunName = None, neurons: Sequence[tuple[int, int]] | None = None
    ) -> GridStack:
        """All stored grids of a place, or those that these (layer, neuron) have, ordered by layer and neuron."""
        with self.session():
            run = self.run(run)
            return self._stack(run, place, neurons, *self.problems(run, place))

    def grid_stacks(
        self,
        place: int = 0,
        run: RunName = None,
        cells: int = 2**24,
        prompts: np.ndarray | slice = slice(None),
    ) -> Iterator[GridStack]:
        """The grids of a place's top neurons, a bounded number of cells at a time; with `prompts`, only on those."""
        self.check_whole(run := self.run(run))
        problems, held_out = self.problems(run, place)
        query = "SELECT layer, neuron FROM stored_neurons WHERE run = $run AND place = $place AND is_top ORDER BY ALL"
        neurons = np.column_stack([*self.arrays(query, run=run.run, place=place).values()]).tolist()
        problems, held_out, step = (
            problems.take(prompts),
            held_out[prompts],
            max(1, cells // problems.task.defined.size),
        )
        for first in range(0, len(neurons), step):
            yield self._stack(run, place, neurons[first : first + step], problems, held_out)

    def _stack(
        self,
        run: Run,
        place: int,
        neurons: Sequence[tuple[int, int]] | None,
        problems: Problems,
        held_out: np.ndarray,
    ) -> GridStack:
        among = (
            "" if neurons is None else f"SEMI JOIN {listed('layer, neuron', neurons)} USING (layer, neuron)"
        )
        with self.session():
            # Finding the rows first spares DuckDB from reading the other neurons' cells. `rowid IN` would not.
            query = f"SELECT rowid FROM grids {among} WHERE run = $run AND place = $place"
            rows = self.arrays(query, run=run.run, place=place)["rowid"].tolist()
            found = self.arrays(
                f"SELECT * EXCLUDE (run) FROM grids WHERE list_contains({[-1, *rows]}, rowid + 0)"
            )
        order = np.lexsort((found["neuron"], found["layer"]))
        codes = np.empty((len(rows), len(problems)), np.uint8)
        for row, stored in zip(codes, found["cells"][order], strict=True):
            row[:] = np.frombuffer(stored, np.uint8).take(problems.cells)
        values = decode(codes, found["low"][order], found["step"][order])
        return GridStack(found["layer"][order], found["neuron"][order], values, problems, held_out)

    def predicted_grid(self, layer: int, neuron: int, place: int = 0, run: RunName = None) -> Grid:
        """The grid that a neuron's labels predict: flat at its mean if it has none."""
        with self.session():
            run = self.run(run)
            self.check_neuron(run, layer, neuron)
            problems, _ = self.problems(run, place)
            [fit] = self.fits(run, [(place, layer, neuron)])
        return Grid.of(problems, fit.predict(problems))

    def left_out(self, run: Run) -> str:
        """What an extract lacks, in words; nothing for a whole run."""
        found = self.arrays("SELECT kept, neurons FROM extracts WHERE run = $run", run=run.run)
        if not len(found["kept"]):
            return ""
        return (
            f"Run {run.run} is an extract: it holds {found['kept'].sum():,} of the whole run's {found['neurons'].sum():,}"
            f" {run.unit}s, counted once for each place. Accuracy, labelled shares, the ranking of heuristics and stored"
            f" results are the whole run's. Lists of {run.unit}s, and sums over them, cover only those that are here."
        )

    def check_whole(self, run: Run) -> None:
        """For whatever reads every neuron, or every top neuron."""
        if self.left_out(run):
            raise NeuroncatError(
                f"run {run.run} is an extract of a few leading {run.unit}s, and this needs the whole run's catalog"
            )

    def check_kept(self, run: Run, neurons: Sequence[tuple[int, int, int]]) -> None:
        """For whatever reads these (place, layer, neuron)."""
        if not (is_extract := self.left_out(run)) and not run.dictionary:
            return
        for row in self.sql(
            f"FROM {listed('place, layer, neuron', neurons)} ANTI JOIN (FROM stored_neurons WHERE run = $run)"
            " USING (place, layer, neuron) ORDER BY position LIMIT 1",
            run=run.run,
        ):
            place, layer, neuron = (row[key] for key in ("place", "layer", "neuron"))
            raise NeuroncatError(
                f"run {run.run} is an extract, and leaves out L{layer} N{neuron} at place {place}"
                if is_extract
                else f"run {run.run} has no feature {neuron} of layer {layer} that fires at place {place}"
            )

    @staticmethod
    def check_place(run: Run, place: int) -> None:
        if not 0 <= place < run.places:
            raise NeuroncatError(f"run {run.run} has places 0-{run.places - 1}, not {place}")

    @staticmethod
    def check_neuron(run: Run, layer: int, neuron: int) -> None:
        if not (0 <= layer < run.layers and 0 <= neuron < run.neurons_per_layer):
            raise NeuroncatError(
                f"L{layer} N{neuron} is out of range: run {run.run} has layers 0-{run.layers - 1}"
                f" and {run.unit}s 0-{run.neurons_per_layer - 1}"
            )
