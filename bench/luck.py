"""On sampled operands: how often a random function of the operands gets a label, and how often a planted rule does."""

from collections.abc import Iterator

import numpy as np
import typer

from neuroncat import make_task
from neuroncat.catalog.heuristics.families import FAMILIES
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.tasks.task import Problems
from neuroncat.ingest import fit_labels


def random_functions(
    problems: Problems, count: int, random: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    shape = len(problems.task.a) + len(problems.task.b), count
    a, b = problems.task.a.positions(problems.a), len(problems.task.a) + problems.task.b.positions(problems.b)
    for name, levels in {
        "normal": random.normal(size=shape),
        "heavy-tailed": random.lognormal(0, 2, shape),
        "2% of values": random.random(shape) < 0.02,
        "10% of values": random.random(shape) < 0.1,
    }.items():
        f, g = levels.astype(np.float32)[a], levels.astype(np.float32)[b]
        yield from (
            (f"{form}, {name}", x)
            for form, x in {"f(a)": f, "g(b)": g, "f + g": f + g, "f * g": f * g}.items()
        )


def planted_rules(problems: Problems, count: int, random: np.random.Generator) -> np.ndarray:
    """Rules of every family that hold on 5 to 95% of the prompts. Each is half of its neuron's variance."""
    masks = []
    for rules in filter(None, (family.on(problems) for family in FAMILIES)):
        drawn = (rules[at].mask(problems) for at in random.permutation(len(rules))[:200])
        masks += [mask for mask in drawn if 0.05 < mask.mean() < 0.95][: count // len(FAMILIES)]
    return np.array([mask / mask.std() + random.normal(size=len(mask)) for mask in masks], dtype=np.float32).T


def main(
    task: str = "add",
    operands: str = "1000-9999",
    sample: int = 10_000,
    neurons: int = 500,
    digits_written: bool = False,
) -> None:
    """With --digits-written, as at the units digit of an answer whose other digits have been fed to the model."""
    problems, random = make_task(task, operands=operands, sample=sample).problems(), np.random.default_rng(0)
    units = 10 ** np.arange(len(str(problems.result.max())) - 1, 0, -1)
    written = np.where(problems.result[:, None] >= units, problems.result[:, None] // units % 10, -1)
    kinds = dict(random_functions(problems, neurons, random)) | {
        "planted rules": planted_rules(problems, neurons, random)
    }
    fit = fit_labels(np.hstack(list(kinds.values())), problems, written=written if digits_written else None)
    labelled, periodic = ([row["unit"] for row in rows] for rows in (fit.labels, fit.periods))
    ends = np.cumsum([0, *(grids.shape[1] for grids in kinds.values())])
    rows = Rows(
        {
            "neurons": kind,
            "count": len(own),
            "labelled": np.isin(own, labelled).mean(),
            "periodic": np.isin(own, periodic).mean(),
        }
        for kind, own in zip(kinds, map(np.arange, ends, ends[1:]), strict=True)
    )
    print(f"{rows.to_table()}\nThe control's false-label rate: {fit.false_label_rate:.1%}")


if __name__ == "__main__":
    typer.run(main)
