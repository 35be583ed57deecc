"""The labelling rule of Nikankin and others (2024), for those who must compare with it.

With k prompts matching a heuristic, its score is the share of the neuron's k strongest prompts that match,
and 0.6 passes. Operand heuristics rank prompts by activation (the k weakest count too); result heuristics
by activation times the neuron's weight on the right answer. Much of what passes is chance, so the same
rule always runs on shuffled activations as well, and none of it enters `neuron_labels`.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from neuroncat.catalog.heuristics import Digits, Heuristic, Range, Residues, Term
from neuroncat.catalog.heuristics.families import Family, multi_results
from neuroncat.catalog.heuristics.vocabulary import PLAIN_VARIABLES
from neuroncat.catalog.store.paths import check_writable
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.weights import answer_columns, weights_on_answers
from neuroncat.catalog.tasks.task import Problems
from neuroncat.catalog.writer import insert, remove

THRESHOLD = 0.6
MODULI = (2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 15)
LARGEST_RANGE = 1000  # the paper's results are single tokens, which end here


def paper_labels(catalog: Catalog, place: int = 0, run: RunName = None) -> Rows:
    """Label a place's top neurons, store that in `paper_labels`, and give each family's share beside chance."""
    check_writable(catalog.path)
    run = catalog.run(run)
    random, problems = np.random.default_rng(run.seed), catalog.problems(run, place)[0]
    scorers = [Scorer(problems, family, rules) for family, rules in paper_families(problems)]
    columns = answer_columns(catalog, run, place)
    rows: list[Row] = []
    neurons = 0
    for stack in catalog.grid_stacks(place, run, cells=2**22):
        weights = weights_on_answers(catalog, run, stack.layer, stack.neuron)
        neurons += len(stack.values)
        # Stored values come in 255 steps; a little noise breaks their ties fairly.
        values = (
            stack.values
            + random.random(stack.values.shape, np.float32) * 1e-4 * np.ptp(stack.values, axis=1)[:, None]
        )
        for shuffled, activations in ((False, values), (True, random.permuted(values, axis=1))):
            ranks = _ranks(activations)
            on_operands = [ranks, len(ranks) - 1 - ranks]
            on_result = [_ranks(activations * weights[:, columns])]
            for scorer in scorers:
                scores = np.max(
                    [*map(scorer.scores, on_result if scorer.variable == "result" else on_operands)], axis=0
                )
                rows += [
                    {
                        "layer": int(stack.layer[at]),
                        "neuron": int(stack.neuron[at]),
                        "shuffled": shuffled,
                        "family": scorer.family,
                        "variable": scorer.variable,
                        "heuristic": scorer.rules[scores[at].argmax()].sql,
                        "score": float(scores[at].max()),
                    }
                    for at in np.flatnonzero(scores.max(1) >= THRESHOLD)
                ]
    with catalog.session(write=True) as connection:
        remove(connection, "paper_labels", run=catalog.run(run).run, place=place)
        insert(connection, "paper_labels", rows, run=run.run, place=place)

    def shares(family: str, variable: str) -> Row:
        own = [
            row for row in rows if family == "any" or (row["family"], row["variable"]) == (family, variable)
        ]
        passed = [
            {(row["layer"], row["neuron"]) for row in own if row["shuffled"] == shuffled}
            for shuffled in (False, True)
        ]
        return {
            "family": family,
            "variable": variable,
            "labelled": len(passed[0]) / neurons,
            "labelled_when_shuffled": len(passed[1]) / neurons,
        }

    return Rows([*(shares(scorer.family, scorer.variable) for scorer in scorers), shares("any", "any")])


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
    """One family's rules on one variable."""

    def __init__(self, problems: Problems, family: str, rules: list[Heuristic]) -> None:
        self.family, self.rules, self.variable = family, rules, rules[0].variable
        self.prompts = [np.flatnonzero(rule.mask(problems)) for rule in rules]

    def scores(self, ranks: np.ndarray) -> np.ndarray:
        """[neurons, rules]"""
        return np.array([(ranks[own] < len(own)).sum(0, ranks.dtype) / len(own) for own in self.prompts]).T


def _ranks(values: np.ndarray) -> np.ndarray:
    """[prompts, neurons] from [neurons, prompts]: 0 is a neuron's strongest prompt."""
    ranks = np.empty(values.shape, np.min_scalar_type(values.shape[1]))
    np.put_along_axis(ranks, np.argsort(-values), np.arange(values.shape[1], dtype=ranks.dtype), axis=1)
    return ranks.T.copy()
