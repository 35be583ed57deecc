"""The design of an ablation (its prompts and its controls), and its stored results. No model is needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, get_args

import numpy as np

from neuroncat.catalog.bags import Bag, Neuron, applied_run, matches
from neuroncat.catalog.bags.random_control import control_pool, same_layers
from neuroncat.catalog.errors import NeuroncatError, check_choice, check_count, check_seed, option
from neuroncat.catalog.intervals import wilson
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.store.runs import Run, identity_of
from neuroncat.catalog.tasks.task import Problems
from neuroncat.catalog.writer import result_name

Mode = Literal["mean", "zero", "clamp", "scale"]
ARMS = ("bag", "random", "like_effect")
SAMPLE = 100  # prompts that match, and as many that do not
FEWEST_OTHERS = 0.1  # of all prompts
SAME_JOB = 0.2  # a label whose prompts correlate this well, either way, with the matching ones is not an "other label"


@dataclass(frozen=True, eq=False)
class Design:
    bag: Bag
    run: Run
    mode: Mode
    matching: str
    seed: int
    sizes: list[int]
    arms: dict[str, list[Neuron]]  # a size takes the first so many
    problems: Problems
    matches: np.ndarray
    effect: np.ndarray  # [places, layers, neurons]
    values: np.ndarray  # likewise: what a neuron is set to or, under "scale", multiplied by

    @property
    def experiment(self) -> str:
        prompts = [self.problems.a.tolist(), self.problems.b.tolist(), self.matches.tolist()]
        values = [float(self.values[neuron]) for neuron in self.arms["bag"]]
        what = [self.run.identity, self.mode, values, self.sizes, self.arms, prompts]
        return result_name(identity_of({"ablation": what})[:12], self.bag.name)


def design(
    catalog: Catalog,
    bag: Bag,
    on: str | None = None,
    mode: Mode = "mean",
    sizes: int | Sequence[int] | None = None,
    sample: int = SAMPLE,
    seed: int = 0,
    run: RunName = None,
    value: float | None = None,
    fitting: bool = False,
) -> Design:
    """The prompts are held out. `fitting` takes the other half, on which to choose a size."""
    check_seed(seed)
    check_count(sample, option("sample"))
    check_choice(mode, get_args(Mode), option("mode"))
    if (mode in ("clamp", "scale")) != (value is not None) or not np.isfinite(value or 0):
        raise NeuroncatError(f"{option('value')} is a number for the modes clamp and scale, which need one")
    if not bag.neurons:
        raise NeuroncatError(f"bag {bag.name!r} is empty")
    sizes = sorted(set([sizes] if isinstance(sizes, int) else sizes or [len(bag)]))
    for size in sizes:
        check_count(size, f"a size for bag {bag.name!r}", most=len(bag))
    with catalog.session():
        run = applied_run(catalog, bag, run)
        problems, held_out = catalog.problems(run)
        usable = held_out != fitting
        words, matching = matching_prompts(catalog, bag, run, problems, on)
        # A prompt without any of the bag's places would be untouched, and only dilute the result.
        touched = catalog.matching(f"len(answer_ids) > {min(neuron.place for neuron in bag.neurons)}", run)
        if on is None and len(bag.target_pairs) == 1:  # a bag for one prompt is tested on it, in either half
            usable = usable | matching
        if not (matching & usable & touched).any():
            raise NeuroncatError(
                f"no {'training' if fitting else 'held-out'} prompt with the bag's places matches {words}:"
                f" choose some with {option('on')}"
            )
        random = np.random.default_rng(seed)
        order = random.permutation(len(problems))
        chosen = np.concatenate(
            [order[(side & usable & touched)[order]][:sample] for side in (matching, ~matching)]
        )
        effect, mean = (catalog.neuron_values(run, column) for column in ("effect", "fitting_mean"))
        members = list(bag.neurons)[: sizes[-1]]
        others = _otherwise_labelled(catalog, bag, run, problems, matching)
        catalog.check_kept(run, members)
        drawn = same_layers(members, bag.neurons, control_pool(catalog, run), random)
    arms = {
        "bag": members,
        # The list ends where a layer has no more neurons outside the bag.
        "random": list(takewhile(lambda neuron: neuron not in bag.neurons, drawn)),
        "like_effect": _like_effect(members, effect, others),
    }
    values = mean if mode == "mean" else np.full_like(mean, value or 0)
    return Design(
        bag, run, mode, words, seed, sizes, arms, problems.take(chosen), matching[chosen], effect, values
    )


def results(catalog: Catalog, experiment: str) -> Rows:
    """Accuracy before and after for each arm and size, with the 95% interval of the accuracy after."""
    rows = catalog.sql(
        """
        SELECT if(matches, 'matching', 'others') AS prompts, count(*) AS n, arm, size,
            (SELECT avg(effect) FROM ablation_neurons AS own
             WHERE experiment = $experiment AND own.arm = results.arm AND priority <= size) AS mean_effect,
            avg(correct_before::INT) AS before, avg(correct::INT) AS after, NULL AS low, NULL AS high,
            avg(logit_change) AS logit_change
        FROM ablation_results AS results WHERE experiment = $experiment
        GROUP BY matches, arm, size ORDER BY matches DESC, size, list_position($arms, arm)
        """,
        experiment=experiment,
        arms=list(ARMS),
    )
    for row in rows:
        row["low"], row["high"] = wilson(round(row["after"] * row["n"]), row["n"])
    return rows


def list_ablations(catalog: Catalog, bag: str, run: str | None = None) -> Rows:
    """A bag's ablations, the latest first."""
    return catalog.sql(
        "FROM ablations WHERE bag = $bag AND run = coalesce($run, run) ORDER BY created DESC",
        bag=bag,
        run=run,
    )


