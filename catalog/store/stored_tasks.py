"""A run's task in the catalog: a row of `tasks`, with the results and variables in `prompts`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store.literals import quoted
from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.tasks.axes import MAX_SIDE, Axis
from neuroncat.catalog.tasks.task import Problems, Task


def task_row(task: Task) -> Row:
    row: Row = {
        "expression": task.expression,
        "question": task.question,
        "answers": list(task.answers or ()),
        "moduli": list(task.moduli),
        "variables": list(task.variables),
    }
    for name, axis in (("a", task.a), ("b", task.b)):
        row[f"{name}_values"], row[f"{name}_sampled"] = axis.codes.tolist(), axis.sampled
        row[f"{name}_words"] = list(axis.words or ())
    return row


def read_task(run: str, name: str, row: Row, arrays: Callable[[str], dict[str, Any]]) -> Task:
    """From its row of `tasks`. `arrays` answers a query."""
    a, b = (
        Axis(
            np.array(row[f"{key}_values"], np.int64),
            tuple(row[f"{key}_words"]) or None,
            row[f"{key}_sampled"],
        )
        for key in "ab"
    )
    if not (_is_sound(a) and _is_sound(b) and "{a}" in row["question"] and "{b}" in row["question"]):
        raise NeuroncatError(f"the task of run {run} is damaged")
    shape = len(a), len(b)
    task = Task(
        name,
        a,
        b,
        np.zeros(shape, np.int64),
        np.zeros(shape, bool),
        {variable: np.zeros(shape, np.int64) for variable in row["variables"]},
        tuple(row["answers"]) or None,
        tuple(row["moduli"]),
        row["expression"],
        row["question"],
    )
    variables = "".join(
        f", variables[{quoted(variable)}] AS v{at}" for at, variable in enumerate(task.variables)
    )
    found = arrays(f"SELECT a, b, result{variables} FROM prompts WHERE run = {quoted(run)}")
    cells = Problems(task, found.pop("a"), found.pop("b")).cells
    task.defined.flat[cells] = True
    for grid, values in zip((task.results, *task.variables.values()), found.values(), strict=True):
        grid.flat[cells] = values
    if task.answers and not np.isin(task.results, range(len(task.answers))).all():
        raise NeuroncatError(f"the task of run {run} is damaged: a result has no answer text")
    return task


def _is_sound(axis: Axis) -> bool:
    in_order = (
        np.array_equal(axis.codes, range(len(axis.words))) if axis.words else (np.diff(axis.codes) > 0).all()
    )
    return 0 < len(axis) <= MAX_SIDE and bool(in_order)
