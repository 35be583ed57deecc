"""Steering: move a bag's neurons from their mean under the true value to their mean under a chosen one."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from neuroncat.catalog.bags import Bag, Neuron, applied_run, saved_bag
from neuroncat.catalog.errors import NeuroncatError, check_count, check_seed, option
from neuroncat.catalog.intervals import wilson
from neuroncat.catalog.store.literals import listed
from neuroncat.catalog.store.paths import check_writable
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.runs import identity_of
from neuroncat.catalog.writer import write_experiment
from neuroncat.ingest.arrow import table
from neuroncat.ingest.interventions.activations import read_neurons
from neuroncat.ingest.interventions.edits import neuron_edits, treat
from neuroncat.ingest.interventions.subject import Subject
from neuroncat.ingest.labels.groups import Grouping
from neuroncat.ingest.progress import CONSOLE, Progress
from neuroncat.ingest.prompts.tokens import Prompts, token_texts

SAMPLE = 100
MEANS_SAMPLE = 1000  # fitting prompts that are run for neurons without a stored grid


def steer(
    catalog: Catalog,
    bag: str | Bag,
    to: int | Sequence[int],
    variable: str = "result % 10",
    *,
    sample: int = SAMPLE,
    seed: int = 0,
    run: RunName = None,
    subject: Subject | None = None,
    model: str | Path | None = None,
    device: str | None = None,
    progress: Progress = CONSOLE,
) -> Rows:
    """For each chosen value of `variable`, a SQL expression of `result`: how often the answer takes it.

    Means come from the fitting half. The prompts are held out, and their true value is another.
    """
    check_writable(catalog.path)
    check_seed(seed)
    check_count(sample, option("sample"))
    bag = saved_bag(catalog, bag)
    run = applied_run(catalog, bag, run)
    subject = Subject.of(catalog, run, subject, model, device)
    neurons = sorted(bag.neurons)
    places = {neuron.place for neuron in neurons}
    problems, held_out = catalog.problems(run, neurons[-1].place)
    truth = _evaluate(catalog, variable, problems.result)
    chosen = list(dict.fromkeys(np.ravel(to).tolist()))
    if unseen := [value for value in chosen if value not in truth[~held_out]]:
        raise NeuroncatError(f"no fitting prompt has {variable} = {unseen[0]}")
    _check_steerable(subject.prompts(problems), places, truth, variable)
    if len(problems) < run.prompts:
        progress.say(
            f"Only the {len(problems):,} prompts whose answer has a place {neurons[-1].place} are used."
        )
    values, means = _means(subject, neurons, variable, chosen, seed, progress)

    order = np.random.default_rng(seed).permutation(len(problems))
    order = order[held_out[order] & np.isin(truth[order], values)]
    picks = [order[truth[order] != value][:sample] for value in chosen]
    if not chosen or not all(map(len, picks)):
        raise NeuroncatError(f"no held-out prompt has another value of {variable} than the chosen one")
    picked, goal = np.concatenate(picks), np.repeat(chosen, [len(some) for some in picks])
    prompts = subject.prompts(problems.take(picked))
    shift = means[np.searchsorted(values, goal)] - means[np.searchsorted(values, truth[picked])]
    with subject.running() as runner, progress.step("Steering", 2 * len(prompts)) as advance:
        answers = treat(runner, prompts, [neuron_edits(prompts, np.array(neurons), shift, "add")], advance)
        intact, steered = (
            _said(prompts, predicted, places, runner.network.tokenizer) for predicted in answers.predicted
        )

    before, after = (_takes_goal(catalog, variable, said, goal) for said in (intact, steered))
    pairs = prompts.problems
    results = table(chosen=goal, a=pairs.a, b=pairs.b, said=steered, followed_before=before, followed=after)
    what = [bag.name, neurons, run.identity, variable, chosen, sample, seed]
    experiment = identity_of({"steering": what})[:12]
    with catalog.session(write=True):
        # The run and the bag may have changed while the model ran.
        catalog.run(run)
        saved_bag(catalog, bag)
        write_experiment(
            catalog, experiment, {"steering_results": results}, bag=bag.name, run=run.run, variable=variable
        )
    return Rows(_summary(value, before[goal == value], after[goal == value]) for value in chosen)


def _summary(chosen: int, before: np.ndarray, after: np.ndarray) -> Row:
    low, high = wilson(int(after.sum()), len(after))
    shares = {"before": float(before.mean()), "followed": float(after.mean())}
    return {"chosen": chosen, "n": len(after), **shares, "low": low, "high": high}


def _takes_goal(catalog: Catalog, variable: str, said: list[str], goal: np.ndarray) -> np.ndarray:
    """Whether each answer is a number for which the variable has the goal's value."""
    numbers = np.array([int(text) if re.fullmatch(r"[0-9]{1,18}", text) else -1 for text in said])
    taken = numbers >= 0
    if taken.any():
        taken[numbers >= 0] = _evaluate(catalog, variable, numbers[taken]) == goal[taken]
    return taken


