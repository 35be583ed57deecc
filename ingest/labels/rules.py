"""Every rule that a run's neurons are tried on, as a row of 0s and 1s over one grouping's groups.

The groupings are worked out from the rules: rules of one shape need the same few groups, and a shape
that an existing grouping already resolves adds nothing. So a new family needs no code here.

The list is built in three steps: write out each family's rules with their masks, keep one of the rules
that split the prompts in the same way, and gather those into blocks that are fitted together.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import count
from typing import NamedTuple

import numpy as np

from neuroncat.catalog.heuristics import Heuristic, Range, Term
from neuroncat.catalog.heuristics.families import FAMILIES, Family
from neuroncat.catalog.heuristics.vocabulary import PLAIN_VARIABLES, wave_cycles
from neuroncat.catalog.tasks.task import Problems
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


class Candidate(NamedTuple):
    """A rule before its duplicates are removed."""

    rule: Rule
    fine: bool
    shape: int  # a number shared by the rules of one shape
    grouping: int
    mask: np.ndarray  # [groups of the grouping]
    split: int  # a hash shared by the rules with equal or complementary prompts


class Rulebook:
    """The first `coarse` groupings are summed for every neuron; the rest only from stored grids."""

    def __init__(
        self, problems: Problems, families: Sequence[Family] = FAMILIES, added: Sequence[Family] = ()
    ) -> None:
        """The `added` families bring only the rules that the others lack."""
        self.problems, sampled = problems, _sampled_variables(problems)
        by_value = {variable: Grouping.by(problems[variable]) for variable in PLAIN_VARIABLES}
        self._by_value = [
            variable
            for variable, grouping in by_value.items()
            if len(grouping) <= MOST_VALUES or variable in sampled
        ]
        self.groupings = [by_value[variable] for variable in self._by_value]
        self.sampled = [self._by_value.index(variable) for variable in sampled]
        self.wave_groupings = {
            (variable, modulus): self._wave_grouping(variable, modulus)
            for variable in PLAIN_VARIABLES
            for modulus in sorted(
                {*PERIOD_MODULI, *wave_cycles(problems.task, problems[variable])}, reverse=True
            )
        }
        shape_numbers = count()
        candidates = list(self._candidates([family for family in families if not family.fine], shape_numbers))
        self.coarse = len(self.groupings)
        candidates += self._candidates([family for family in families if family.fine], shape_numbers)
        known = {candidate.split for candidate in candidates}
        candidates += (
            each for each in self._candidates(list(added), shape_numbers) if each.split not in known
        )
        self.rules, self.blocks = _in_blocks(self._distinct(candidates))
        self.complexity = np.array([rule.heuristic.complexity for rule in self.rules], dtype=np.float32)

    def thirds(self, variable: str, values: np.ndarray) -> np.ndarray:
        """The two values that begin the second and the last third: of these values if the groups allow, else of all."""
        ordered = np.sort(values if variable in self._by_value else self.problems[variable])
        return ordered[[len(ordered) // 3, 2 * len(ordered) // 3]]

    def rows(self, rules: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These rules' masks [rules, the groups of all groupings], and the grouping that each is over."""
        starts = np.cumsum([0, *map(len, self.groupings)])
        rows, groupings = np.zeros((len(rules), starts[-1]), dtype=bool), np.zeros(len(rules), dtype=np.int64)
        for block in self.blocks:
            inside = (rules >= block.rules[0]) & (rules <= block.rules[-1])
            span = slice(starts[block.grouping], starts[block.grouping + 1])
            rows[inside, span] = block.masks[rules[inside] - block.rules[0]]
            groupings[inside] = block.grouping
        return rows, groupings

    def _wave_grouping(self, variable: str, modulus: int) -> int:
        if variable in self._by_value:
            return self._by_value.index(variable)
        values = self.problems[variable]
        third = np.searchsorted(self.thirds(variable, values), values, side="right")
        return self._resolving(Grouping.by(third, values % modulus))

    def _candidates(self, families: list[Family], shape_numbers: Iterator[int]) -> Iterator[Candidate]:
        """The families' rules that hold on some prompts and not on all. It adds the groupings that they need."""
        by_shape: dict[tuple[Family, Hashable], list[Heuristic]] = {}
        for family in families:
            own = defaultdict[Hashable, list[Heuristic]](list)
            for heuristic in family.on(self.problems):
                own[tuple([term.shape for term in heuristic.terms])].append(heuristic)
            by_shape |= {(family, shape): heuristics for shape, heuristics in own.items()}
        needed = {key: self._needed(heuristics) for key, heuristics in by_shape.items()}
        finest_first = sorted(
            needed, key=lambda key: -len(needed[key])
        )  # so that the coarser ones reuse them
        groupings = {key: self._resolving(needed[key]) for key in finest_first}
        for key, heuristics in by_shape.items():
            family, grouping, shape = key[0], groupings[key], next(shape_numbers)
            masks, codes = self._masks(heuristics, grouping), self.groupings[grouping].codes
            sizes, splits = (masks @ np.bincount(codes)).tolist(), _split_hashes(masks, codes).tolist()
            for heuristic, mask, size, split in zip(heuristics, masks, sizes, splits, strict=True):
                if 0 < size < len(codes):
                    yield Candidate(
                        Rule(heuristic, family.name, size), family.fine, shape, grouping, mask, split
                    )

    def _distinct(self, candidates: list[Candidate]) -> Iterator[Candidate]:
        """One rule for each way to split the prompts, in its plainest wording.

        It takes the grouping of the first rule with that split, which is coarse if any of them is.
        """
        by_split: dict[int, list[Candidate]] = defaultdict(list)
        for candidate in candidates:
            by_split[candidate.split].append(candidate)
        for first, *duplicates in by_split.values():
            best = min(first, *duplicates, key=_wordiness) if duplicates else first
            if best is first:
                yield first
            else:
                yield first._replace(
                    rule=best.rule, mask=self._masks([best.rule.heuristic], first.grouping)[0]
                )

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


