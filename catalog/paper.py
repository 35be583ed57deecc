"""The labelling rule of Nikankin and others (2024), for those who must compare with it.

With k prompts matching a heuristic, its score is the share of the neuron's k strongest prompts that match,
and 0.6 passes. Operand heuristics rank prompts by activation (the k weakest count too); result heuristics
by activation times the neuron's weight on the right answer. Much of what passes is chance, so the same
rule always runs on shuffled activations as well, and none of it enters `neuron_labels`.
"""

import os
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, product
from typing import Any

import numpy as np

from neuroncat.catalog.heuristics import Digits, Heuristic, Range, Residues, Term
from neuroncat.catalog.heuristics.families import Family, multi_results
from neuroncat.catalog.heuristics.vocabulary import PLAIN_VARIABLES
from neuroncat.catalog.store.paths import check_writable
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.store.weights import answer_columns, weights_on_answers
from neuroncat.catalog.tasks.task import Problems
from neuroncat.catalog.writer import insert, remove

THRESHOLD = 0.6
MODULI = (2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 15)
LARGEST_RANGE = 1000  # the paper's results are single tokens, which end here
MOST_CELLS = 1000  # for rules that are counted in one pass
THREADS = 4


def paper_labels(catalog: Catalog, place: int = 0, run: RunName = None) -> Rows:
    """Label a place's top neurons, store that in `paper_labels`, and give each family's share beside chance."""
    check_writable(catalog.path)
    run = catalog.run(run)
    scorer = Scorer(catalog.problems(run, place)[0])
    rows: list[Row] = []
    neurons, pending = 0, iter(list[list[Row]]())
    with ThreadPoolExecutor(min(THREADS, os.cpu_count() or 1)) as pool:
        for batch in _batches(catalog, run, place):  # each is read and shuffled while the last is scored
            pending, last = pool.map(scorer.labels, *batch), pending
            rows += chain.from_iterable(last)
            neurons += len(batch[0])
        rows += chain.from_iterable(pending)
    with catalog.session(write=True) as connection:
        remove(connection, "paper_labels", run=catalog.run(run).run, place=place)
        insert(connection, "paper_labels", rows, run=run.run, place=place)

    def shares(family: str, variable: str) -> Row:
        of_family = [
            row for row in rows if family == "any" or (row["family"], row["variable"]) == (family, variable)
        ]
        passed = [
            {(row["layer"], row["neuron"]) for row in of_family if row["shuffled"] == shuffled}
            for shuffled in (False, True)
        ]
        return {
            "family": family,
            "variable": variable,
            "labelled": len(passed[0]) / neurons,
            "labelled_when_shuffled": len(passed[1]) / neurons,
        }

    each = (shares(family, rules[0].variable) for family, rules in scorer.families)
    return Rows([*each, shares("any", "any")])


def _batches(catalog: Catalog, run: Run, place: int) -> Iterator[tuple[Any, ...]]:
    """The arguments of `Scorer.labels`, for some neurons at a time."""
    random, columns = np.random.default_rng(run.seed), answer_columns(catalog, run, place)
    for stack in catalog.grid_stacks(place, run, cells=2**22):
        weights = weights_on_answers(catalog, run, stack.layer, stack.neuron).take(columns, axis=1)
        # Stored values come in 255 steps; a little noise breaks their ties fairly.
        values = (
            stack.values
            + random.random(stack.values.shape, np.float32) * 1e-4 * np.ptp(stack.values, axis=1)[:, None]
        )
        yield stack.layer, stack.neuron, values, [random.permutation(len(each)) for each in values], weights


