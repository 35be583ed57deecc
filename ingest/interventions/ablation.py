"""Ablating bags beside their controls, and finding how few of their neurons are enough."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from neuroncat.catalog.bags import Bag, Neuron, as_bag, designs, saved_bag
from neuroncat.catalog.bags.designs import Design, Mode
from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.catalog.rescue import save_result
from neuroncat.catalog.store.file import check_can_store
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.store.runs import now
from neuroncat.catalog.writer import Tables
from neuroncat.ingest.arrow import table
from neuroncat.ingest.interventions.edits import Operation, neuron_edits, treat
from neuroncat.ingest.interventions.subject import Subject
from neuroncat.ingest.progress import CONSOLE, QUIET, Progress
from neuroncat.ingest.prompts.tokens import STOP

SIZES_AT_ONCE = 6


def ablate(
    catalog: Catalog,
    bag: str | Bag,
    *,
    on: str | None = None,
    mode: Mode = "mean",
    value: float | None = None,
    sizes: int | Sequence[int] | None = None,
    sample: int = designs.SAMPLE,
    seed: int = 0,
    run: RunName = None,
    subject: Subject | None = None,
    model: str | Path | None = None,
    device: str | None = None,
    progress: Progress = CONSOLE,
) -> Rows:
    """Ablate a saved bag and its two controls on held-out prompts, store each prompt's result, and sum them up.

    `on` is a SQL condition for the prompts that count as matching. `sample` of those are taken, and as many others.
    Each of the `sizes` ablates the bag's first so many neurons. They go to their fitting means or to zero, or are
    clamped to `value`, or scaled by it.
    """
    check_can_store(catalog.path)
    plan = designs.design(catalog, saved_bag(catalog, bag), on, mode, sizes, sample, seed, run, value)
    subject = Subject.of(catalog, plan.run, subject, model, device)
    progress.say(f"Matching prompts: {plan.matching}.")
    if plan.matches.all():
        progress.say(
            "That is all of them, so there are no others to compare with, and the like_effect control may share"
            f" the bag's job. Choose fewer with {option('on')}."
        )
    trials = [
        (arm, size) for size in plan.sizes for arm, neurons in plan.arms.items() if len(neurons) >= size
    ]
    for arm, neurons in plan.arms.items():
        if len(neurons) < plan.sizes[-1]:
            progress.say(
                f"The {arm} control has only {len(neurons)} {plan.run.unit}s, so larger sizes go without it."
            )
    correct, logit = knock_out(subject, plan, [plan.arms[arm][:size] for arm, size in trials], progress)
    tables = _tables(plan, trials, correct, logit)
    return designs.results(catalog, save_result(catalog, plan.experiment, tables, plan.run, plan.bag))


def shrink(
    catalog: Catalog,
    bag: str | Bag,
    fall: float,
    *,
    on: str | None = None,
    sample: int = designs.SAMPLE,
    seed: int = 0,
    subject: Subject | None = None,
    model: str | Path | None = None,
    device: str | None = None,
    progress: Progress = CONSOLE,
) -> Bag:
    """The bag's fewest first neurons that, at their means, lose the share `fall` of the matching right answers.

    The size is chosen on fitting prompts, so `ablate` judges the new bag fairly. That bag is not yet saved.
    """
    if not 0 < fall <= 1:
        raise NeuroncatError(
            f"{option('fall')} is a share of the right answers, above 0 and at most 1, not {fall}"
        )
    bag = as_bag(catalog, bag)
    plan = designs.design(catalog, bag, on, sample=sample, seed=seed, fitting=True)
    plan = replace(plan, problems=plan.problems.take(plan.matches))
    subject, members = Subject.of(catalog, plan.run, subject, model, device), list(bag.neurons)
    too_few, enough = 0, len(bag) + 1
    while enough - too_few > 1:
        sizes = np.unique(np.geomspace(too_few + 1, enough - 1, SIZES_AT_ONCE).round().astype(int)).tolist()
        intact, *after = knock_out(subject, plan, [members[:size] for size in sizes], progress)[0].sum(1)
        if not intact:
            raise NeuroncatError(f"the model gets none of these prompts right: {plan.matching}")
        enough = next(
            (size for size, right in zip(sizes, after, strict=True) if right <= (1 - fall) * intact), enough
        )
        too_few = max([too_few, *(size for size in sizes if size < enough)])
    if enough > len(bag):
        raise NeuroncatError(
            f"the whole bag loses only {1 - after[-1] / intact:.0%} of the right answers: make a larger one"
        )
    return bag.narrowed(None, enough)


def knock_out(
    subject: Subject, plan: Design, sets: Sequence[Sequence[Neuron]], progress: Progress = QUIET
) -> tuple[np.ndarray, np.ndarray]:
    """Correctness and the right tokens' summed logit, [1 + sets, prompts]: intact, then with each set changed."""
    prompts = subject.prompts(plan.problems)
    operation: Operation = "scale" if plan.mode == "scale" else "set"
    treatments = (
        neuron_edits(prompts, neurons, plan.values[tuple(neurons.T)], operation)
        for neurons in map(np.array, sets)
    )
    with subject.running() as runner, progress.step("Ablating", (1 + len(sets)) * len(prompts)) as advance:
        answers = treat(runner, prompts, treatments, advance)
    return answers.correct(runner.network.tokenizer), np.nansum(answers.answer_logit[..., :STOP], axis=-1)


def _tables(plan: Design, trials: list[tuple[str, int]], correct: np.ndarray, logit: np.ndarray) -> Tables:
    count = len(plan.problems)
    results = [
        table(
            mode=[plan.mode] * count,
            arm=[arm] * count,
            size=size,
            a=plan.problems.a,
            b=plan.problems.b,
            matches=plan.matches,
            correct_before=correct[0],
            correct=correct[turn],
            logit_change=logit[turn] - logit[0],
        )
        for turn, (arm, size) in enumerate(trials, start=1)
    ]
    return {
        "ablations": [{"mode": plan.mode, "matching": plan.matching, "seed": plan.seed, "created": now()}],
        "ablation_neurons": [
            {"arm": arm, "priority": priority, **neuron._asdict(), "effect": float(plan.effect[neuron])}
            | {"value": float(plan.values[neuron])}
            for arm, neurons in plan.arms.items()
            for priority, neuron in enumerate(neurons, start=1)
        ],
        "ablation_results": pa.concat_tables(results),
    }
