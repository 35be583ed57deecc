"""Do the labels predict the damage? Knockouts by heuristic and by prompt."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from neuroncat.catalog.bags import Neuron
from neuroncat.catalog.bags.random_control import control_pool, same_layers
from neuroncat.ingest.interventions.edits import Treatment, knockout
from neuroncat.ingest.model.network import UnservedError
from neuroncat.ingest.prompts.tokens import Prompts
from neuroncat.ingest.studies.context import Context, Findings
from neuroncat.ingest.studies.estimates import arms_of, contrast
from neuroncat.ingest.studies.labelled import Labelled, neuron_column

HEURISTICS = 10
FEWEST_PROMPTS = 5
SIZES = (5, 10, 25, 50)  # neurons in each layer and place
CASES = ("matching", "others")


class Trial(NamedTuple):
    heuristic: str
    place: int
    neurons: np.ndarray  # [neurons, (place, layer, neuron)]
    sides: list[np.ndarray]  # for each of CASES, indices of problems


def by_heuristic(context: Context) -> Findings:
    """For the heuristics whose neurons have the most effect: prompts where they are active, against the others."""
    every = context.held_out_prompts(200 * context.options.sample)
    trials = _trials(context, every)
    sides = [side for trial in trials for side in trial.sides]
    prompts = every.take(np.concatenate(sides))
    spans = np.split(np.arange(len(prompts)), np.cumsum([len(side) for side in sides])[:-1])
    means, pool = _means(context), control_pool(context.subject.catalog, context.subject.run)
    treated: Treatment = []
    control: Treatment = []
    for turn, trial in enumerate(trials):
        which = np.concatenate(spans[2 * turn : 2 * turn + 2])
        neurons = sorted(Neuron(*neuron) for neuron in trial.neurons.tolist())
        others = same_layers(neurons, set(neurons), pool, context.random)
        treated += knockout(prompts, trial.neurons, means, which)
        control += knockout(prompts, np.array(others), means, which)
    correct = context.treat(prompts, [treated, control], 2).correct(context.tokenizer)

    rows = []
    for side, cases in enumerate(CASES):
        # Heuristics differ far more than prompts do, so they are the sample that the mean's interval is of.
        each = np.stack([correct[:, span].mean(1) for span in spans[side::2]], axis=1)
        pooled = contrast("accuracy", each, condition=f"mean of {len(trials)} heuristics", cases=cases)
        pooled |= {name: min(max(end, 0.0), 1.0) for name, end in pooled.items() if isinstance(end, float)}
        rows.append(pooled | {"prompts": sum(map(len, spans[side::2]))})
    for turn, span in enumerate(spans):
        trial = trials[turn // 2]
        about = {"condition": trial.heuristic, "place": trial.place, "size": len(trial.neurons)}
        rows.append(contrast("accuracy", correct[:, span], cases=CASES[turn % 2], **about))
    return {"study_results": rows}


def by_prompt(context: Context) -> Findings:
    """For each prompt, the neurons whose labels match it, the largest effects first."""
    labelled = Labelled.of(context)
    prompts = context.held_out_prompts(context.options.sample)
    matching, means = labelled.matching(prompts.problems), _means(context)
    cell = np.unique(labelled.neurons[:, :2], axis=0, return_inverse=True)[1]
    # Each neuron's turn among those of its place and layer that match as it does; and how many both sides have.
    turn, available = np.zeros((2, *matching.shape), dtype=np.int64)
    for members in (np.flatnonzero(cell == index) for index in range(cell.max() + 1)):
        hits, misses = matching[:, members].cumsum(1), (~matching[:, members]).cumsum(1)
        turn[:, members] = np.where(matching[:, members], hits, misses)
        available[:, members] = np.minimum(hits[:, -1:], misses[:, -1:])
    if not available.any():
        raise UnservedError(
            f"no layer has both matching and other labelled {context.subject.run.unit}s, so there is no control"
        )
    sizes = [size for at, size in enumerate(SIZES) if not at or SIZES[at - 1] < available.max()]
    context.note("A size is the most that a layer loses at each place; the control always loses as many.")

    def treatment(chosen: np.ndarray) -> Treatment:
        return [
            edit
            for prompt, mask in enumerate(chosen)
            for edit in knockout(prompts, labelled.neurons[mask], means, np.array([prompt]))
        ]

    arms = (side & (turn <= available.clip(max=size)) for size in sizes for side in (matching, ~matching))
    correct = context.treat(prompts, map(treatment, arms), 2 * len(sizes)).correct(context.tokenizer)
    rows = [contrast("accuracy", arms_of(correct, at), size=size) for at, size in enumerate(sizes)]
    return {"study_results": rows}


def _trials(context: Context, prompts: Prompts) -> list[Trial]:
    labelled, members = Labelled.of(context), defaultdict(list)
    for index, labels in enumerate(labelled.labels):
        for label in labels:
            members[label.side, int(labelled.neurons[index, 0])].append(index)
    trials = []
    for (label, place), indices in sorted(members.items(), key=lambda item: -labelled.effect[item[1]].sum()):
        active, has_place = label.active(prompts.problems), prompts.answer_lengths > place
        sides = [np.flatnonzero(side & has_place) for side in (active, ~active)]
        if min(map(len, sides)) >= FEWEST_PROMPTS:
            trials.append(
                Trial(
                    label.active_when,
                    place,
                    labelled.neurons[indices],
                    [side[: context.options.sample] for side in sides],
                )
            )
        if len(trials) == (context.options.top or HEURISTICS):
            break
    if not trials:
        raise UnservedError("no heuristic has enough held-out prompts both inside and outside it")
    return trials


def _means(context: Context) -> np.ndarray | None:
    return neuron_column(context, "fitting_mean") if context.options.mode == "mean" else None
