"""Figures with their 95% intervals, as the rows of a study."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from neuroncat.catalog.intervals import wilson
from neuroncat.catalog.store.rows import Row

FALL = "fall in logit difference"


class Estimate(NamedTuple):
    value: float | None = None
    low: float | None = None
    high: float | None = None

    def columns(self, name: str) -> Row:
        return {name: self.value, "low": self.low, "high": self.high}


def mean(values: np.ndarray) -> Estimate:
    """With Student's interval, or Wilson's for booleans."""
    if not len(values):
        return Estimate()
    if values.dtype == bool:
        return Estimate(float(values.mean()), *wilson(int(values.sum()), len(values)))
    return _around(float(values.mean(dtype=np.float64)), values)


def ratio(above: np.ndarray, below: np.ndarray) -> Estimate:
    """Of two means over the same prompts. There is none unless the lower one is clearly positive."""
    scale, least, _ = mean(below)
    if scale is None or least is None or least <= 0:
        return Estimate()
    value = float(above.mean(dtype=np.float64)) / scale
    return _around(value, (above - value * below) / scale)


def figure(measure: str, prompts: int, found: Estimate, control: Estimate, **columns: Any) -> Row:
    """A row of `study_results`."""
    beside = dict(zip(("control", "control_low", "control_high"), control, strict=True))
    return {"measure": measure, **columns, "prompts": prompts, **found._asdict(), **beside}


def contrast(measure: str, scores: np.ndarray, **columns: Any) -> Row:
    """The same, from scores [3, prompts]: with no intervention, with it, and with its control."""
    intact, treated, control = map(mean, scores)
    return figure(measure, scores.shape[1], treated, control, intact=intact.value, **columns)


def arms_of(scores: np.ndarray, turn: int) -> np.ndarray:
    """For `contrast`, from scores under treatments that are each followed by their control."""
    return scores[[0, 2 * turn + 1, 2 * turn + 2]]


def _around(value: float, terms: np.ndarray) -> Estimate:
    if len(terms) < 2:
        return Estimate(value)
    half = float(stdtrit(len(terms) - 1, 0.975) * terms.std(ddof=1) / np.sqrt(len(terms)))
    return Estimate(value, value - half, value + half)
