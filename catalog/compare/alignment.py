"""What can be compared: a run, or a model's results on a pairs file. And whether two have the same neurons."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.studies.results import list_studies, read_settings

SETTINGS = (
    *(
        "model",
        "revision",
        "adapter",
        "dictionary",
        "operator",
        "operand_lo",
        "operand_hi",
        "template",
        "chat",
    ),
    *("dtype", "top", "seed", "start_token", "untrained", "method"),
)
RELATED = 0.3  # the least correlation of two runs' neurons, and
RELATED_SIGMAS = 5.0  # how far it must stand above that of unrelated models


@dataclass(frozen=True)
class RunOrPairs:
    """A run, or one model's studies of one pairs file."""

    name: str
    weights: str
    run: Run | None
    studies: list[Row]  # its rows of `studies`, the latest last

    def patching_studies(self) -> dict[str, Row]:
        """For each kind of patching of heads that it has: the row and settings of the one with the largest sample."""
        found = (study | read_settings(study["settings"]) for study in self.studies)
        of_heads = [
            study
            for study in found
            if study["study"] == "patching" or (study.get("to"), study.get("senders")) == ("logits", "heads")
        ]
        return {study["study"]: study for study in sorted(of_heads, key=lambda study: study["sample"])}

    def patched_heads(self, catalog: Catalog) -> dict[str, np.ndarray]:
        """[halves, heads] for each of those: the gradient estimates, summed in size over positions."""
        query = (
            "SELECT sum(abs(estimate)), sum(abs(held_out_estimate)) FROM patching_effects"
            " WHERE experiment = $experiment AND head IS NOT NULL GROUP BY layer, head ORDER BY layer, head"
        )
        return {
            name: np.stack(list(catalog.arrays(query, experiment=study["experiment"]).values()))
            for name, study in self.patching_studies().items()
        }


def find_run_or_pairs(catalog: Catalog, name: str) -> RunOrPairs:
    """A run by its name. Results on a pairs file by FILE, MODEL:FILE, its hash, or one of their experiments."""
    studies, runs = list_studies(catalog), catalog.runs()
    if run := next((run for run in runs if run.run == name), None):
        return RunOrPairs(name, run.weights, run, [study for study in studies if study["run"] == name])
    groups: dict[tuple[str, str], list[Row]] = {}
    for study in studies:
        if study["run"] is None:
            groups.setdefault((study["weights"], study["pairs_hash"]), []).append(study)
    compared = [
        RunOrPairs(f"{group[-1]['model']}:{group[-1]['pairs']}", weights, None, group)
        for (weights, _), group in groups.items()
    ]
    found = [each for each in compared if any(_answers_to(study, name) for study in each.studies)]
    if len(found) == 1:
        return found[0]
    choices = [f"{each.name} ({each.studies[-1]['experiment']})" for each in found or compared]
    if found:
        raise NeuroncatError(
            f"{name!r} could be any of these; name one, or give its code: {', '.join(choices)}"
        )
    known = ", ".join([run.run for run in runs] + choices) or "nothing"
    raise NeuroncatError(f"{catalog.path} has no run or studied pairs file named {name!r}; it has: {known}")


def aligned(catalog: Catalog, first: Run, second: Run, related: bool = False) -> bool:
    """Whether neuron n of layer l is the same neuron in both: the same model, a checkpoint, or a fine-tune.

    Having one shape is not enough. Training keeps much of each neuron's mean and spread, while
    independently trained models order their neurons at random.
    """
    if (first.shape, first.heads_per_layer) != (second.shape, second.heads_per_layer):
        return False
    if first.dictionary or second.dictionary:
        return first.dictionary_weights == second.dictionary_weights
    if first.untrained or second.untrained:  # whatever its name, a twin is no checkpoint of its model
        return first.weights == second.weights
    if (
        related
        or first.weights == second.weights
        or (first.origin == second.origin == "hub" and first.model == second.model)
    ):
        return True
    columns = "mean_activation", "std_activation"
    ranks = [
        neuron_columns(catalog, run, 0, columns).argsort(kind="stable").argsort().ravel()
        for run in (first, second)
    ]
    chance = 1 / np.sqrt(first.layers * first.neurons_per_layer)
    return bool(np.corrcoef(np.array(ranks, dtype=float)).min() >= max(RELATED, RELATED_SIGMAS * chance))


def neuron_columns(catalog: Catalog, run: Run, place: int, columns: tuple[str, ...]) -> np.ndarray:
    """[columns, layers, neurons]"""
    return np.stack([catalog.neuron_values(run, column, place) for column in columns])


def differences(catalog: Catalog, runs: list[Run]) -> list[str]:
    """A line for each setting in which the runs differ."""
    lines = []
    for setting in SETTINGS:
        if len(set(values := [getattr(run, setting) for run in runs])) > 1:
            lines.append(f"The runs differ in {setting}: {', '.join(repr(value)[:70] for value in values)}.")
    tasks = [catalog.task(run) for run in runs]
    ranges = {(run.operator, run.operand_lo, run.operand_hi) for run in runs}
    if len({task.identity for task in tasks}) > len(ranges):
        lines.append(
            "The runs' tasks have one name and range, but differ in their values, results or variables."
        )
    if len({(task.a.words, task.b.words, task.answers) for task in tasks}) > 1:
        lines.append(
            "The runs' tasks differ in their words. Rules are compared by code, which may mean nothing here."
        )
    elif len({run.checks_stop for run in runs}) > 1:
        lines.append(
            "One run writes an answer as one token and another digit by digit, so their places differ in meaning."
        )
    query = "SELECT min(token_ids[1]) AS start FROM prompts WHERE run = $run"
    starts = {catalog.sql(query, run=run.run)[0]["start"] for run in runs}
    if len(starts) > 1 and len({run.shape for run in runs}) == 1:
        lines.append("The runs' prompts begin with different tokens, which can change a model's answers.")
    if any(_halves_cross(catalog, run, runs[-1]) for run in runs[:-1]):
        lines.append(
            f"The runs split their prompts differently, so an overlap can pass its ceiling: ingest with {option('like')}."
        )
    return lines


def _halves_cross(catalog: Catalog, first: Run, second: Run) -> bool:
    """Whether some problem is fitted on in one run and held out in the other."""
    query = (
        "FROM prompts AS one JOIN prompts AS other USING (a, b)"
        " WHERE one.run = $first AND other.run = $second AND one.held_out != other.held_out LIMIT 1"
    )
    return first.operator == second.operator and bool(catalog.sql(query, first=first.run, second=second.run))


def _answers_to(study: Row, name: str) -> bool:
    model, _, file = name.rpartition(":")
    names = study["pairs"], Path(study["pairs"]).stem, study["pairs_hash"]
    of_model = model in ("", study["model"], Path(study["model"]).name)
    return name in (study["experiment"], study["pairs"]) or (of_model and Path(file).name in names)