def _sampled_variables(problems: Problems) -> list[str]:
    """Those that take a few sampled values. A result that is always one of the operands does too."""
    task = problems.task
    sampled = [name for name, axis in (("a", task.a), ("b", task.b)) if axis.sampled]
    copies = len(sampled) == 2 and ((problems.result == problems.a) | (problems.result == problems.b)).all()
    return sampled + ["result"] * bool(copies)


def _split_hashes(masks: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Give each prompt a random 64-bit number. A mask's hash is the sum on its side or on the other, whichever is less."""
    of_prompts = np.random.default_rng(0).integers(0, 2**64, len(codes), dtype=np.uint64)
    of_groups = np.zeros(masks.shape[1], dtype=np.uint64)
    np.add.at(of_groups, codes, of_prompts)
    inside = masks @ of_groups
    return np.minimum(inside, of_groups.sum() - inside)


def _wordiness(candidate: Candidate) -> tuple[bool, int, int, int, int]:
    """Least for the wording to keep: the task's own, then the side with fewer prompts, fewer terms, narrower ranges
    and shorter SQL.

    One term can narrow another, as the smaller operand does the larger, and then a wider range names values
    that no prompt of the rule has.
    """
    heuristic = candidate.rule.heuristic
    ranges = [term for term in heuristic.terms if isinstance(term, Range) and len(heuristic.terms) > 1]
    width = sum(term.hi - term.lo for term in ranges if term.lo is not None and term.hi is not None)
    generic = not all(term.in_task_vocabulary for term in heuristic.terms)
    return generic, candidate.rule.prompts, len(heuristic.terms), width, len(heuristic.sql)


def _in_blocks(candidates: Iterator[Candidate]) -> tuple[list[Rule], list[Block]]:
    """The rules, ordered so that each block's stand together, and the blocks."""
    by_block: dict[tuple[str, str, int, bool], list[Candidate]] = defaultdict(list)
    for each in candidates:
        by_block[each.rule.family, each.rule.heuristic.variable, each.grouping, each.fine].append(each)
    rules: list[Rule] = []
    blocks: list[Block] = []
    for (_, variable, grouping, fine), members in by_block.items():
        shapes, masks = np.array([each.shape for each in members]), np.array([each.mask for each in members])
        blocks.append(Block(grouping, variable, fine, len(rules) + np.arange(len(members)), shapes, masks))
        rules += (each.rule for each in members)
    return rules, blocks
