"""The ways to make a bag. Each returns one that is not yet saved."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from neuroncat.catalog.bags import Bag, Neuron, recipe_of
from neuroncat.catalog.errors import NeuroncatError, check_count, option
from neuroncat.catalog.heuristics.labels import Label
from neuroncat.catalog.store.literals import listed
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.store.weights import (
    answer_columns,
    gradient_sample,
    sampled_gradients,
    weights_on_answers,
)
from neuroncat.catalog.tasks.asking import find_problem, outside
from neuroncat.catalog.tasks.task import Problems

DEFAULT_LIMIT = 50
FEWEST_GRADIENTS = 8
# A condition on labels, given the heuristics that hold on a prompt.
ACTIVE = "(heuristic IN (SELECT unnest($holding::VARCHAR[]))) = active_inside"


def where(
    catalog: Catalog, condition: str, run: RunName = None, place: int | None = None, limit: int | None = None
) -> Bag:
    """The neurons with a label that meets a SQL condition on `neuron_labels`, largest contribution first.

    Echoes count only if the condition names `is_echo`.
    """
    run = catalog.run(run)
    with catalog.using_condition(condition, "neuron_labels", condition):
        neurons = _labelled(
            catalog, run, place, limit, f"({condition}\n)", echoes="is_echo" in condition.lower()
        )
    return Bag(run, neurons, recipe_of(f"where {condition}{_among(catalog, run)}", place, limit))


def for_prompt(
    catalog: Catalog, text: str, run: RunName = None, place: int | None = None, limit: int | None = None
) -> Bag:
    """The neurons that a label calls active on one prompt, largest contribution first."""
    run, problem = find_problem(catalog, text, run)
    limit = DEFAULT_LIMIT if limit is None else limit
    found = catalog.sql(
        "FROM prompts WHERE run = $run AND a = $a AND b = $b", run=run.run, **problem.operands
    )
    if not found:
        raise outside(text, run, problem.task)
    condition = f"place < {len(found[0]['answer_ids'])} AND {ACTIVE}"
    [shown] = problem.questions()
    neurons = _labelled(catalog, run, place, limit, condition, holding=catalog.holding(run, problem))
    return Bag(
        run, neurons, recipe_of(f"prompt {shown}{_among(catalog, run)}", place, limit), shown, problem.pairs
    )


def for_prompts(
    catalog: Catalog, condition: str, run: RunName = None, place: int | None = None, limit: int | None = None
) -> Bag:
    """The labelled top neurons whose swing on some prompts most raises those prompts' lead.

    A neuron's score is the mean of gradient * (activation - its mean), over the fitting prompts that meet the
    condition and have a stored gradient. If too few do, the direct path to the logits stands in, and the recipe says so.
    """
    place, limit = place or 0, DEFAULT_LIMIT if limit is None else limit
    check_count(limit, option("limit"))
    with catalog.session():
        run = catalog.run(run)
        target = catalog.problems(run)[0].take(catalog.matching(condition, run)).pairs
        problems, held_out = catalog.problems(run, place)
        chosen = problems.among(target)
        if not (chosen & ~held_out).any():
            raise NeuroncatError(f"no training prompt whose answer has a place {place} meets {condition!r}")
        if chosen.all():
            raise NeuroncatError(
                f"every prompt whose answer has a place {place} meets {condition!r}, so no {run.unit} sets them apart"
            )
        scores, total = _swing_scores(catalog, run, place, problems, chosen & ~held_out)
        labelled = _labelled(catalog, run, place, None, "is_top = true")
        best = list(islice((neuron for neuron in scores if neuron in labelled), limit))
        fits = catalog.fits(run, best)

    def typical(label: Label) -> bool:
        active = label.active(problems)
        return active[chosen].mean() > active[~chosen].mean() + 0.1

    neurons = {
        neuron: tuple(label.rule.sql for label in [*filter(typical, fit.real)] or fit.real[:1])
        for neuron, fit in zip(best, fits, strict=True)
    }
    recipe = recipe_of(f"for {condition}{'' if total else ', by the direct path'}", place, limit)
    return Bag(run, neurons, recipe, condition, target)


def of_neurons(
    catalog: Catalog,
    neurons: Iterable[tuple[int, int, int]],
    run: RunName = None,
    recipe: str = "",
) -> Bag:
    """These (place, layer, neuron), in the order given, each with its primary label."""
    run, members = catalog.run(run), list(map(Neuron.of, neurons))
    among = f"SELECT place, layer, neuron FROM {listed('place, layer, neuron', members)}"
    bag = Bag(run, dict.fromkeys(members, ()), recipe or f"a list of {run.unit}s")
    bag.check_fits(run)
    catalog.check_kept(run, members)
    bag.neurons.update(
        _labelled(catalog, run, None, None, f"is_primary AND (place, layer, neuron) IN ({among})")
    )
    return bag


def combine(operation: str, bags: Sequence[Bag]) -> Bag:
    """The union, the intersection, or the first bag less the others. A union takes from each in turn."""
    if len(bags) < 2:
        raise NeuroncatError(f"a {operation} needs at least two bags")
    first, *others = bags
    if stranger := next((bag for bag in others if bag.run != first.run), None):
        raise NeuroncatError(f"bags {first.name!r} and {stranger.name!r} belong to different runs")
    if operation == "union":
        by_priority = sorted(
            ((at, neuron) for bag in bags for at, neuron in enumerate(bag.neurons)), key=lambda pair: pair[0]
        )
        kept = [neuron for _, neuron in by_priority]
    elif operation == "intersection":
        kept = [neuron for neuron in first.neurons if all(neuron in bag.neurons for bag in others)]
    elif operation == "difference":
        kept = [neuron for neuron in first.neurons if not any(neuron in bag.neurons for bag in others)]
    else:
        raise NeuroncatError(f"unknown operation {operation!r}: choose union, intersection or difference")
    neurons = {
        neuron: tuple(dict.fromkeys(text for bag in bags for text in bag.neurons.get(neuron, ())))
        for neuron in kept
    }
    recipe = f"{operation} of " + " and ".join(f"{bag.name} ({bag.recipe})".lstrip() for bag in bags)
    sources = [first] if operation == "difference" else bags
    if not all(bag.target for bag in sources):
        return Bag(first.run, neurons, recipe)
    target = " or ".join(dict.fromkeys(str(bag.target) for bag in sources))
    return Bag(first.run, neurons, recipe, target, frozenset().union(*(bag.target_pairs for bag in sources)))


def parse_neurons(text: str, place: int = 0) -> list[Neuron]:
    """Neurons as people write them: "31:12, 30:7" or "L31 N12, L30N7"."""
    one = r"L?(\d{1,9})\s*(?::|[ /_]?N)\s*(\d{1,9})"
    if not re.fullmatch(rf"[\s,;]*(?:{one}(?:[\s,;]+|$))+", text, re.IGNORECASE):
        raise NeuroncatError(f"{text!r} is not a list of neurons such as '31:12, 30:7' or 'L31 N12'")
    return [Neuron(place, int(layer), int(neuron)) for layer, neuron in re.findall(one, text, re.IGNORECASE)]


def parse_neuron(text: str, place: int = 0) -> Neuron:
    first, *others = parse_neurons(text, place)
    if others:
        raise NeuroncatError(f"give only one, such as 31:12 or L31 N12, not {text!r}")
    return first


def _swing_scores(
    catalog: Catalog, run: Run, place: int, problems: Problems, chosen: np.ndarray
) -> tuple[list[Neuron], bool]:
    """The top neurons whose score is positive, highest first; and whether it counts every path to the logits."""
    sampled, positions = gradient_sample(catalog, run, place, problems)
    if total := (chosen & sampled).sum() >= FEWEST_GRADIENTS:
        positions, chosen = positions[chosen[sampled]], chosen & sampled
    else:
        query = "SELECT norm_scale FROM predictions WHERE run = $run AND place = $place ORDER BY a, b"
        scale = catalog.arrays(query, run=run.run, place=place)["norm_scale"][chosen]
        columns = answer_columns(catalog, run, place)[chosen]
    means, scores = catalog.neuron_values(run, "fitting_mean", place), dict[Neuron, float]()
    for stack in catalog.grid_stacks(place, run, cells=2**25, prompts=chosen):
        if total:
            slopes = sampled_gradients(catalog, run, place, stack.layer, stack.neuron)[:, positions]
        else:
            weights = weights_on_answers(catalog, run, stack.layer, stack.neuron)
            slopes = (weights - weights.mean(1, keepdims=True))[:, columns] / scale
        raised = ((stack.values - means[stack.layer, stack.neuron, None]) * slopes).mean(1)
        for index in np.flatnonzero(raised > 0):
            scores[Neuron(place, int(stack.layer[index]), int(stack.neuron[index]))] = raised[index]
    return sorted(scores, key=lambda neuron: -scores[neuron]), bool(total)


def _labelled(
    catalog: Catalog,
    run: Run,
    place: int | None,
    limit: int | None,
    condition: str,
    echoes: bool = False,
    **parameters: object,
) -> dict[Neuron, tuple[str, ...]]:
    if place is not None:
        catalog.check_place(run, place)
    if limit is not None:
        check_count(limit, option("limit"))
    order = "carried DESC NULLS LAST, moved DESC, place, layer, neuron"  # a run of 0.2.0 has only effects
    rows = catalog.sql(
        f"""
        WITH neuron_labels AS (
            FROM main.neuron_labels WHERE run = $run AND place = coalesce($place, place) AND ($echoes OR NOT is_echo)
        ),
        chosen AS MATERIALIZED (
            SELECT place, layer, neuron, heuristic, turn, contribution, effect FROM neuron_labels WHERE {condition}
        ), kept AS (
            SELECT place, layer, neuron, sum(contribution) AS carried, effect AS moved FROM chosen GROUP BY ALL
            ORDER BY {order} LIMIT $limit
        )
        SELECT place, layer, neuron, list(heuristic ORDER BY turn) AS heuristics FROM chosen JOIN kept
        USING (place, layer, neuron) GROUP BY place, layer, neuron, carried, moved ORDER BY {order}
        """,
        run=run.run,
        place=place,
        limit=limit,
        echoes=echoes,
        **parameters,
    )
    return {Neuron(row["place"], row["layer"], row["neuron"]): tuple(row["heuristics"]) for row in rows}


def _among(catalog: Catalog, run: Run) -> str:
    return ", in an extract" if catalog.left_out(run) else ""
