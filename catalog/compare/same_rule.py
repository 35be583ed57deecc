"""Whether two runs' labels are the same rule: by the prompts that they cover, never by their text.

Both rules are tried on the prompts of both runs. So `a >= 50` matches `a BETWEEN 50 AND 99`, and
`result % 10 = 3` is the same rule under addition as under subtraction.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.heuristics import Heuristic
from neuroncat.catalog.heuristics.families import FAMILIES
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.tasks.task import Problems, Task

SAME_RULE = 0.9  # correlation over the prompts; its negative is the same rule in the other polarity
PROMPTS = 4_000
DRAWN_RULES = 4_000


@dataclass(frozen=True, eq=False)
class PromptSample:
    """The prompts on which rules are compared."""

    problems: list[Problems]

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

    def vectors(self, rules: Sequence[Heuristic]) -> np.ndarray:
        """[rules, prompts], whose products are correlations. A rule that splits none of the prompts is zero."""
        parts = [
            np.array([_mask(rule, some) for rule in rules]).reshape(-1, len(some)) for some in self.problems
        ]
        # Centred run by run, or all rules that merely tell the two operators apart would look alike.
        found = np.hstack([part - part.mean(1, keepdims=True, dtype=np.float32) for part in parts])
        return found / np.linalg.norm(found, axis=1, keepdims=True).clip(min=1e-9)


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
    vectors: np.ndarray  # [texts, prompts]

    @classmethod
    def of(
        cls,
        catalog: Catalog,
        run: Run,
        place: int,
        sample: PromptSample,
        top: int | None,
        swapped: bool = False,
    ) -> Self:
        table, effect = (
            ("swapped_labels", "held_out_effect")
            if swapped
            else ("(FROM stored_labels WHERE turn = 1)", "effect")
        )
        found = catalog.arrays(
            f"SELECT layer * $width + neuron AS neuron, heuristic, polarity, ranked.{effect} AS effect, labels.explained"
            f" FROM {table} AS labels JOIN stored_neurons AS ranked USING (run, place, layer, neuron)"
            " WHERE run = $run AND place = $place AND ranked.is_top AND ranked.rank <= coalesce($top, ranked.rank)"
            " AND (layer, neuron) IN (SELECT layer, neuron FROM stored_labels WHERE run = $run AND place = $place"
            " AND turn = 1 AND NOT is_echo) ORDER BY 1",
            run=run.run,
            place=place,
            width=run.neurons_per_layer,
            top=top,
        )
        texts, rule = np.unique(found["heuristic"].astype(str), return_inverse=True)
        rules = catalog.heuristics(run, texts.tolist())
        vectors = sample.vectors([rules[text] for text in texts])
        order = np.argsort(-np.bincount(rule, found["effect"], len(texts)), kind="stable")
        order = order[vectors[order].any(1)]  # the others say nothing about the prompts that the runs share
        index = np.full(len(texts), -1)
        index[order] = np.arange(len(order))
        kept = index[rule] >= 0
        columns = {name: found[name][kept] for name in ("neuron", "polarity", "effect", "explained")}
        return cls(
            run,
            catalog.task(run),
            rule=index[rule[kept]],
            texts=texts[order].tolist(),
            vectors=vectors[order],
            **columns,
        )

    @property
    def weights(self) -> np.ndarray:
        """[texts]: the effect of each rule's neurons."""
        return np.bincount(self.rule, self.effect, len(self.texts))

    def leading(self, count: int, among: np.ndarray | None = None) -> list[int]:
        """The rules with the most effect, passing over any that is the same as one before it."""
        chosen: list[int] = []
        for index in range(len(self.texts)) if among is None else np.flatnonzero(among).tolist():
            if len(chosen) < count and not alike(self.vectors[index], self.vectors[chosen]).any():
                chosen.append(index)
        return chosen


def _mask(rule: Heuristic, problems: Problems) -> np.ndarray:
    """A rule on another task's own variable holds nowhere."""
    try:
        return rule.mask(problems)
    except NeuroncatError:
        return np.zeros(len(problems), dtype=bool)


def alike(vectors: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[vectors, others]: the same rule, in either polarity."""
    return np.abs(vectors @ others.T) >= SAME_RULE


@lru_cache(maxsize=8)
def random_rules(task: Task) -> list[Heuristic]:
    """A shuffled sample of the rules that such a run's neurons were tried on."""
    grid = task.problems()
    rules = list(dict.fromkeys(rule for family in FAMILIES for rule in family.on(grid)))
    return [rules[index] for index in np.random.default_rng(0).permutation(len(rules))[:DRAWN_RULES]]
