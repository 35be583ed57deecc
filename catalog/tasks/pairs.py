"""Pairs files: any task, as prompts and counterfactuals with their answers."""

import logging
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store.runs import identity_of
from neuroncat.catalog.store.spreadsheets import SheetRow, read_sheet

COLUMNS = ("prompt", "counterfactual", "answer", "counterfactual_answer")
RESERVED = ("rest", "all", "mixed")  # results use these beside the names of token groups
ROW_NUMBERS = r"id|index|row|#|level_0|unnamed:_0[.\d]*"  # an operand may match one by chance
AS_FLOAT = r"(-?\d+)[.,]00?"  # a whole number, as pandas or a spreadsheet may write it
MAX_GROUPS = 20
Span = tuple[int, int]


@dataclass(frozen=True)
class TextPair:
    where: str
    prompt: str
    counterfactual: str
    answer: str
    counterfactual_answer: str
    spans: dict[str, Span]  # characters of the prompt, for the groups that this row names


@dataclass(frozen=True)
class PairsFile:
    name: str
    groups: list[str]
    ignored: list[str]  # further columns that name no span, such as remarks
    pairs: list[TextPair]

    @classmethod
    def read(cls, path: str | Path) -> Self:
        path = Path(path).expanduser()
        rows = read_sheet(path, COLUMNS)
        further = [name for name in rows[0].cells if name not in COLUMNS] if rows else []
        filled = {name: [row for row in rows if row.cells[name].strip()] for name in further}
        groups = [name for name in further if _names_spans(name, filled[name])]
        ignored = [name for name in further if filled[name] and name not in groups]
        spaced = [row for row in rows if row.cells["counterfactual"][:1] == " " != row.cells["prompt"][:1]]
        if 2 * len(spaced) > len(rows) and not rows[0].exact:
            raise NeuroncatError(
                f"{path} has a space after each separator, and spaces in a cell count: remove them"
            )
        _check_not_reworded([row for row in rows if not row.exact])
        if taken := [name for name in groups if name in RESERVED]:
            raise NeuroncatError(f"{path}: a token group cannot be named {taken[0]!r}; rename the column")
        if len(groups) > MAX_GROUPS:
            raise NeuroncatError(f"{path} names {len(groups)} token groups; the limit is {MAX_GROUPS}")
        distinct = {tuple(row.cells[name] for name in COLUMNS): _pair(row, groups) for row in rows}
        made = cls(path.name, groups, ignored, list(distinct.values()))
        if len(set(made._families())) < 2:
            raise NeuroncatError(f"{path} needs at least two unrelated pairs: one to choose on, one to judge")
        return made

    @property
    def hash(self) -> str:
        cells = [[*(getattr(pair, name) for name in COLUMNS), pair.spans] for pair in self.pairs]
        return identity_of({"pairs": cells})[:12]

    def halves(self, seed: int) -> tuple[list[TextPair], list[TextPair]]:
        """Fitting and held-out pairs, shuffled. Rows with one prompt, and mirror images, stay together."""
        families, order = self._families(), np.random.default_rng(seed).permutation(len(self.pairs)).tolist()
        turn = {family: at for at, family in enumerate(dict.fromkeys(families[index] for index in order))}
        fitting, held_out = (
            [self.pairs[i] for i in order if turn[families[i]] % 2 == half] for half in (0, 1)
        )
        # Where a prompt has many counterfactuals, its mirror images cannot all be on its side.
        mirrors = {(pair.counterfactual, pair.prompt) for pair in fitting}
        if held_out := [pair for pair in held_out if (pair.prompt, pair.counterfactual) not in mirrors]:
            return fitting, held_out
        raise NeuroncatError(
            f"every held-out pair of {self.name} mirrors a fitting one: give each prompt one counterfactual"
        )

    def _families(self) -> list[str]:
        links = {(pair.prompt, pair.counterfactual) for pair in self.pairs}
        mirror = {
            prompt: other for prompt, other in sorted(links) if other < prompt and (other, prompt) in links
        }
        return [mirror.get(pair.prompt, pair.prompt) for pair in self.pairs]


