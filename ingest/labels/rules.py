"""Every rule that a run's neurons are tried on, as a row of 0s and 1s over one grouping's groups.

The groupings are worked out from the rules: rules of one shape need the same few groups, and a shape
that an existing grouping already resolves adds nothing. So a new family needs no code here.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np

from neuroncat.catalog.heuristics import Heuristic, Range, Term
from neuroncat.catalog.heuristics.families import FAMILIES, PLAIN_VARIABLES, Family
from neuroncat.catalog.tasks.arithmetic import Problems
from neuroncat.ingest.labels.groups import Grouping

MOST_VALUES = 600  # a variable with more is grouped by residues, digits and bins only
PERIOD_MODULI = (6, 7, 8, 9, 11, 13, 15, 10, 20, 100)


@dataclass(frozen=True, eq=False)
class Rule:
    heuristic: Heuristic
    family: str
    prompts: int


@dataclass(frozen=True, eq=False)
class Block:
    """Rules of one family over one grouping."""

    grouping: int
    variable: str
    fine: bool
    rules: np.ndarray  # indices into the rulebook
    shapes: np.ndarray  # [rules]: a number shared by the rules of one shape, which stand together
    masks: np.ndarray  # [rules, groups of the grouping]


class Rulebook:
    """The first `coarse` groupings are summed for every neuron; the rest only from stored grids."""

    def __init__(self, problems: Problems, families: Sequence[Family] = FAMILIES) -> None:
        self.problems = problems
        by_value = {variable: Grouping.by(problems[variable]) for variable in PLAIN_VARIABLES}
        self._by_value = [variable for variable, grouping in by_value.items() if len(grouping) <= MOST_VALUES]
        self.groupings = [by_value[variable] for variable in self._by_value]
        self.wave_groupings = {
            (variable, modulus): self._wave_grouping(variable, modulus)
            for variable in PLAIN_VARIABLES
            for modulus in sorted(PERIOD_MODULI, reverse=True)
        }
        candidates = list(self._candidates([family for family in families if not family.fine]))
        self.coarse = len(self.groupings)
        candidates += self._candidates([family for family in families if family.fine])
        self.rules: list[Rule] = []
        self.blocks: list[Block] = []
        self._keep_distinct(candidates)
        self.complexity = np.array([rule.heuristic.complexity for rule in self.rules], dtype=np.float32)

    def thirds(self, variable: str, values: np.ndarray) -> np.ndarray:
        """The two values that begin the second and the last third: of these values if the groups allow, else of all."""
        ordered = np.sort(values if variable in self._by_value else self.problems[variable])
        return ordered[[len(ordered) // 3, 2 * len(ordered) // 3]]

    def _wave_grouping(self, variable: str, modulus: int) -> int:
        if variable in self._by_value:
            return self._by_value.index(variable)
        values = self.problems[variable]
        third = np.searchsorted(self.thirds(variable, values), values, side="right")
        return self._resolving(Grouping.by(third, values % modulus))

    def rows(self, rules: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These rules' masks [rules, the groups of all groupings], and the grouping that each is over."""
        starts = np.cumsum([0, *map(len, self.groupings)])
        rows, groupings = np.zeros((len(rules), starts[-1]), dtype=bool), np.zeros(len(rules), dtype=np.int64)
        for block in self.blocks:
            inside = (rules >= block.rules[0]) & (rules <= block.rules[-1])
            span = slice(starts[block.grouping], starts[block.grouping + 1])
            rows[inside, span], groupings[inside] = (
                block.masks[rules[inside] - block.rules[0]],
                block.grouping,
            )
        return rows, groupings

    def _candidates(
        self, families: list[Family]
    ) -> Iterator[tuple[Family, int, list[Heuristic], np.ndarray]]:
        shapes: dict[tuple[Family, Hashable], list[Heuristic]] = defaultdict(list)
        for family in families:
            for heuristic in map(Heuristic.of, family.rules(self.problems)):
                shapes[family, tuple(term.shape for term in heuristic.terms)].append(heuristic)
        needs = {key: self._needed(heuristics) for key, heuristics in shapes.items()}
        homes = {key: self._resolving(needs[key]) for key in sorted(needs, key=lambda key: -len(needs[key]))}
        for key, heuristics in shapes.items():
            yield key[0], homes[key], heuristics, self._masks(heuristics, homes[key])

    def _needed(self, heuristics: list[Heuristic]) -> Grouping:
        columns = zip(*(heuristic.terms for heuristic in heuristics), strict=True)
        return Grouping.by(
            *(terms[0].cells(list(set(terms)), self.problems[terms[0].variable]) for terms in columns)
        )

    def _resolving(self, needed: Grouping) -> int:
        """The smallest grouping that tells apart all that this one does, adding it if there is none."""
        for index, grouping in sorted(enumerate(self.groupings), key=lambda pair: len(pair[1])):
            if len(grouping) >= len(needed) and grouping.determines(needed.codes):
                return index
        self.groupings.append(needed)
        return len(self.groupings) - 1

    def _masks(self, heuristics: list[Heuristic], grouping: int) -> np.ndarray:
        examples = self.problems.take(self.groupings[grouping].examples)

        @cache
        def holds(term: Term) -> np.ndarray:
            return term.holds(examples[term.variable])

        return np.array([reduce(np.logical_and, map(holds, heuristic.terms)) for heuristic in heuristics])

    def _keep_distinct(self, candidates: list[tuple[Family, int, list[Heuristic], np.ndarray]]) -> None:
        """Rules with equal or complementary masks are one rule: keep the smaller side, then the tightest wording.

        A mask is identified by the sum of a random 64-bit number for each of its prompts.
        """
        total = len(self.problems)
        tags = np.random.default_rng(0).integers(0, 2**64, total, dtype=np.uint64)
        best: dict[int, Rule] = {}
        home: dict[int, tuple[int, int]] = {}  # the first candidate with this mask: coarse, if any is
        for at, (family, grouping, heuristics, masks) in enumerate(candidates):
            codes = self.groupings[grouping].codes
            group_tags = np.zeros(masks.shape[1], dtype=np.uint64)
            np.add.at(group_tags, codes, tags)
            sums, sizes = masks @ group_tags, masks @ np.bincount(codes)
            keys = np.minimum(sums, tags.sum() - sums)
            for row, (key, size, heuristic) in enumerate(
                zip(keys.tolist(), sizes.tolist(), heuristics, strict=True)
            ):
                if not 0 < size < total:
                    continue
                rival = best.get(key)
                if rival is None or (size, *_looseness(heuristic)) < (
                    rival.prompts,
                    *_looseness(rival.heuristic),
                ):
                    best[key] = Rule(heuristic, family.name, size)
                home.setdefault(key, (at, row))

        members: dict[tuple[str, str, int, bool], list[tuple[int, Rule, np.ndarray]]] = defaultdict(list)
        for key, (at, row) in home.items():
            (family, grouping, heuristics, masks), rule = candidates[at], best[key]
            mask = (
                masks[row]
                if rule.heuristic is heuristics[row]
                else self._masks([rule.heuristic], grouping)[0]
            )
            members[rule.family, rule.heuristic.variable, grouping, family.fine].append((at, rule, mask))
        for (_, variable, grouping, fine), triples in members.items():
            shapes, rules, rows = zip(*triples, strict=True)
            indices = len(self.rules) + np.arange(len(rules))
            self.blocks.append(Block(grouping, variable, fine, indices, np.array(shapes), np.array(rows)))
            self.rules += rules


def _looseness(heuristic: Heuristic) -> tuple[int, int, int]:
    """Its terms, the width of its ranges, and its length. One term can narrow another, as the smaller operand
    does the larger, and then a wider range names values that no prompt of the rule has."""
    ranges = [term for term in heuristic.terms if isinstance(term, Range) and len(heuristic.terms) > 1]
    width = sum(term.hi - term.lo for term in ranges if term.lo is not None and term.hi is not None)
    return len(heuristic.terms), width, len(heuristic.sql)
