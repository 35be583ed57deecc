"""The ways to make a bag. Each returns one that is not yet saved."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from neuroncat.catalog.bags import Bag, Neuron, Pair, recipe_of
from neuroncat.catalog.errors import NeuroncatError, check_count
from neuroncat.catalog.heuristics.labels import Label
from neuroncat.catalog.store.literals import listed
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.store.weights import answer_columns, weights_on_answers
from neuroncat.catalog.tasks.arithmetic import Problems, parse_problem

DEFAULT_LIMIT = 50
# A condition on labels, given the heuristics that hold on a prompt.
ACTIVE = "(heuristic IN (SELECT unnest($holding::VARCHAR[]))) = active_inside"


def where(
    catalog: Catalog, condition: str, run: RunName = None, place: int | None = None, limit: int | None = None
) -> Bag:
    """The neurons with a label that meets a SQL condition on `neuron_labels`, largest effect first.

    Echoes count only if the condition names `is_echo`.
    """
    run = catalog.run(run)
    catalog.check_condition(condition, "neuron_labels", "family = 'modulo'")
    neurons = _labelled(catalog, run, place, limit, f"({condition}\n)", echoes="is_echo" in condition.lower())
    return Bag(run, neurons, recipe_of(f"where {condition}", place, limit))


def for_prompt(
    catalog: Catalog, text: str, run: RunName = None, place: int | None = None, limit: int | None = None
) -> Bag:
    """The neurons that a label calls active on one prompt, largest effect first."""
    problem = parse_problem(text)
    run, limit = catalog.run(run, problem.operator.name), DEFAULT_LIMIT if limit is None else limit
    found = catalog.sql(
        "FROM prompts WHERE run = $run AND a = $a AND b = $b",
        run=run.run,
        a=int(problem.a[0]),
        b=int(problem.b[0]),
    )
    if not found:
        raise NeuroncatError(
            f"{text.strip()!r} is outside run {run.run}, whose operands are {run.operand_lo}-{run.operand_hi}"
        )
    condition = f"place < {len(found[0]['answer_ids'])} AND {ACTIVE}"
    shown = f"{problem.a[0]} {problem.operator.symbol} {problem.b[0]}"
    neurons = _labelled(catalog, run, place, limit, condition, holding=catalog.holding(run, problem))
    return Bag(run, neurons, recipe_of(f"prompt {shown}", place, limit), shown, _pairs(problem))


def for_prompts(
    catalog: Catalog, condition: str, run: RunName = None, place: int | None = None, limit: int | None = None
) -> Bag:
    """The labelled top neurons whose swing on some prompts most raises those prompts' answers.

    A neuron's score is the mean, over the fitting prompts that meet the condition, of
    (activation - its mean) * (weight on the right token - mean weight on answer tokens) / norm scale.
    """
    place, limit = place or 0, DEFAULT_LIMIT if limit is None else limit
    check_count(limit, "--limit")
    with catalog.session():
        run = catalog.run(run)
        everything, target = catalog.problems(run)[0], catalog.matching(condition, run)
        problems, held_out = catalog.problems(run, place)
        chosen = problems.among(_pairs(everything.take(target)))
        if not (chosen & ~held_out).any():
            raise NeuroncatError(f"no fitting prompt with a place {place} meets {condition!r}")
        if chosen.all():
            raise NeuroncatError(
                f"every prompt with a place {place} meets {condition!r}, so no neuron swings on them"
            )
        scores = _swing_scores(catalog, run, place, chosen & ~held_out)
        labelled = _labelled(catalog, run, place, None, "is_top")
        best = list(islice((neuron for neuron in scores if neuron in labelled), limit))
        fits = catalog.fits(run, best)

    def typical(label: Label) -> bool:
        active = label.active(problems)
        return active[chosen].mean() > active[~chosen].mean() + 0.1

    neurons = {
        neuron: tuple(label.rule.sql for label in [*filter(typical, fit.real)] or fit.real[:1])
        for neuron, fit in zip(best, fits, strict=True)
    }
    return Bag(
        run, neurons, recipe_of(f"for {condition}", place, limit), condition, _pairs(everything.take(target))
    )


def of_neurons(
    catalog: Catalog,
    neurons: Iterable[tuple[int, int, int]],
    run: RunName = None,
    recipe: str = "a list of neurons",
) -> Bag:
    """These (place, layer, neuron), in the order given, each with its primary label."""
    run, neurons = catalog.run(run), list(neurons)
    among = f"SELECT place, layer, neuron FROM {listed('place, layer, neuron', neurons)}"
    bag = Bag(run, {Neuron(*map(int, neuron)): () for neuron in neurons}, recipe)
    bag.check_fits(run)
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
    recipe = f"{operation} of " + " and ".join(f"{bag.name} ({bag.recipe})" for bag in bags)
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


def _swing_scores(catalog: Catalog, run: Run, place: int, chosen: np.ndarray) -> list[Neuron]:
    """The top neurons whose score is positive, highest first."""
    query = "SELECT norm_scale FROM predictions WHERE run = $run AND place = $place ORDER BY a, b"
    scale = catalog.arrays(query, run=run.run, place=place)["norm_scale"]
    columns, means = answer_columns(catalog, run, place), catalog.neuron_values(run, "fitting_mean", place)
    scores: dict[Neuron, float] = {}
    for stack in catalog.grid_stacks(place, run, cells=2**25, prompts=chosen):
        weights = weights_on_answers(catalog, run, stack.layer, stack.neuron)
        lead = (weights - weights.mean(1, keepdims=True))[:, columns[chosen]]
        swing = stack.values - means[stack.layer, stack.neuron, None]
        own = (swing * lead / scale[chosen]).mean(1)
        scores |= {
            Neuron(place, int(stack.layer[at]), int(stack.neuron[at])): own[at]
            for at in np.flatnonzero(own > 0)
        }
    return sorted(scores, key=lambda neuron: -scores[neuron])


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
        check_count(limit, "--limit")
    rows = catalog.sql(
        f"""
        WITH neuron_labels AS (
            FROM main.neuron_labels WHERE run = $run AND place = coalesce($place, place) AND ($echoes OR NOT is_echo)
        ),
        chosen AS MATERIALIZED (SELECT place, layer, neuron, heuristic, turn, effect FROM neuron_labels WHERE {condition}),
        kept AS (SELECT DISTINCT effect, place, layer, neuron FROM chosen ORDER BY 1 DESC, 2, 3, 4 LIMIT $limit)
        SELECT place, layer, neuron, list(heuristic ORDER BY turn) AS heuristics FROM chosen SEMI JOIN kept
        USING (place, layer, neuron) GROUP BY place, layer, neuron ORDER BY max(effect) DESC, place, layer, neuron
        """,
        run=run.run,
        place=place,
        limit=limit,
        echoes=echoes,
        **parameters,
    )
    return {Neuron(row["place"], row["layer"], row["neuron"]): tuple(row["heuristics"]) for row in rows}


def _pairs(problems: Problems) -> frozenset[Pair]:
    return frozenset(zip(problems.a.tolist(), problems.b.tolist(), strict=True))
