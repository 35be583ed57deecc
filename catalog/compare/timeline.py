"""What training did: which neurons kept their job between two runs, and when each heuristic appears."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from neuroncat.catalog.compare.rule_masks import RuleMasks
from neuroncat.catalog.compare.same_rule import PrimaryLabels, PromptSample
from neuroncat.catalog.heuristics.families import FAMILIES
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.store.runs import Run

JOBS = ("kept", "changed", "lost", "unknown")
TIMELINE_HEURISTICS = 15
_LABELS = """
    WITH labelled AS (
        SELECT run, layer, neuron, ranked.effect, ranked.rank, ranked.is_top, heuristic, family, polarity, turn
        FROM stored_neurons AS ranked LEFT JOIN (FROM neuron_labels WHERE NOT is_echo) USING (run, place, layer, neuron)
        WHERE place = $place AND run IN ($first, $second)
    ), primaries AS (
        FROM labelled WHERE run = $first AND is_top AND turn = 1 AND rank <= coalesce($top, rank)
    ), swapped AS (
        SELECT layer, neuron, effect, heuristic, family, polarity
        FROM (FROM swapped_labels JOIN heuristics USING (run, heuristic) WHERE run = $first AND place = $place)
        JOIN (SELECT layer, neuron, effect FROM primaries) USING (layer, neuron)
    )
    SELECT layer, neuron, was.heuristic AS before, now.heuristic AS after,
        was.polarity AS polarity_before, now.polarity AS polarity_after,
        was.effect AS effect_before, now.effect AS effect_after, now.is_top, was.family
    FROM {was} AS was JOIN labelled AS now USING (layer, neuron) WHERE now.run = $second
    ORDER BY was.effect DESC, layer, neuron, now.turn
"""


def jobs(
    catalog: Catalog, runs: Sequence[Run], place: int, top: int | None, swapped: bool = False
) -> Iterator[Row]:
    """For each labelled top neuron of the first run: is its primary label among its labels in the second?

    With `swapped`, the primary label is the one that the first run's held-out half would have chosen.
    """
    sample = PromptSample.of(catalog, runs, place)
    query = _LABELS.format(was="swapped" if swapped else "primaries")
    found = catalog.sql(query, first=runs[0].run, second=runs[1].run, place=place, top=top)

    def masks(run: Run, column: str) -> tuple[RuleMasks, np.ndarray]:
        """Of the column's rules, and where each row's is among them. A row with none gets -1."""
        rules = catalog.heuristics(run, list({row[column] for row in found} - {None}))
        index = {text: at for at, text in enumerate(rules)}
        return sample.masks(list(rules.values())), np.array(
            [index.get(row[column], -1) for row in found], dtype=int
        )

    def keeps(row: Row) -> bool:
        return bool(row["sign"]) and row["sign"] == row["polarity_before"] * row["polarity_after"]

    (before, was), (after, now) = masks(runs[0], "before"), masks(runs[1], "after")
    signs = np.zeros(len(found), np.int8)
    signs[now >= 0] = before.signs(was[now >= 0], after, now[now >= 0])
    for row, sign, splits in zip(found, signs.tolist(), before.splits[was].tolist(), strict=True):
        row |= {"sign": sign, "splits": splits}
    tried_on_all = {family.name for family in FAMILIES if not family.fine}
    for (layer, neuron), group in groupby(found, key=lambda row: (row["layer"], row["neuron"])):
        labels = list(group)
        row = next(filter(keeps, labels), labels[0])
        could_keep = row["splits"] and (row["is_top"] or row["family"] in tried_on_all)
        job = "kept" if keeps(row) else "unknown" if not could_keep else "changed" if row["after"] else "lost"
        shown = {
            name: value for name, value in row.items() if name not in ("is_top", "family", "sign", "splits")
        }
        yield {"place": place, "layer": layer, "neuron": neuron, "job": job} | shown


def timeline(catalog: Catalog, runs: Sequence[Run], place: int, top: int | None) -> Iterator[Row]:
    """For the last run's main heuristics: how many top neurons follow each in every run, and the best fit.

    Many neurons have several near-equal rules, and a half's choice among them is luck. So a heuristic must be
    found by both halves of the last run, and is present in a run if either half finds it.
    """
    sample = PromptSample.of(catalog, runs, place)
    series = [PrimaryLabels.halves(catalog, run, place, sample, top) for run in runs]
    final, confirming = series[-1]
    confirmed = np.count_nonzero(final.masks.matches(confirming.masks), axis=1) > 0
    for rule in final.leading(TIMELINE_HEURISTICS, confirmed):
        fits = [_following(final.masks[[rule]], halves) for halves in series]
        present = [len(fit) > 0 for fit in fits]
        yield {
            "place": place,
            "heuristic": final.texts[rule],
            "appears": runs[present.index(True)].run,
            "stays_from": next(run.run for turn, run in enumerate(runs) if all(present[turn:])),
            "neurons": [len(fit) for fit in fits],
            "explained": [round(max(fit.values(), default=0.0), 2) for fit in fits],
        }


def _following(rule: RuleMasks, halves: list[PrimaryLabels]) -> dict[int, float]:
    """The neurons that follow the rule, and how well: by the fitting half's label, or else by the other's."""
    found: dict[int, float] = {}
    for half in reversed(halves):
        follows = rule.matches(half.masks)[0, half.rule] != 0
        found |= zip(half.neuron[follows].tolist(), half.explained[follows].tolist(), strict=True)
    return found
