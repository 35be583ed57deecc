"""Setting the key heads to their mean where the answer is predicted: on the task, and on other tasks."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from neuroncat.catalog.studies.plans import Head
from neuroncat.ingest.interventions.activations import mean_activations, sites
from neuroncat.ingest.interventions.edits import swap
from neuroncat.ingest.prompts.scoring import Answers
from neuroncat.ingest.studies.context import Context, Findings, head_names
from neuroncat.ingest.studies.datasets import Dataset, related_datasets, unrelated_text
from neuroncat.ingest.studies.estimates import FALL, arms_of, contrast
from neuroncat.ingest.studies.patching import key_heads

NOTABLE_FLOOR = 0.1


def head_knockout(context: Context) -> Findings:
    heads, task = chosen_heads(context), Dataset.of("the task", context.halves)
    sizes = range(1, len(heads) + 1)
    answers = _knock_out(context, task, heads, sizes)
    found = {("accuracy", task.name): answers.correct(context.tokenizer), (FALL, task.name): answers.falls}
    if text := unrelated_text(context):
        found["accuracy", text.name] = _knock_out(context, text, heads, sizes).correct(context.tokenizer)
    rows = [
        contrast(measure, arms_of(scores, size - 1), condition=name, size=size)
        for (measure, name), scores in found.items()
        for size in sizes
    ]
    return {"study_results": rows}


def transfer(context: Context) -> Findings:
    """The run's key heads, all at once, on a pairs file's task or on the built-in ones."""
    heads, rows = chosen_heads(context), []
    file = context.pairs_file
    for dataset in [Dataset.of(file.name, context.file_halves)] if file else related_datasets(context):
        correct = _knock_out(context, dataset, heads, [len(heads)]).correct(context.tokenizer)
        spelled = zip(dataset.prompts.following, dataset.prompts.predicting, strict=True)
        answers = Counter(tuple(ids[in_answer]) for ids, in_answer in spelled)
        if (floor := max(answers.values()) / len(dataset.prompts)) > NOTABLE_FLOOR:
            context.note(f"On {dataset.name}, always giving the commonest answer scores {floor:.2f}.")
        for cases, which in ({"all": np.ones(len(dataset.prompts), dtype=bool)} | dataset.cases).items():
            if which.any():
                rows.append(contrast("accuracy", correct[:, which], condition=dataset.name, cases=cases))
    return {"study_results": rows}


def chosen_heads(context: Context) -> Sequence[Head]:
    heads = context.options.heads or key_heads(context, context.options.top)
    context.note(f"The {'chosen' if context.options.heads else 'key'} heads are {head_names(heads)}.")
    return heads


def _knock_out(context: Context, dataset: Dataset, heads: Sequence[Head], sizes: Sequence[int]) -> Answers:
    """For each size, the first so many heads and then as many random others. The means are the task's own."""
    fitting, prompts, at = dataset.fitting, dataset.prompts, dataset.prompts.predicting
    every_layer = sites(context.network, "heads")
    usual = mean_activations(context.runner, fitting, fitting.predicting, prompts, at, every_layer)
    ranks = context.random_ranks(len(prompts), apart_from=heads)
    arms = (chosen for size in sizes for chosen in (context.head_mask(heads[:size]), ranks < size))
    return context.treat(prompts, (swap(usual, at, chosen) for chosen in arms), 2 * len(sizes), dataset.name)
