"""Labels for any matrix of activations over a task's prompts, by the same method and control as an ingest's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroncat.catalog.errors import NeuroncatError, check_seed
from neuroncat.catalog.heuristics.families import FAMILIES, Family, Rules
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.tasks.halves import check_halves, split
from neuroncat.catalog.tasks.task import Problems, Task
from neuroncat.ingest.labels import control
from neuroncat.ingest.labels.echoes import Written
from neuroncat.ingest.labels.fitting import FittedLabels, Fitter, place_groups, resolution_of
from neuroncat.ingest.labels.periods import sinusoids_of
from neuroncat.ingest.labels.regression import Moments
from neuroncat.ingest.labels.rules import Rulebook

LABEL_COLUMNS = (
    *("heuristic", "description", "polarity", "turn", "explained", "explained_together"),
    *("family", "coefficient", "baseline"),
)
PERIOD_COLUMNS = ("unit", "variable", "period", "phase", "explained")
UNITS_AT_ONCE = 2560


@dataclass(frozen=True)
class MatrixFit:
    labels: Rows  # by unit, then turn
    periods: Rows
    false_label_rate: float


def fit_labels(
    activations: Any,
    task: Task | Problems,
    rules: Rules | None = None,
    *,
    held_out: Any = None,
    written: Any = None,
    seed: int = 0,
) -> MatrixFit:
    """Label each column of an array or tensor [prompts, units]. Its rows are `task.problems()`, or the problems given.

    With `rules`, only those are tried. `held_out` marks prompts, in place of the task's own split. `written` holds the
    answer tokens that the model had already been fed, [prompts, tokens] with -1 for none; labels then say only what those
    do not. A tensor is fitted on its own device.
    """
    check_seed(seed)
    if not isinstance(task, Task | Problems):
        raise NeuroncatError(
            f"{task!r} is not a task: make one with `make_task`, or read one with `catalog.task`"
        )
    problems = task.problems() if isinstance(task, Task) else task
    grids, centre, unit = _standardised(_as_grids(activations, len(problems)))
    held = split(problems, seed) if held_out is None else np.asarray(held_out)
    check_halves(problems, held)
    tokens = np.zeros((len(problems), 0), dtype=np.int64) if written is None else np.asarray(written)
    if tokens.ndim != 2 or len(tokens) != len(problems) or tokens.dtype.kind != "i":
        raise NeuroncatError(f"written must be token ids of shape [{len(problems):,} prompts, tokens]")

    book = Rulebook(problems, FAMILIES if rules is None else [listed_family("own", rules)])
    fitter = matrix_fitter(book, np.arange(len(problems)), held, tokens, grids.device)
    false_label_rate = control.calibrate(fitter, grids, seed)
    waves, labels, periods = sinusoids_of(book, fitter.groups, problems), list[Row](), list[Row]()
    for first in range(0, grids.shape[1], UNITS_AT_ONCE):
        sums = fitter.groups.sums(grids[:, first : first + UNITS_AT_ONCE])
        if not sums.squares.isfinite().all():
            raise NeuroncatError("the activations hold NaN, infinite or huge values")
        moments = Moments(fitter.written, sums, resolution_of(grids.dtype))
        found = fitter.fit_moments(moments)
        for at, row in label_rows(book, found, moments.fitting_mean):
            own = first + at
            sizes = {
                "coefficient": row["coefficient"] * unit[own],
                "baseline": row["baseline"] * unit[own] + centre[own],
            }
            labels.append({"unit": own} | row | sizes)
        for variable, wave in waves.items():
            for at, figures in enumerate(wave.strongest(moments).T.tolist()):
                if not np.isnan(figures[0]):
                    periods.append(dict(zip(PERIOD_COLUMNS, (first + at, variable, *figures), strict=True)))
    periods.sort(key=lambda row: row["unit"])
    return MatrixFit(Rows(labels, ("unit", *LABEL_COLUMNS)), Rows(periods, PERIOD_COLUMNS), false_label_rate)


def listed_family(name: str, rules: Rules) -> Family:
    listed = list(rules)
    return Family(name, lambda _: listed, fine=True)


def matrix_fitter(
    book: Rulebook, having: np.ndarray, held_out: np.ndarray, written: np.ndarray, device: torch.device
) -> Fitter:
    """For whole grids over some of the book's problems, on which every family can be tried."""
    if (smaller := np.bincount(held_out[having], minlength=2).min()) < control.LEAST_PER_HALF:
        raise NeuroncatError(
            f"labels need {control.LEAST_PER_HALF} prompts in each half, and one has {smaller}"
        )
    groups = place_groups(book, having, held_out, written, True, device)
    fitter = Fitter(book, Written(groups), fine=True)
    if not fitter.screens:
        raise NeuroncatError(
            "each rule has too few prompts on one of its sides, or only echoes the tokens already written"
        )
    return fitter


def label_rows(book: Rulebook, labels: FittedLabels, fitting_mean: Tensor) -> Iterator[tuple[int, Row]]:
    """Each label but the echoes, with its neuron's index."""
    neuron, turn = at = ((labels.rule >= 0) & ~labels.is_echo).nonzero(as_tuple=True)
    baseline = fitting_mean - (labels.coefficient * labels.share * ~labels.is_echo).nansum(1)
    columns: Sequence[Tensor] = (
        *(neuron, labels.rule[at], labels.polarity[at], turn + 1, labels.alone[at]),
        *(labels.explained[neuron], labels.coefficient[at], baseline[neuron]),
    )
    for own, index, *figures, coefficient, constant in zip(*(each.tolist() for each in columns), strict=True):
        rule = book.rules[index]
        texts = rule.heuristic.sql, rule.heuristic.describe(book.problems.task)
        yield (
            own,
            dict(zip(LABEL_COLUMNS, (*texts, *figures, rule.family, coefficient, constant), strict=True)),
        )


def _as_grids(activations: Any, prompts: int) -> Tensor:
    try:
        grids = (
            activations.detach()
            if isinstance(activations, Tensor)
            else torch.tensor(np.ascontiguousarray(activations))
        )
    except (TypeError, ValueError):
        raise NeuroncatError("the activations must be an array or a tensor of numbers") from None
    grids = grids[:, None] if grids.ndim == 1 else grids
    if grids.ndim != 2 or len(grids) != prompts or not grids.numel() or grids.is_complex():
        raise NeuroncatError(
            f"the activations must be real numbers of shape [{prompts:,} prompts, units], not {list(grids.shape)}"
        )
    return grids if grids.is_floating_point() else grids.double()


def _standardised(grids: Tensor) -> tuple[Tensor, list[float], list[float]]:
    """The columns, with each one's centre and unit. Sums are in float32, whose range float64 can pass."""
    if grids.dtype != torch.float64:
        return grids, [0.0] * grids.shape[1], [1.0] * grids.shape[1]
    centre, spread = grids.mean(0), grids.std(0)
    unit = torch.where(spread > 1e-12 * centre.abs(), spread, torch.inf)  # any less is rounding
    return ((grids - centre) / unit).float(), centre.tolist(), unit.tolist()