def _check_steerable(prompts: Prompts, places: set[int], truth: np.ndarray, variable: str) -> None:
    """Tokens at other places than the bag's are forced, so they must not settle the variable by themselves."""
    forced = np.full((len(prompts), prompts.places), -1)
    for place in set(range(prompts.places)) - places:
        forced[prompts.having(place), place] = prompts.answer(prompts.having(place), place)
    if Grouping.by(*forced.T).determines(truth):
        shown = ", ".join(map(str, sorted(places)))
        raise NeuroncatError(
            f"no token at the bag's places ({shown}) can change {variable}: pass another {option('variable')}"
        )


def _evaluate(catalog: Catalog, variable: str, results: np.ndarray) -> np.ndarray:
    distinct, inverse = np.unique(results, return_inverse=True)
    query = f"SELECT ({variable}\n) AS value FROM (SELECT result FROM {listed('result', distinct)}) ORDER BY result"
    try:
        values = catalog.arrays(query)["value"]
    except NeuroncatError as error:
        raise NeuroncatError(f"{variable!r} is not an expression of `result` alone: {error}") from error
    if values.dtype.kind not in "iub" or len(values) != len(distinct) or np.ma.is_masked(values):
        raise NeuroncatError(f"{variable!r} must give a whole number for each result; divide with //")
    return values.astype(np.int64)[inverse]


def _means(
    subject: Subject, neurons: list[Neuron], variable: str, chosen: list[int], seed: int, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    """The variable's values that have a mean for every neuron, and those means [values, neurons]."""
    catalog, run = subject.catalog, subject.run
    by_place = []
    for place in sorted({neuron.place for neuron in neurons}):
        of_place = [neuron for neuron in neurons if neuron.place == place]
        stack = catalog.grids(place, run, [neuron[1:] for neuron in of_place])
        fitting, activations = stack.problems.take(~stack.held_out), stack.values[:, ~stack.held_out].T
        truth = _evaluate(catalog, variable, fitting.result)
        if len(stack.values) < len(of_place):
            order = np.random.default_rng(seed).permutation(len(fitting))
            some = np.unique(
                np.concatenate(
                    [order[:MEANS_SAMPLE], *(order[truth[order] == value][:20] for value in chosen)]
                )
            )
            with subject.running() as runner:
                activations = (
                    read_neurons(runner, subject.prompts(fitting.take(some)), of_place, progress)
                    .cpu()
                    .numpy()
                )
            truth = truth[some]
        by_place.append({value: activations[truth == value].mean(0) for value in np.unique(truth).tolist()})
    values = sorted(set.intersection(*map(set, by_place)))
    return np.array(values), np.array(
        [np.concatenate([means[value] for means in by_place]) for value in values]
    )


def _said(prompts: Prompts, predicted: np.ndarray, places: set[int], tokenizer: object) -> list[str]:
    """Each answer with the model's own token at these places, and the forced one at the others."""
    said = np.full(len(prompts), "", dtype=object)
    for place in reversed(range(prompts.places)):
        having = prompts.having(place)
        ids = predicted[having, place] if place in places else prompts.answer(having, place)
        said[having] += np.array(token_texts(tokenizer, ids), dtype=object)
    return [text.strip(" ") for text in said]
