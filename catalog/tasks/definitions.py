"""From a built-in's name, a task file or keywords to a `Task`. All three have the same keys."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from neuroncat.catalog.errors import NeuroncatError, check_count, check_seed, option
from neuroncat.catalog.store.spreadsheets import read_text
from neuroncat.catalog.tasks import sampling
from neuroncat.catalog.tasks.axes import MAX_SIDE, Axis, Values, read_values
from neuroncat.catalog.tasks.built_in import NAMES, built_in
from neuroncat.catalog.tasks.expressions import Expression, evaluate
from neuroncat.catalog.tasks.halves import in_one_half
from neuroncat.catalog.tasks.task import PLAIN_PAIR, Problems, Task
from neuroncat.catalog.tasks.templates import Template
from neuroncat.catalog.writer import check_name

KEYS = ("name", "a", "b", "result", "template", "answers", "variables", "moduli", "question")
MAX_MODULUS = 10_000
MAX_VARIABLES = 20
_MODULUS = re.compile(r"%\s*(\d{1,5})\b|\bmod\s*\(.*,\s*(\d{1,5})\s*\)", re.IGNORECASE)


def make_task(
    task: str | Path | None = None,
    *,
    operands: Values | None = None,
    sample: int | None = None,
    seed: int = 0,
    result: Expression | None = None,
    a: Values | None = None,
    b: Values | None = None,
    template: str | Sequence[str] | None = None,
    answers: Sequence[str] | None = None,
    variables: Mapping[str, Expression] | None = None,
    moduli: Sequence[int] | None = None,
    question: str | None = None,
    name: str | None = None,
) -> Task:
    """A built-in task, the task in a TOML file, or with no `task` a new one. Keywords replace the task's own keys.

    `result`, and each of `variables`, is SQL or a function of the two codes; NULL or None leaves a pair out.
    `operands` gives the values of both axes, or of the one that is not words.
    `sample` keeps about so many pairs, by drawing a list of values for each axis.
    """
    if task is not None and result is not None:
        raise NeuroncatError(f"{option('result')} makes a task of its own, so it takes no {option('task')}")
    keys = {"a": "0-99", "b": "0-99"} if task is None else _find(task)
    if operands is not None:
        numeric = [axis for axis in "ab" if not _has_words(keys.get(axis))]
        if not numeric:
            raise NeuroncatError(f"this task's values are all words, so it takes no {option('operands')}")
        keys |= dict.fromkeys(numeric, read_values(operands, option("operands")))
    given = dict(zip(KEYS, (name, a, b, result, template, answers, variables, moduli, question), strict=True))
    keys |= {key: value for key, value in given.items() if value is not None}
    from_file = task is not None and not built_in(str(task))
    try:
        return _build(keys, sample, seed, trusted=task is not None and not from_file)
    except NeuroncatError as error:
        raise (NeuroncatError(f"{task}: {error}") if from_file else error) from error.__cause__


def problems_beyond(task: Task, a: np.ndarray, b: np.ndarray) -> Problems | None:
    """Those of any pairs that have a result, if the task is built in. No other task's SQL runs a second time."""
    keys = built_in(task.name)
    if not keys or keys["result"] != task.expression or task.variables:
        return None
    results, known = evaluate("result", keys["result"], {"a": a, "b": b}, trusted=True)
    return Problems(task, a, b, results).take(known)


def _find(task: str | Path) -> dict[str, Any]:
    if keys := built_in(str(task)):
        return keys
    path = Path(task).expanduser()
    if not path.suffix and not path.exists():
        raise NeuroncatError(
            f"unknown operator or task {str(task)!r}: choose from {', '.join(NAMES)}, or give a TOML file"
        )
    try:
        keys = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise NeuroncatError(f"{path} is not a TOML file: {error}") from error
    if strange := [key for key in keys if key not in KEYS]:
        near = get_close_matches(strange[0], KEYS, 1)
        advice = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(KEYS)}"
        raise NeuroncatError(f"{path} has the unknown key {strange[0]!r}: {advice}")
    return {"name": path.stem} | keys


def _has_words(values: object) -> bool:
    return isinstance(values, list) and any(isinstance(value, str) for value in values)


def _build(keys: dict[str, Any], sample: int | None, seed: int, trusted: bool) -> Task:
    if missing := [key for key in ("a", "b", "result") if key not in keys]:
        raise NeuroncatError(f"the key {missing[0]!r} is missing")
    expression = " ".join(keys["result"].split()) if isinstance(keys["result"], str) else None
    name = _text(keys, "name") or (expression if expression and len(expression) <= 60 else "task")
    check_name(name, "task")
    answers, templates = _texts(keys, "answers"), _texts(keys, "template")
    question = _text(keys, "question") or _as_question(expression)
    for text in (*templates, question):
        Template(text)
    moduli = _stated_moduli(keys, expression)
    a, b = _axes(read_values(keys["a"], "a"), read_values(keys["b"], "b"), sample, moduli, seed)

    pairs = {"a": np.repeat(a.codes, len(b)), "b": np.tile(b.codes, len(a))}
    results, defined = evaluate("result", keys["result"], pairs, trusted)
    defined &= in_one_half(a, b).ravel()
    if defined.sum() < 2:
        raise NeuroncatError(f"{name} on {a} has fewer than two prompts")
    columns = {key: column[defined] for key, column in (pairs | {"result": results}).items()}
    if "answers" in keys:
        _check_answers(answers, columns)
    variables = {key: np.zeros_like(results) for key in _variable_names(keys)}
    for key, values in variables.items():
        values[defined], known = evaluate(f"the variable {key}", keys["variables"][key], columns)
        if not known.all():
            raise NeuroncatError(f"the variable {key} has no value for {_pair(columns, known.argmin())}")
    return Task(
        name,
        a,
        b,
        results.reshape(shape := (len(a), len(b))),
        defined.reshape(shape),
        {key: values.reshape(shape) for key, values in variables.items()},
        answers or None,
        moduli if moduli or trusted or "moduli" in keys else _evident_modulus(**columns),
        expression,
        question,
        templates,
    )


