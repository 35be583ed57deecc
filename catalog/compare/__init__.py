"""Comparing runs, and results on pairs files. No model is needed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from neuroncat.catalog.compare import across_units, timeline, twins
from neuroncat.catalog.compare.alignment import (
    RunOrPairs,
    aligned,
    differences,
    find_run_or_pairs,
    neuron_columns,
)
from neuroncat.catalog.compare.overlap import head_overlap, neuron_overlap
from neuroncat.catalog.compare.same_rule import PrimaryLabels, PromptSample
from neuroncat.catalog.compare.shared_labels import label_overlaps
from neuroncat.catalog.errors import NeuroncatError, check_choice, check_count, option
from neuroncat.catalog.places import place_names, readable
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Row, Rows, html_block, one_line, printable
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.studies.results import NO_GAP, compact
from neuroncat.catalog.summary import CANNOT_DO_BELOW

EFFECTS = "effect", "held_out_effect"


@dataclass(frozen=True)
class Comparison:
    rows: Rows
    notes: list[str]
    place_names: Sequence[str] = ()  # none if the runs' places differ in meaning
    unit: str = "neuron"

    @property
    def table(self) -> Rows:
        """The rows, for people to read."""
        return readable(compact(self.rows), self.place_names, self.unit)

    def __repr__(self) -> str:
        return one_line(f"Comparison: {len(self.rows):,} rows and {len(self.notes)} notes")

    def _repr_html_(self) -> str:
        return html_block(*map(printable, self.notes), self.table)


def compare(
    catalog: Catalog,
    names: Sequence[str],
    show: str | None = None,
    place: int | None = None,
    top: int | None = None,
    related: bool = False,
) -> Comparison:
    """`show` is "overlap" (of each with the last), "neurons" (of two), "timeline" (of runs in order), or "use".

    By default it is the overlap of two, or the timeline of more; with an untrained run, it is their use of labels.
    Runs of different units, such as features and neurons, are shown as "features": side by side on the same layers.
    Their "neurons" are the most alike.
    `top` keeps fewer neurons a layer.
    `related` says that one model was trained from the other, where their neurons no longer show it.
    """
    if len(names) < 2:
        raise NeuroncatError("name at least two runs to compare")
    if top is not None:
        check_count(top, option("top"))
    with catalog.session():
        compared = [find_run_or_pairs(catalog, name) for name in names]
        runs = [each.run for each in compared if each.run]
        other_units = len({run.dictionary_weights for run in runs}) > 1
        if show is None and other_units:
            show = "features"
        if show is None and any(run.untrained for run in runs):
            show = "use"
        show = show or ("timeline" if len(runs) == len(compared) > 2 else "overlap")
        check_choice(show, ("overlap", "neurons", "timeline", "use", "features"), option("show"))
        if show != "overlap" and len(runs) < len(compared):
            raise NeuroncatError(
                f"{option('show')} {show} needs runs: results on a pairs file have no labelled neurons"
            )
        for run in runs:
            catalog.check_place(run, place or 0)
            if show != "use":
                catalog.check_whole(run)
        places = [place] if place is not None else range(min((run.places for run in runs), default=0))
        notes, rows = differences(catalog, runs), list[Row]()
        for run in runs:
            verdict = ": it cannot do its task" if run.accuracy < CANNOT_DO_BELOW else ""
            notes.append(f"{run.run} gets {run.accuracy:.0%} right{verdict}.")
        if runs:
            notes.append("Labels that only repeat the answer's earlier tokens (echoes) are left out.")
        if show == "overlap":
            if runs:
                notes.append(
                    f"Shares of heuristics and of effect are the first run's, as found in {compared[-1].name}."
                )
            notes.append(
                "Each overlap lies between `chance` and a `ceiling`, which is a run's agreement with itself."
            )
            for each in compared[:-1]:
                named = {"run": each.name} if len(compared) > 2 else {}
                rows += (
                    named | row for row in _overlap(catalog, each, compared[-1], places, top, related, notes)
                )
        elif show == "use":
            rows += (row for row in twins.use_of_labels(catalog, runs) if row["place"] in places)
            notes.append(twins.LEGEND)
        elif show == "features":
            rows += across_units.side_by_side(catalog, runs, places, notes)
        elif show == "neurons" and other_units and len(runs) == 2:
            rows += across_units.most_alike(catalog, runs, places, notes)
        elif show == "timeline":
            rows += (row for at in places for row in timeline.timeline(catalog, runs, at, top))
            notes.append(f"Each list runs over: {', '.join(run.run for run in runs)}.")
            notes.append(
                f"Even untrained {runs[0].unit}s follow some rule, so read how many follow it, and how well."
            )
        elif len(runs) == 2 and aligned(catalog, runs[0], runs[1], related):
            rows += _jobs(catalog, runs, places, top, notes)
        else:
            raise NeuroncatError(
                f"{option('show')} neurons takes two runs of one model or its relatives:"
                f" if one was trained from the other, pass {option('related')}"
            )
        by_place = zip(*(place_names(catalog, run) for run in runs), strict=False)
        agreed = [each[0] for each in takewhile(lambda each: len(set(each)) == 1, by_place)]
    return Comparison(
        Rows(rows), list(dict.fromkeys(notes)), agreed, runs[0].unit if runs and not other_units else "neuron"
    )


def _jobs(
    catalog: Catalog, runs: list[Run], places: Sequence[int], top: int | None, notes: list[str]
) -> list[Row]:
    rows = [row for at in places for row in timeline.jobs(catalog, runs, at, top)]
    itself = [row for at in places for row in timeline.jobs(catalog, runs[:1] * 2, at, top, swapped=True)]
    counts = Counter(row["job"] for row in rows)
    notes.append(", ".join(f"{counts[job]:,} {job}" for job in timeline.JOBS) + ".")
    if itself:
        kept, floor = (np.mean([row["job"] == "kept" for row in some]) for some in (rows, itself))
        notes.append(
            f"That is {kept:.0%} kept. Between the two halves of {runs[0].run} itself,"
            f" where every change is noise, {floor:.0%} are."
        )
    if counts["unknown"]:
        notes.append(f"Unknown: the second run could not have given that {runs[0].unit} that label.")
    return rows


def _overlap(
    catalog: Catalog,
    first: RunOrPairs,
    second: RunOrPairs,
    places: Sequence[int],
    top: int | None,
    related: bool,
    notes: list[str],
) -> Iterator[Row]:
    heads, other_heads = first.patched_heads(catalog), second.patched_heads(catalog)
    shared = [
        study for study in heads if study in other_heads and heads[study].shape == other_heads[study].shape
    ]
    if first.run and second.run:
        runs, related = [first.run, second.run], aligned(catalog, first.run, second.run, related)
        if first.run.dictionary_weights != second.run.dictionary_weights:
            notes.append(
                f"{first.name} and {second.name} have different units, so only heuristics are compared."
            )
        elif not related:
            notes.append(
                f"{first.name} and {second.name} seem to be of unrelated models, so only heuristics are compared."
                f" If one was trained from the other, pass {option('related')}."
            )
            shared = []
        for place in places:
            rows = list(_components(catalog, runs, place, top)) if related else []
            labels = list(_labels(catalog, runs, place, top, related))
            if not labels:
                notes.append(f"At place {place}, a run has no labels to compare.")
            yield from ({"place": place} | row for row in rows + labels)
    elif not shared:
        raise NeuroncatError(
            f"{first.name} and {second.name} can only be compared by their heads:"
            " run `neuroncat study path-patching` or `patching` on both, with models of one shape"
        )
    elif first.weights != second.weights:
        notes.append("The weights differ: heads correspond only if one model was trained from the other.")
    for study in shared:
        made = [each.patching_studies()[study] for each in (first, second)]
        for each, row in zip((first, second), made, strict=True):
            query = "SELECT notes FROM studies WHERE experiment = $experiment"
            if NO_GAP in catalog.sql(query, experiment=row["experiment"])[0]["notes"]:
                notes.append(
                    f"The model may not do {each.name}: {study} found no clear gap to its counterfactuals."
                )
        samples = " and ".join(str(row["sample"]) for row in made)
        notes.append(
            f"Heads by {study} are ranked by the size of gradient estimates, with {option('sample')} {samples}."
        )
        yield head_overlap(f"heads by {study}", heads[study], other_heads[study])


def _components(catalog: Catalog, runs: list[Run], place: int, top: int | None) -> Iterator[Row]:
    query = f"SELECT {', '.join(EFFECTS)} FROM heads WHERE run = $run AND place = $place ORDER BY layer, head"
    first, second = (np.stack([*catalog.arrays(query, run=run.run, place=place).values()]) for run in runs)
    yield head_overlap("heads", first, second)
    first, second = (neuron_columns(catalog, run, place, EFFECTS) for run in runs)
    top = top or min(run.top for run in runs)
    if runs[0].dictionary:  # features without an effect would tie, and so seem to agree
        moved = (np.concatenate([first, second]) > 0).sum(-1).min(0)
        first, second = first[:, moved > 0], second[:, moved > 0]
        top = int(moved[moved > 0].min(initial=top))
    if first.size:
        yield neuron_overlap(first, second, top)


def _labels(catalog: Catalog, runs: list[Run], place: int, top: int | None, related: bool) -> Iterator[Row]:
    sample = PromptSample.of(catalog, runs, place)
    halves = {run: PrimaryLabels.halves(catalog, run, place, sample, top) for run in set(runs)}
    first, second = (halves[run] for run in runs)
    if all(labels.texts for labels in first + second):
        yield from label_overlaps(first, second, sample, related)
