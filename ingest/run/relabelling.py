"""Adding a user's own family to a finished run.

A neuron's labels are one model of it, which replay and contributions add up, so a new label cannot just be set beside
the old ones. Each top neuron is fitted again with the new rules among the rest, and if it takes one of them, all of its
labels are replaced. Then the place's contributions are worked out afresh, which needs the model.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from sqlalchemy import Connection

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.heuristics import Heuristic
from neuroncat.catalog.heuristics.families import FAMILIES, Family, Rules
from neuroncat.catalog.store import file
from neuroncat.catalog.store.paths import check_writable
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.usage import check_contributions
from neuroncat.catalog.writer import check_name, insert, remove
from neuroncat.ingest.arrow import table
from neuroncat.ingest.interventions.subject import Subject
from neuroncat.ingest.interventions.swings import LabelList
from neuroncat.ingest.labels.custom_family import (
    FamilyFit,
    FittedGrids,
    best_first,
    calibrated_fitter,
    fit_stored,
)
from neuroncat.ingest.labels.fitting import Fitter
from neuroncat.ingest.labels.matrix import listed_family
from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.progress import CONSOLE, Progress
from neuroncat.ingest.run.contributions import PlaceContributions
from neuroncat.ingest.run.label_columns import (
    direct_scores,
    label_columns,
    primary_columns,
    swapped_labels,
    weight_sums,
)
from neuroncat.ingest.run.outputs import OutputWeights
from neuroncat.ingest.run.ranking import attribute
from neuroncat.ingest.run.tables import name_heuristics
from neuroncat.ingest.run.top_neurons import overlap

AT_PLACE = "run = $run AND place = $place"
REFITTED = "(layer, neuron) IN (SELECT layer, neuron FROM temp.neuron_figures WHERE refitted)"


def store_family(
    catalog: Catalog,
    name: str,
    rules: Rules,
    place: int = 0,
    run: RunName = None,
    *,
    subject: Subject | None = None,
    model: str | Path | None = None,
    device: str | None = None,
    progress: Progress = CONSOLE,
) -> FamilyFit:
    """Let these rules compete with the run's own for the top neurons of a place; store and return the labels they win.

    A rule that splits the prompts as a built-in one does stays in the built-in family.
    """
    check_writable(catalog.path)
    check_name(name, "family")
    if name in {family.name for family in FAMILIES}:
        raise NeuroncatError(f"{name!r} is a built-in family: give yours another name")
    run = catalog.run(run)
    check_contributions(run)
    subject = Subject.of(catalog, run, subject, model, device)
    book = Rulebook(
        catalog.problems(run)[0], [*FAMILIES, *_stored_families(catalog, run)], [listed_family(name, rules)]
    )
    is_new = torch.tensor(
        [rule.family == name for rule in book.rules] + [False]
    )  # the last is for -1, no rule
    if not is_new.any():
        raise NeuroncatError(
            "each of these rules holds on all prompts or on none, or is in another family already"
        )
    fitter, false_label_rate = calibrated_fitter(catalog, run, place, book)
    parts = []
    with progress.step("Fitting labels", int(catalog.neuron_values(run, "is_top", place).sum())) as advance:
        for some in fit_stored(catalog, run, place, fitter):
            parts.append(some.take((is_new[some.labels.rule] & ~some.labels.is_echo).any(1)))
            advance(len(some.addresses))
    taking = FittedGrids.cat(parts)
    if len(taking.addresses):
        change = Relabelling(subject, place, book, fitter, taking)
        with subject.running() as runner:
            tables = change.tables(runner, progress)
        with catalog.session(write=True) as connection:
            catalog.run(run)  # it may have been replaced while the model ran
            outdated = change.write(connection, tables, false_label_rate)
        progress.say(
            f"Stored: {len(taking.addresses):,} {run.unit}s have new labels at place {place}.{outdated}"
        )
    else:
        progress.say(f"No top {run.unit} takes one of these rules, so nothing is stored.")
    return FamilyFit(
        best_first([row for row in taking.rows(book) if row["family"] == name]), false_label_rate
    )


def _stored_families(catalog: Catalog, run: Run) -> list[Family]:
    """The rules of earlier families of the user's, so that their labels can be won again."""
    known, by_family = catalog.heuristics(run), defaultdict[str, list[Heuristic]](list)
    for row in catalog.sql(
        "SELECT family, heuristic FROM heuristics WHERE run = $run ORDER BY ALL", run=run.run
    ):
        by_family[row["family"]].append(known[row["heuristic"]])
    built_in = {family.name for family in FAMILIES}
    return [listed_family(name, rules) for name, rules in by_family.items() if name not in built_in]


