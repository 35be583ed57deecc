"""Setting the key heads to their mean where the answer is predicted: on the task, and on other tasks."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from neuroncat.catalog.studies.plans import Head
from neuroncat.ingest.studies.estimates import contrast
from neuroncat.ingest.studies.lab import Findings, Lab, head_names
from neuroncat.ingest.studies.patching import key_heads
from neuroncat.ingest.studies.tasks import Task, related_tasks, unrelated_text
from neuroncat.ingest.studies.trials import FALL, Scores, means, sites, swap

NOTABLE_FLOOR = 0.1


def head_knockout(lab: Lab) -> Findings:
    heads, task = chosen_heads(lab), Task.of("the task", lab.halves)
    sizes = range(1, len(heads) + 1)
    own = _knock_out(lab, task, heads, sizes)
    found = {("accuracy", task.name): own.correct, (FALL, task.name): own.falls}
    if text := unrelated_text(lab):
        found["accuracy", text.name] = _knock_out(lab, text, heads, sizes).correct
    rows = [
        contrast(measure, scores[[0, 2 * size - 1, 2 * size]], condition=name, size=size)
        for (measure, name), scores in found.items()
        for size in sizes
    ]
    return {"study_results": rows}


def transfer(lab: Lab) -> Findings:
    """The run's key heads, all at once, on a pairs file's task or on the built-in ones."""
    heads, rows = chosen_heads(lab), []
    for task in [Task.of(lab.sheet.name, lab.sheet_halves)] if lab.sheet else related_tasks(lab):
        correct = _knock_out(lab, task, heads, [len(heads)]).correct
        answers = Counter(
            tuple(ids[own]) for ids, own in zip(task.items.following, task.items.predicting, strict=True)
        )
        if (floor := max(answers.values()) / len(task.items)) > NOTABLE_FLOOR:
            lab.note(f"On {task.name}, always giving the commonest answer scores {floor:.2f}.")
        for cases, which in ({"all": np.ones(len(task.items), dtype=bool)} | task.cases).items():
            if which.any():
                rows.append(contrast("accuracy", correct[:, which], condition=task.name, cases=cases))
    return {"study_results": rows}


def chosen_heads(lab: Lab) -> Sequence[Head]:
    heads = lab.options.heads or key_heads(lab, lab.options.top)
    lab.note(f"The {'chosen' if lab.options.heads else 'key'} heads are {head_names(heads)}.")
    return heads


def _knock_out(lab: Lab, task: Task, heads: Sequence[Head], sizes: Sequence[int]) -> Scores:
    """For each size, the first so many heads and then as many random others. The means are the task's own."""
    fitting, items, at = task.fitting.unjudged(), task.items, task.items.predicting
    usual = means(lab.runner, fitting, fitting.predicting, items, at, sites(lab.network, "heads"))
    ranks = lab.random_ranks(len(items), apart_from=heads)
    arms = (chosen for size in sizes for chosen in (lab.head_mask(heads[:size]), ranks < size))
    return lab.treat(items, (swap(usual, at, chosen) for chosen in arms), 2 * len(sizes), task.name)
