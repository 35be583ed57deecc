"""Ablating bags beside their controls."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from neuroncat.catalog.bags import Bag, designs, saved_bag
from neuroncat.catalog.bags.designs import Design, Mode
from neuroncat.catalog.store.paths import check_writable
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.store.runs import now
from neuroncat.catalog.writer import write_experiment
from neuroncat.ingest.arrow import table
from neuroncat.ingest.interventions.edits import knockout, treat
from neuroncat.ingest.interventions.subject import Subject
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.progress import CONSOLE, QUIET, Progress
from neuroncat.ingest.prompts.tokens import STOP, Prompts


def ablate(
    catalog: Catalog,
    bag: str | Bag,
    *,
    on: str | None = None,
    mode: Mode = "mean",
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
    Each of the `sizes` ablates the bag's first so many neurons.
    """
    check_writable(catalog.path)
    plan = designs.design(catalog, saved_bag(catalog, bag), on, mode, sizes, sample, seed, run)
    subject = Subject.of(catalog, plan.run, subject, model, device)
    progress.say(
        f"Matching prompts: {plan.matching}." + (" That is all of them." if plan.matches.all() else "")
    )
    trials = [
        (arm, size) for size in plan.sizes for arm, neurons in plan.arms.items() if len(neurons) >= size
    ]
    for arm, neurons in plan.arms.items():
        if len(neurons) < plan.sizes[-1]:
            progress.say(f"The {arm} control has only {len(neurons)} neurons, so larger sizes go without it.")
    means = plan.mean if plan.mode == "mean" else None
    with subject.running() as runner:
        sets = [np.array(plan.arms[arm][:size]) for arm, size in trials]
        correct, logit = knock_out(runner, subject.prompts(plan.problems), sets, means, progress)
    _store(catalog, plan, trials, correct, logit)
    return designs.results(catalog, plan.experiment)


def knock_out(
    runner: Runner,
    prompts: Prompts,
    sets: Sequence[np.ndarray],
    means: np.ndarray | None,
    progress: Progress = QUIET,
) -> tuple[np.ndarray, np.ndarray]:
    """Correctness and the right tokens' summed logit, [1 + sets, prompts]: intact, then without each set.

    A set is [neurons, (place, layer, neuron)]. They go to `means` [places, layers, neurons], or to zero.
    """
    with progress.step("Ablating", (1 + len(sets)) * len(prompts)) as advance:
        answers = treat(runner, prompts, (knockout(prompts, neurons, means) for neurons in sets), advance)
    return answers.correct(runner.network.tokenizer), np.nansum(answers.answer_logit[..., :STOP], axis=-1)


def _store(
    catalog: Catalog, plan: Design, trials: list[tuple[str, int]], correct: np.ndarray, logit: np.ndarray
) -> None:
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
    tables = {
        "ablations": [{"mode": plan.mode, "matching": plan.matching, "seed": plan.seed, "created": now()}],
        "ablation_neurons": [
            {"arm": arm, "priority": priority, **neuron._asdict(), "effect": float(plan.effect[neuron])}
            for arm, neurons in plan.arms.items()
            for priority, neuron in enumerate(neurons, start=1)
        ],
        "ablation_results": pa.concat_tables(results),
    }
    with catalog.session(write=True):
        # The run and the bag may have changed while the model ran.
        catalog.run(plan.run)
        saved_bag(catalog, plan.bag)
        write_experiment(catalog, plan.experiment, tables, bag=plan.bag.name, run=plan.run.run)