def paper_families(problems: Problems) -> Iterator[tuple[str, list[Heuristic]]]:
    """Each family on each variable, without the rules that match no prompt or all of them."""

    def usable(family: str, rules: Iterator[Term | Heuristic]) -> Iterator[tuple[str, list[Heuristic]]]:
        worded = Family(family, lambda _: rules).on(problems)
        if kept := [rule for rule in worded if 0 < rule.mask(problems).sum() < len(problems)]:
            yield family, kept

    lengths = (2, 10, 100) if problems.task.name == "div" else (10, 30, 50, 100)
    patterns = [
        "".join(pattern) for pattern in product("_0123456789", repeat=3) if 0 < pattern.count("_") < 3
    ]
    for variable in PLAIN_VARIABLES:
        low = int(problems[variable].min()) // 10 * 10
        high = min(int(problems[variable].max()), low + LARGEST_RANGE)
        spans = (
            (start, length) for length in lengths for start in range(low, high + 1, max(length // 3, 10))
        )
        yield from usable("range", (Range(variable, start, start + length - 1) for start, length in spans))
        yield from usable(
            "modulo", (Residues(variable, modulus, (r,)) for modulus in MODULI for r in range(modulus))
        )
        yield from usable("digit_pattern", (Digits(variable, pattern) for pattern in patterns))
    yield from usable("identical_operands", iter([Range("a - b", 0, 0)]))
    yield from usable("multi_result", iter(multi_results.rules(problems)))


class Scorer:
    """Scores all of the paper's rules on one place's prompts."""

    def __init__(self, problems: Problems) -> None:
        self.families = list(paper_families(problems))
        rules = [rule for _, some in self.families for rule in some]
        self._ends = np.cumsum([len(some) for _, some in self.families]).tolist()
        self._tie_breaks = np.random.default_rng(0).permutation(len(problems))
        problems = problems.take(np.argsort(self._tie_breaks))  # as `_strongest` numbers them
        self._counters = [
            (
                np.array(group),
                rules[group[0]].variable == "result",
                HitCounter(problems, [rules[at] for at in group], cells),
            )
            for group, cells in _groups(problems, [rule.terms[0] for rule in rules])
        ]
        self._rule_count = len(rules)
        self._result_depth = max(
            (each.depth for _, on_result, each in self._counters if on_result), default=1
        )

    def scores(self, activations: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
        """For each family, the score of each rule. `weights` are the neuron's on each prompt's right answer."""
        plain = self._strongest(activations, len(activations))
        weighted = self._strongest(activations * weights, self._result_depth)
        scores = np.empty(self._rule_count)
        for members, on_result, counter in self._counters:
            scores[members] = (
                counter.shares(weighted)
                if on_result
                else np.maximum(counter.shares(plain), counter.shares(plain[::-1]))
            )
        return [scores[start:end] for start, end in zip([0, *self._ends], self._ends, strict=False)]

    def labels(
        self, layer: int, neuron: int, values: np.ndarray, shuffle: np.ndarray, weights: np.ndarray
    ) -> list[Row]:
        """One neuron's rows of `paper_labels`."""
        return [
            {
                "layer": int(layer),
                "neuron": int(neuron),
                "shuffled": shuffled,
                "family": family,
            }
            | {"variable": rules[best].variable, "heuristic": rules[best].sql, "score": float(scores[best])}
            for shuffled, activations in ((False, values), (True, values.take(shuffle)))
            for (family, rules), scores in zip(self.families, self.scores(activations, weights), strict=True)
            if scores[best := scores.argmax()] >= THRESHOLD
        ]

    def _strongest(self, values: np.ndarray, count: int) -> np.ndarray:
        """The prompts of the largest values, in order.

        Sorting is over twice as fast as `argsort`, and a float32 in a float64 leaves 29 bits to hold its prompt.
        """
        keys = np.negative(values, dtype=np.float32).astype(np.float64)
        bits = keys.view(np.int64)
        bits |= self._tie_breaks
        if count < len(keys):
            keys.partition(count)
        keys[:count].sort()
        return bits[:count] & (2**29 - 1)


def _groups(problems: Problems, terms: list[Term]) -> list[tuple[list[int], np.ndarray]]:
    """Terms on one variable that together split the prompts into few cells, each with every prompt's cell."""
    shapes: dict[Hashable, list[int]] = {}
    for at, term in enumerate(terms):
        shapes.setdefault(term.shape, []).append(at)
    groups: list[tuple[list[int], np.ndarray]] = []
    for members in shapes.values():
        first = terms[members[0]]
        cells = np.unique(
            first.cells([terms[at] for at in members], problems[first.variable]), return_inverse=True
        )[1]
        for at, (group, others) in enumerate(groups):
            if terms[group[0]].variable == first.variable:
                used, joint = np.unique(others * len(problems) + cells, return_inverse=True)
                if len(used) <= MOST_CELLS:
                    groups[at] = group + members, joint
                    break
        else:
            groups.append((members, cells))
    return groups


class HitCounter:
    """For rules that cannot tell two prompts of one cell apart, such as those with one value of a.

    A rule of k prompts needs the count of each of its cells among the k strongest. So the ranking is cut at
    every rule's k, and one pass over it counts the prompts by cell and stretch.
    """

    def __init__(self, problems: Problems, rules: list[Heuristic], cells: np.ndarray) -> None:
        _, examples, cells, counts = np.unique(
            cells, return_index=True, return_inverse=True, return_counts=True
        )
        some = problems.take(examples)
        holds = np.array([rule.mask(some) for rule in rules])  # [rules, cells]
        self._sizes = holds @ counts
        cuts, last_stretch = np.unique(self._sizes, return_inverse=True)
        # The bins are [cells, stretches], after an empty one from which the running total starts.
        self._bins, self._first_bin = 1 + len(examples) * len(cuts), cells * len(cuts)
        self.depth = int(cuts[-1])  # how much of a ranking it reads
        self._stretch = 1 + np.searchsorted(cuts, np.arange(self.depth), side="right")
        rule, cell = np.nonzero(holds)
        self._before, self._after = cell * len(cuts), cell * len(cuts) + 1 + last_stretch[rule]
        self._rule_starts = np.searchsorted(rule, np.arange(len(rules)))

    def shares(self, ranking: np.ndarray) -> np.ndarray:
        """[rules]: the share of each rule's prompts that are among as many first ones of the ranking."""
        bins = self._first_bin.take(ranking[: self.depth])
        bins += self._stretch
        total = np.bincount(bins, minlength=self._bins).cumsum()
        return (
            np.add.reduceat(total.take(self._after) - total.take(self._before), self._rule_starts)
            / self._sizes
        )