def _names_spans(column: str, rows: list[SheetRow]) -> bool:
    """Whether a further column, of which these rows are filled, is a token group."""
    if re.fullmatch(ROW_NUMBERS, column):
        return False
    cells = [(_span_text(row, column), row.cells["prompt"]) for row in rows]
    texts = [text for text, _ in cells]
    is_flag = set(texts) <= {"0", "1"}
    if is_flag or texts in ([str(first + at) for at in range(len(texts))] for first in (0, 1)):
        # A flag or a count is found in most prompts by chance: inside a number, or in an example.
        words = [re.findall(r"\d+", prompt) for _, prompt in cells]
        everywhere = is_flag and all({"0", "1"} <= set(found) for found in words)
        return not everywhere and all(text in found for text, found in zip(texts, words, strict=True))
    return any(text in prompt for text, prompt in cells)


def _span_text(row: SheetRow, column: str) -> str:
    text = row.cells[column].strip()
    return whole[1] if text not in row.cells["prompt"] and (whole := re.fullmatch(AS_FLOAT, text)) else text


def _check_not_reworded(rows: list[SheetRow]) -> None:
    """A model would be given these texts as they stand, which is seldom what was meant."""
    otherwise = "If you mean it as it stands, save the pairs as JSON"
    for row in rows:
        if escaped := [name for name in COLUMNS if "\\n" in row.cells[name]]:
            raise NeuroncatError(
                f"{row.where}: the {escaped[0]} holds \\n. Put a real line break in the cell, in quotes. {otherwise}"
            )
    if odd := [row for row in rows if any("\u00a0" in row.cells[name] for name in COLUMNS)]:
        logging.getLogger("neuroncat").warning(
            "%s has a no-break space, which is not the usual token.", odd[0].where
        )
    if rows and not any(re.search(r"\d[.,]\d", row.cells["prompt"]) for row in rows):
        for name in COLUMNS[2:]:
            if all(re.fullmatch(AS_FLOAT, row.cells[name].strip()) for row in rows):
                raise NeuroncatError(
                    f"{rows[0].where}: every {name} has empty decimals, as in {rows[0].cells[name]!r}."
                    f" Save whole numbers without them. {otherwise}"
                )


def _pair(row: SheetRow, groups: list[str]) -> TextPair:
    prompt, counterfactual, answer, other = (row.cells[name] for name in COLUMNS)
    if empty := [name for name in COLUMNS if not row.cells[name].strip()]:
        raise NeuroncatError(f"{row.where}: the {empty[0]} is empty")
    if prompt == counterfactual or answer == other:
        raise NeuroncatError(f"{row.where}: the counterfactual needs another prompt and another answer")
    return TextPair(row.where, prompt, counterfactual, answer, other, _spans(row, groups))


def _spans(row: SheetRow, groups: list[str]) -> dict[str, Span]:
    """A cell names the last place where its text stands. Cells with one text take its last places in order."""
    texts = {name: text for name in groups if (text := _span_text(row, name))}
    left, spans = Counter(texts.values()), {}
    for name, text in texts.items():
        # Whole words come first, so that 3 is not found in 36.
        patterns = (rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z0-9])", re.escape(text))
        found = (
            [match.span() for match in re.finditer(pattern, row.cells["prompt"])] for pattern in patterns
        )
        places = next((places for places in found if len(places) >= left[text]), None)
        if places is None:
            raise NeuroncatError(
                f"{row.where}: the {name} {text!r} is not in the prompt"
                + (f" {left[text]} times" if left[text] > 1 else "")
                + ", and each further column must name a span of it"
            )
        spans[name] = places[-left[text]]
        left[text] -= 1
    return spans