def _text(keys: dict[str, Any], key: str) -> str:
    if not isinstance(text := keys.get(key, ""), str):
        raise NeuroncatError(f"{key} must be text in quotes, not {text!r}")
    return text


def _texts(keys: dict[str, Any], key: str) -> tuple[str, ...]:
    texts = keys.get(key, [])
    texts = [texts] if isinstance(texts, str) else texts
    if not isinstance(texts, list | tuple) or not all(
        isinstance(text, str) and text.strip() for text in texts
    ):
        raise NeuroncatError(f"each entry of {key} must be text in quotes, and not blank")
    return tuple(texts)


def _as_question(expression: str | None) -> str:
    """The expression with its operands as fields, if it reads like a sum that one could be asked."""
    if not expression or len(expression) > 60 or re.search(r"[^\w +*/%(),<>=-]|\w \w|(?i:null)", expression):
        return PLAIN_PAIR
    question = re.sub(r"\b[ab]\b", r"{\g<0>}", expression)
    return question if "{a}" in question and "{b}" in question else PLAIN_PAIR


def _stated_moduli(keys: dict[str, Any], expression: str | None) -> tuple[int, ...]:
    """Those that the task lists, or else those that its expression takes remainders by."""
    if "moduli" not in keys:
        found = {int("".join(groups)) for groups in _MODULUS.findall(expression or "")}
        return tuple(sorted(modulus for modulus in found if 2 <= modulus <= MAX_MODULUS))
    moduli = keys["moduli"]
    if not isinstance(moduli, list | tuple) or not all(
        isinstance(modulus, int) and 2 <= modulus <= MAX_MODULUS for modulus in moduli
    ):
        raise NeuroncatError(f"moduli must be a list of whole numbers from 2 to {MAX_MODULUS:,}")
    return tuple(sorted(set(moduli)))


def _evident_modulus(a: np.ndarray, b: np.ndarray, result: np.ndarray) -> tuple[int, ...]:
    """Where none can be read off, as from a Python function: whether the results are a sum or the like, wrapped round."""
    for plain in (a + b, a - b, b - a, a * b):
        modulus = int(np.gcd.reduce(plain - result))
        if 2 <= modulus <= MAX_MODULUS and np.array_equal(plain % modulus, result):
            return (modulus,)
    return ()


def _axes(a: Any, b: Any, sample: int | None, moduli: tuple[int, ...], seed: int) -> tuple[Axis, Axis]:
    counts = len(a), len(b)
    if sample is not None:
        check_count(sample, option("sample"), MAX_SIDE**2)
        check_seed(seed)
        counts = sampling.side_lengths(sample, *counts)
    axes = []
    for values, count in zip((a, b), counts, strict=True):
        words = tuple(values) if isinstance(values[0], str) else None
        if (len(values) if words else count) > MAX_SIDE:
            raise NeuroncatError(
                f"the operand range {values[0]}-{values[-1]} is too large: an axis has at most {MAX_SIDE:,} values,"
                f" so draw some with {'a smaller ' * (sample is not None)}{option('sample')}"
            )
        if words or count == len(values):
            axes.append(Axis(np.array(range(len(values)) if words else values, dtype=np.int64), words))
        else:
            random = np.random.default_rng([seed, 7])  # afresh, so that equal ranges get one list
            axes.append(Axis(sampling.draw(values, count, moduli, random), sampled=True))
    return axes[0], axes[1]


def _check_answers(answers: tuple[str, ...], columns: dict[str, np.ndarray]) -> None:
    results, stripped = columns["result"], [text.strip() for text in answers]
    if (lost := (results < 0) | (results >= len(answers))).any():
        result = results[lost.argmax()]
        raise NeuroncatError(
            f"the result {result}, of {_pair(columns, lost.argmax())}, has no answer text:"
            f" answers lists {len(answers)}, for the results from 0"
            + ", and SQL's % keeps a negative number's sign"
            * bool(result < 0)
        )
    if len(set(stripped)) < len(stripped):
        raise NeuroncatError(f"answers lists {max(stripped, key=stripped.count)!r} twice")


def _variable_names(keys: dict[str, Any]) -> list[str]:
    variables = keys.get("variables", {})
    if not isinstance(variables, Mapping) or len(variables) > MAX_VARIABLES:
        raise NeuroncatError(f"variables must be a table of at most {MAX_VARIABLES} names, each with its SQL")
    for name in variables:
        if name in KEYS[1:]:
            raise NeuroncatError(
                f"a variable cannot be named {name}: the task's own keys go above [variables]"
            )
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", str(name)):
            raise NeuroncatError(
                f"the variable {name!r} needs a name of small letters, digits and underscores"
            )
    return list(variables)


def _pair(columns: dict[str, np.ndarray], at: np.intp) -> str:
    return f"a = {columns['a'][at]}, b = {columns['b'][at]}"
