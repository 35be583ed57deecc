"""Whether two runs' labels are the same rule: by the prompts that they cover, never by their text.

Both rules are tried on the prompts of both runs. So `a >= 50` matches `a BETWEEN 50 AND 99`, and
`result % 10 = 3` is the same rule under addition as under subtraction.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

import numpy as np

from neuroncat.catalog.compare.rule_masks import RuleMasks
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.heuristics import Heuristic, Term
from neuroncat.catalog.heuristics.families import FAMILIES
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.tasks.task import Problems, Task

PROMPTS = 4_000
DRAWN_RULES = 4_000
_HALVES = """
    WITH primaries AS (
        FROM stored_labels WHERE run = $run AND place = $place AND turn = 1 AND NOT is_echo AND is_top = true
        AND rank <= coalesce($top, rank)
    )
    SELECT false AS swapped, layer * $width + neuron AS neuron, heuristic, polarity, effect, explained FROM primaries
    UNION ALL
    SELECT true, layer * $width + neuron, heuristic, polarity, held_out_effect, labels.explained
    FROM swapped_labels AS labels JOIN stored_neurons USING (run, place, layer, neuron)
    SEMI JOIN primaries USING (layer, neuron) WHERE run = $run AND place = $place AND is_top
    ORDER BY swapped, neuron
"""


@dataclass(frozen=True, eq=False)
class PromptSample:
    """The prompts on which rules are compared."""

    problems: list[Problems]
    _masks: dict[Term, np.ndarray] = field(default_factory=dict, init=False, repr=False)  # rules share terms

    @classmethod
    def of(cls, catalog: Catalog, runs: Sequence[Run], place: int) -> Self:
        """A sample of each run's prompts that have the place, within the operands that all share, if any."""
        lo, hi = max(run.operand_lo for run in runs), min(run.operand_hi for run in runs)
        every = {catalog.task(run).identity: catalog.problems(run, place)[0] for run in runs}
        inside = [
            some.take((np.minimum(some.a, some.b) >= lo) & (np.maximum(some.a, some.b) <= hi))
            for some in every.values()
        ]
        parts = inside if all(map(len, inside)) else list(every.values())
        return cls(
            [
                some.take(np.random.default_rng(0).permutation(len(some))[: PROMPTS // len(parts)])
                for some in parts
            ]
        )

    def masks(self, rules: Sequence[Heuristic]) -> RuleMasks:
        masks = np.ones((len(rules), sum(map(len, self.problems))), dtype=bool)
        for mask, rule in zip(masks, rules, strict=True):
            for term in rule.terms:
                mask &= self._mask(term)
        return RuleMasks.of(masks, [len(some) for some in self.problems])

    def _mask(self, term: Term) -> np.ndarray:
        if (mask := self._masks.get(term)) is None:
            mask = self._masks[term] = np.concatenate([_holds(term, some) for some in self.problems])
        return mask


@dataclass(frozen=True, eq=False)
class PrimaryLabels:
    """The primary labels of a run's top neurons at one place, as one half of its prompts chose them.

    Neurons whose label only echoes the written tokens are left out: any model has those, even an untrained one.
    """

    run: Run
    task: Task
    neuron: np.ndarray  # [neurons]: layer * width + neuron
    rule: np.ndarray  # [neurons]: indices into `texts`
    polarity: np.ndarray
    effect: np.ndarray
    explained: np.ndarray
    texts: list[str]  # the most effect first
    masks: RuleMasks  # [texts]

    @classmethod
    def halves(
        cls, catalog: Catalog, run: Run, place: int, sample: PromptSample, top: int | None
    ) -> list["PrimaryLabels"]:
        """As the fitting half chose them, and as the held-out half would have."""
        found = catalog.arrays(_HALVES, run=run.run, place=place, width=run.neurons_per_layer, top=top)
        rules = catalog.heuristics(run, list(set(found["heuristic"])))
        texts, masks = sorted(rules), sample.masks([rules[text] for text in sorted(rules)])
        index = {text: at for at, text in enumerate(texts)}
        rule = np.array([index[text] for text in found["heuristic"]], dtype=int)

        def half(swapped: bool) -> "PrimaryLabels":
            # A rule that splits none of the prompts that the runs share says nothing.
            kept = (found["swapped"] == swapped) & masks.splits[rule]
            used, among_used = np.unique(rule[kept], return_inverse=True)
            order = np.argsort(-np.bincount(among_used, found["effect"][kept]), kind="stable")
            return cls(
                run,
                catalog.task(run),
                rule=np.argsort(order)[among_used],
                texts=[texts[at] for at in used[order]],
                masks=masks[used[order]],
                **{name: found[name][kept] for name in ("neuron", "polarity", "effect", "explained")},
            )

        return [half(False), half(True)]

    @property
    def weights(self) -> np.ndarray:
        """[texts]: the effect of each rule's neurons."""
        return np.bincount(self.rule, self.effect, len(self.texts))

    def leading(self, count: int, among: np.ndarray | None = None) -> list[int]:
        """The rules with the most effect, passing over any that is the same as one before it."""
        chosen: list[int] = []
        for index in range(len(self.texts)) if among is None else np.flatnonzero(among).tolist():
            if len(chosen) < count and not self.masks[[index]].matches(self.masks[chosen]).any():
                chosen.append(index)
        return chosen


def _holds(term: Term, problems: Problems) -> np.ndarray:
    """A term on another task's own variable holds nowhere."""
    try:
        return term.holds(problems[term.variable])
    except NeuroncatError:
        return np.zeros(len(problems), dtype=bool)


@lru_cache(maxsize=8)
def random_rules(task: Task) -> list[Heuristic]:
    """A shuffled sample of the rules that such a run's neurons were tried on."""
    grid = task.problems()
    rules = list(dict.fromkeys(rule for family in FAMILIES for rule in family.on(grid)))
    return [rules[index] for index in np.random.default_rng(0).permutation(len(rules))[:DRAWN_RULES]]
