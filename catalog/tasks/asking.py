"""A problem as people type it, such as "36 + 59" or "Monday, 3": its values, and the run that it belongs to."""

import re

import numpy as np

from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.tasks.axes import Axis
from neuroncat.catalog.tasks.built_in import OPERATORS
from neuroncat.catalog.tasks.definitions import problems_beyond
from neuroncat.catalog.tasks.task import PLAIN_PAIR, Problems, Task

_NUMBER = r"-?[0-9]{1,9}"
_ANSWER = r"(?:=-?\w*)?\??"  # whatever is given as the answer is passed over


def find_problem(catalog: Catalog, text: str, run: RunName = None) -> tuple[Run, Problems]:
    """With no run: in the only one whose task it reads as. A built-in task's may be outside the run's grid."""
    with catalog.session():
        runs = catalog.runs() if run is None else []
        runs = runs or [catalog.run(run)]
        tasks = {each: catalog.task(each) for each in runs}
        found = {each: pair for each, task in tasks.items() if (pair := read_pair(task, text))}
        if len(found) > 1:
            names = ", ".join(each.run for each in found)
            raise NeuroncatError(f"{catalog.path} has several runs; pick one with {option('run')}: {names}")
        if not found:
            if operator := operator_in(text):
                catalog.run(run, operator)  # it says which operator is missing
            problems = tasks[runs[0]].problems()
            [example] = problems.take(np.array([len(problems) * 5 // 8])).questions()
            raise NeuroncatError(
                f"{text!r} is not a problem such as {example!r}, with operands of at most 9 digits"
            )
    [(run, (a, b))] = found.items()
    problem = Problems(tasks[run], np.array([a]), np.array([b]))
    if in_grid(problem):
        return run, problem
    if (beyond := problems_beyond(problem.task, problem.a, problem.b)) is None:
        raise outside(text, run, problem.task)
    if not len(beyond):
        raise NeuroncatError(f"{text.strip()!r} has no answer under {run.operator}, so no run covers it")
    return run, beyond


def in_grid(problem: Problems) -> bool:
    task = problem.task
    return bool(task.a.has(problem.a)[0] and task.b.has(problem.b)[0] and task.defined.flat[problem.cells[0]])


def outside(text: str, run: Run, task: Task) -> NeuroncatError:
    return NeuroncatError(f"{text.strip()!r} is outside run {run.run}, whose operands are {task.operands}")


def read_pair(task: Task, text: str) -> tuple[int, int] | None:
    """The two codes, if the text is the task's question or its two values with a comma between."""
    forms = [f"{{a}}{sign}{{b}}" for sign in task.operator.signs] if task.operator else []
    axes = {"a": task.a, "b": task.b}
    for form in (*forms, task.question, PLAIN_PAIR):
        pattern = re.escape(_squeezed(form.replace("{a}", "\1").replace("{b}", "\2")))
        for mark, (name, axis) in zip("\1\2", axes.items(), strict=True):
            values = "|".join(re.escape(_squeezed(word)) for word in axis.words) if axis.words else _NUMBER
            pattern = pattern.replace(mark, f"(?P<{name}>{values})", 1).replace(mark, f"(?P={name})")
        for flags in (re.NOFLAG, re.IGNORECASE):  # two words may differ only in their capitals
            if match := re.fullmatch(pattern + _ANSWER, _squeezed(text), flags):
                return _code(task.a, match["a"]), _code(task.b, match["b"])
    return None


def operator_in(text: str) -> str | None:
    """The name of the operator, if the text is two numbers with its sign between them."""
    match = re.fullmatch(rf"{_NUMBER}(\D{{1,20}}?){_NUMBER}{_ANSWER}", _squeezed(text).lower())
    signs = {_squeezed(sign): name for name, operator in OPERATORS.items() for sign in operator.signs}
    return signs.get(match[1]) if match else None


def _squeezed(text: str) -> str:
    """Without spaces, but for those that keep two numbers apart."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(text.replace("−", "-").split()))


def _code(axis: Axis, text: str) -> int:
    if not axis.words:
        return int(text)
    words = [_squeezed(word) for word in axis.words]
    return words.index(text) if text in words else [word.lower() for word in words].index(text.lower())
