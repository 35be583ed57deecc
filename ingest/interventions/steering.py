"""Steering: give a bag's neurons their mean under a chosen value of some variable, and see if the answer follows."""

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from neuroncat.catalog.bags import Bag, Neuron, applied_run, saved_bag
from neuroncat.catalog.errors import NeuroncatError, check_choice, check_count, check_seed, option
from neuroncat.catalog.intervals import wilson
from neuroncat.catalog.places import place_names
from neuroncat.catalog.rescue import save_result
from neuroncat.catalog.store.file import check_can_store
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.runs import identity_of
from neuroncat.ingest.arrow import table
from neuroncat.ingest.interventions.activations import read_neurons
from neuroncat.ingest.interventions.edits import neuron_edits, treat
from neuroncat.ingest.interventions.steered_variable import SteeredVariable
from neuroncat.ingest.interventions.subject import Subject
from neuroncat.ingest.progress import CONSOLE, Progress
from neuroncat.ingest.prompts.tokens import Prompts, token_texts

SAMPLE = 100
MEANS_SAMPLE = 1000  # fitting prompts that are run for neurons without a stored grid


def steer(
    catalog: Catalog,
    bag: str | Bag,
    to: int | str | Sequence[int | str],
    variable: str | None = None,
    *,
    mode: Literal["clamp", "shift"] = "clamp",
    scale: float = 1.0,
    sample: int = SAMPLE,
    seed: int = 0,
    run: RunName = None,
    subject: Subject | None = None,
    model: str | Path | None = None,
    device: str | None = None,
    progress: Progress = CONSOLE,
) -> Rows:
    """For each chosen value of `variable`, a SQL expression of a, b and result: how often the answer follows it.

    "clamp" sets each neuron to its mean under the chosen value. "shift" adds the gap between that and its mean under
    the true value. `scale` multiplies the gap. Means come from the fitting half, and the prompts are held out.
    By default the variable is the result's units digit or, where answers are words, the result itself.
    """
    check_can_store(catalog.path)
    check_seed(seed)
    check_count(sample, option("sample"))
    check_choice(mode, ("clamp", "shift"), option("mode"))
    if not np.isfinite(scale) or not np.size(to):
        raise NeuroncatError(f"{option('scale')} takes a number, and {option('to')} a value")
    bag = saved_bag(catalog, bag)
    run = applied_run(catalog, bag, run)
    subject = Subject.of(catalog, run, subject, model, device)
    neurons, places = sorted(bag.neurons), sorted({neuron.place for neuron in bag.neurons})
    problems, held_out = catalog.problems(run, places[-1])
    every = subject.prompts(problems)
    if variable is None:
        units = "abs(result) % 10" if problems.task.has_negative_results else "result % 10"
        variable = "result" if problems.task.answers else units
    chosen = _codes(np.ravel(to).tolist(), problems.task.words(variable.strip()))
    steered = SteeredVariable(catalog, variable, every, places)
    if unseen := [value for value in chosen if value not in steered.truth[~held_out]]:
        raise NeuroncatError(f"no training prompt has {variable} = {unseen[0]}")
    if len(problems) < run.prompts:
        name = place_names(catalog, run)[places[-1]]
        progress.say(f"Only the {len(problems):,} prompts whose answer reaches the {name} are used.")
    values, means = _means(subject, neurons, steered, chosen, seed, progress)

    order = np.random.default_rng(seed).permutation(len(problems))
    order = order[held_out[order] & np.isin(steered.truth[order], values)]
    picks = [list(islice((at for at in order if steered.can_follow(at, value)), sample)) for value in chosen]
    if not all(picks):
        raise NeuroncatError(
            f"on no held-out prompt would that value of {variable} change a token at the bag's places"
        )
    picked, goal = np.concatenate(picks), np.repeat(chosen, [len(some) for some in picks])
    prompts, start = every.take(picked), means[np.searchsorted(values, steered.truth[picked])]
    gap = scale * (means[np.searchsorted(values, goal)] - start)
    edits = neuron_edits(
        prompts, np.array(neurons), *((start + gap, "set") if mode == "clamp" else (gap, "add"))
    )
    with subject.running() as runner, progress.step("Steering", 2 * len(prompts)) as advance:
        predicted = treat(runner, prompts, [edits], advance).predicted
        said = [_said(prompts, tokens, places, runner.network.tokenizer) for tokens in predicted]

    before, after = (steered.followed(picked, goal, *arm) for arm in zip(predicted, said, strict=True))
    pairs, how = prompts.problems, dict[str, Any](variable=variable, mode=mode, scale=scale)
    results = table(chosen=goal, a=pairs.a, b=pairs.b, said=said[1], followed_before=before, followed=after)
    experiment = identity_of({"steering": [neurons, run.identity, how, chosen, sample, seed]})[:12]
    save_result(catalog, experiment, {"steering_results": results}, run, bag, **how)
    return Rows(_summary(value, before[goal == value], after[goal == value]) for value in chosen)


def _codes(values: list[object], words: tuple[str, ...]) -> list[int]:
    """The distinct values, each given as a whole number or as one of the variable's words."""
    codes = {word.lower(): code for code, word in enumerate(words)}
    texts = [str(value).strip().lower() for value in values]
    if strange := [text for text in texts if text not in codes and not re.fullmatch(r"-?\d{1,18}", text)]:
        kinds = f"one of {', '.join(words)}" if words else "whole numbers with commas between them"
        raise NeuroncatError(f"{option('to')} takes {kinds}, not {strange[0]!r}")
    return list(dict.fromkeys(codes[text] if text in codes else int(text) for text in texts))


def _summary(chosen: int, before: np.ndarray, after: np.ndarray) -> Row:
    low, high = wilson(int(after.sum()), len(after))
    shares = {"before": float(before.mean()), "followed": float(after.mean())}
    return {"chosen": chosen, "n": len(after), **shares, "low": low, "high": high}


def _means(
    subject: Subject,
    neurons: list[Neuron],
    variable: SteeredVariable,
    chosen: list[int],
    seed: int,
    progress: Progress,
) -> tuple[np.ndarray, np.ndarray]:
    """The variable's values that have a mean for every neuron, and those means [values, neurons]."""
    catalog, run = subject.catalog, subject.run
    by_place = []
    for place in sorted({neuron.place for neuron in neurons}):
        of_place = [neuron for neuron in neurons if neuron.place == place]
        stack = catalog.grids(place, run, [neuron[1:] for neuron in of_place])
        fitting, activations = stack.problems.take(~stack.held_out), stack.values[:, ~stack.held_out].T
        truth = variable.of(fitting)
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


def _said(prompts: Prompts, predicted: np.ndarray, places: list[int], tokenizer: object) -> list[str]:
    """Each answer with the model's own token at these places, and the forced one at the others."""
    said = np.full(len(prompts), "", dtype=object)
    for place in reversed(range(prompts.places)):
        having = prompts.having(place)
        ids = predicted[having, place] if place in places else prompts.answer(having, place)
        said[having] += np.array(token_texts(tokenizer, ids), dtype=object)
    return [text.strip(" ") for text in said]