def matching_prompts(
    catalog: Catalog, bag: Bag, run: Run, problems: Problems, on: str | None = None
) -> tuple[str, np.ndarray]:
    """Which of a run's problems count as the bag's own, in words and as a mask."""
    if on is not None:
        return on, catalog.matching(on, run)
    if bag.target is None and not bag.heuristics:
        return "every prompt", np.ones(len(problems), dtype=bool)
    if bag.target is None:
        active = matches(catalog, bag, problems)
        if (active == 0).mean() >= FEWEST_OTHERS:
            return "any of the bag's labels is active", active > 0
        # Many rules together cover almost every prompt, which would leave nothing to set the matching ones against.
        least = min(int(np.median(active)) + 1, active.max())
        return f"at least {least} of the bag's labels are active", active >= least
    # The bag knows its prompts only as pairs of its own grid, and its words are never run.
    if catalog.task(run).identity != catalog.task(bag.run).identity:
        raise NeuroncatError(
            f"run {run.run} has other prompts than bag {bag.name!r} was made for: choose some with {option('on')}"
        )
    return bag.target, problems.among(bag.target_pairs)


def _otherwise_labelled(
    catalog: Catalog, bag: Bag, run: Run, problems: Problems, matching: np.ndarray
) -> np.ndarray:
    """[places, layers, neurons]: outside the bag, and labelled only with rules that are not the bag's job."""
    some = np.random.default_rng(0).permutation(len(problems))[:10_000]
    problems, centred = problems.take(some), (matching[some] - matching[some].mean()).astype(np.float32)
    excluded = set(bag.heuristics)
    for text, rule in catalog.heuristics(run).items() if centred.any() else ():
        mask = rule.mask(problems)
        if abs(mask @ centred) > SAME_JOB * np.sqrt(mask.sum() * (1 - mask.mean()) * (centred @ centred)):
            excluded.add(text)
    found = catalog.arrays(
        "SELECT place, layer, neuron FROM stored_labels WHERE run = $run AND NOT is_echo GROUP BY ALL"
        " HAVING NOT bool_or(heuristic IN (SELECT unnest($excluded::VARCHAR[])))",
        run=run.run,
        excluded=list(excluded),
    )
    others = np.zeros((run.places, *run.shape), dtype=bool)
    others[tuple(found.values())] = True
    others[tuple(np.array(list(bag.neurons)).T)] = False
    return others


def _like_effect(members: list[Neuron], effect: np.ndarray, allowed: np.ndarray) -> list[Neuron]:
    """For each member, the allowed neuron of its place that is nearest in effect, while there is one."""
    spare = np.where(allowed, effect, np.inf)
    drawn = []
    for member in members:
        layer, index = divmod(int(np.abs(spare[member.place] - effect[member]).argmin()), effect.shape[2])
        if spare[member.place, layer, index] == np.inf:
            break
        spare[member.place, layer, index] = np.inf
        drawn.append(Neuron(member.place, layer, index))
    return drawn