@dataclass(eq=False)
class Relabelling:
    subject: Subject
    place: int
    book: Rulebook
    fitter: Fitter
    taking: FittedGrids

    def __post_init__(self) -> None:
        self.catalog, self.run = self.subject.catalog, self.subject.run
        self.where = {"run": self.run.run, "place": self.place}
        self.prompts = self.subject.prompts(self.book.problems)
        self.marked = np.zeros(self.run.shape, dtype=bool)
        self.marked[*self.taking.addresses.T] = True

    def tables(self, runner: Runner, progress: Progress) -> dict[str, pa.Table]:
        """All of the place's labels with their contributions, and what else the new ones bring."""
        found = name_heuristics(self.book, self._fitted(runner))
        old = self.catalog.arrays(f"SELECT * EXCLUDE (run) FROM stored_labels WHERE {AT_PLACE}", **self.where)
        kept = pa.table({name: pa.array(column) for name, column in old.items()})
        new = found["stored_labels"]
        new = new.drop_columns("heuristic").append_column("heuristic", new["heuristic"].cast(pa.string()))
        labels = pa.concat_tables(
            [kept.filter(~self.marked[old["layer"], old["neuron"]]).select(new.column_names), new],
            promote_options="permissive",
        ).sort_by([(name, "ascending") for name in ("layer", "neuron", "turn")])

        own = {
            name: labels[name].to_numpy()
            for name in ("layer", "neuron", "heuristic", "coefficient", "is_echo")
        }
        texts, rule = np.unique(own["heuristic"], return_inverse=True)
        used = (
            self.book.rules[index].heuristic
            for index in self.taking.labels.rule.unique().tolist()
            if index >= 0
        )
        known = self.catalog.heuristics(self.run) | {each.sql: each for each in used}
        held_out = self.catalog.problems(self.run)[1]
        layers = runner.network.units.layers
        flat = np.searchsorted(layers, own["layer"]) * self.run.neurons_per_layer + own["neuron"]
        carried = PlaceContributions(
            runner,
            self.prompts,
            held_out,
            self.place,
            attribute(runner, self.prompts, held_out, self.run.seed, progress).gradients,
            LabelList(flat, rule, own["coefficient"]),
            own["is_echo"],
            [known[text] for text in texts],
            self.run.seed,
        )
        for name, column in zip(
            (weighed := table(**carried.by_label())).column_names, weighed.columns, strict=True
        ):
            labels = labels.append_column(name, column)
        layer, neuron = np.indices(self.run.shape)[:, layers]
        explained = np.full(self.run.shape, np.nan)
        explained[self.marked] = self.taking.labels.explained.numpy()
        figures = table(
            layer=layer,
            neuron=neuron,
            refitted=self.marked[layers],
            explained=explained[layers],
            contribution=carried.by_neuron(),
        )
        return found | carried.tables() | {"stored_labels": labels, "neuron_figures": figures}

    def _fitted(self, runner: Runner) -> dict[str, pa.Table]:
        """The new rows of `stored_labels`, without contributions, and of `swapped_labels`."""
        book, groups, taking, labels = self.book, self.fitter.groups, self.taking, self.taking.labels
        marked = torch.as_tensor(self.marked, device=runner.network.device)
        outputs = OutputWeights.of(runner, marked, self.subject.answer_tokens)
        weights = weight_sums(
            groups, outputs, marked, self.prompts.answer(self.prompts.having(self.place), self.place)
        )
        at, columns = label_columns(
            labels,
            taking.fitting_mean.float(),
            overlap(book, groups, taking.grids, labels.rule, labels.polarity),
            direct_scores(book, groups, labels, weights),
        )
        layer, neuron = taking.addresses[at.numpy()].T
        standing = {
            name: self.catalog.neuron_values(self.run, name, self.place)[layer, neuron]
            for name in ("effect", "rank", "is_top")
        }
        has, primaries = primary_columns(swapped_labels(book, self.fitter, taking.sums, 0.0))
        other_layer, other_neuron = taking.addresses[has.numpy()].T
        return {
            "stored_labels": table(place=self.place, layer=layer, neuron=neuron, **columns, **standing),
            "swapped_labels": table(place=self.place, layer=other_layer, neuron=other_neuron, **primaries),
        }

    def write(self, connection: Connection, tables: dict[str, pa.Table], false_label_rate: float) -> str:
        """Returns what to tell the user about results that rested on the old labels."""
        raw, where, run = file.driver(connection), self.where, {"run": self.run.run}
        raw.register("neuron_figures", tables.pop("neuron_figures"))
        raw.execute(
            "UPDATE stored_neurons AS old SET contribution = new.contribution,"
            " explained = if(refitted, new.explained, old.explained) FROM temp.neuron_figures AS new"
            f" WHERE {AT_PLACE} AND old.layer = new.layer AND old.neuron = new.neuron",
            where,
        )
        raw.execute(f"DELETE FROM swapped_labels WHERE {AT_PLACE} AND {REFITTED}", where)
        raw.unregister("neuron_figures")
        for name in ("stored_labels", "heuristic_leaders", "stored_measurements"):
            remove(connection, name, **where)
        described = self.catalog.arrays("SELECT heuristic FROM heuristics WHERE run = $run", **run)[
            "heuristic"
        ]
        for name, rows in tables.items():
            if name in ("heuristics", "stored_terms"):
                rows = rows.filter(~np.isin(rows["heuristic"].to_numpy(), described))
            insert(connection, name, rows, **run)
        for name, rows_of, keys in (("places", AT_PLACE, where), ("runs", "run = $run", run)):
            raw.execute(
                f"UPDATE {name} SET false_label_rate = greatest(false_label_rate, $rate) WHERE {rows_of}",
                keys | {"rate": false_label_rate},
            )

        replays = f"experiment IN (SELECT experiment FROM replay_results WHERE {AT_PLACE})"
        [(deleted,)] = raw.execute(f"DELETE FROM replay_results WHERE {replays}", where).fetchall()
        bags = self.catalog.arrays(
            f"SELECT DISTINCT bag FROM (SELECT *, unnest(heuristics) AS heuristic FROM bag_neurons WHERE {AT_PLACE})"
            " ANTI JOIN stored_labels USING (run, place, layer, neuron, heuristic) ORDER BY bag",
            **where,
        )["bag"]
        notes = [" Replays of the old labels are deleted."] if deleted else []
        if len(bags):
            notes.append(
                f" These bags were chosen by labels that are gone, so make them again: {', '.join(bags)}."
            )
        return "".join(notes)
