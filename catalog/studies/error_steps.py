"""The rows of the study `errors` as people read them: three steps at each place, each a question and a table."""

from collections.abc import Sequence
from textwrap import fill
from typing import NamedTuple

from neuroncat.catalog.store.rows import Row, Rows

SHARE, ERROR_RATE = "share of errors", "error rate"
LOST, BROKEN = "lead lost", "breaks its label"
REPAIRED = "token accuracy"


class Step(NamedTuple):
    question: str
    reading: str  # how to read the table
    table: Rows  # of text
    drawn: Rows  # a stored row for each line of the table, with a `name`: those to draw
    series: tuple[str, str]  # what their value and their control are


def steps(rows: Sequence[Row], place: int, unit: str = "neuron") -> list[Step]:
    """Those that have something to show at this place."""
    shares, rates, lost, broken, repaired = (
        [row for row in rows if (row["place"], row["measure"]) == (place, measure)]
        for measure in (SHARE, ERROR_RATE, LOST, BROKEN, REPAIRED)
    )
    found = [_rules(shares, rates)] if shares else []
    return [*found, _neurons(lost, broken, unit), _repairs(repaired, lost[0], unit)] if lost else found


def places(rows: Sequence[Row]) -> list[int]:
    return sorted({row["place"] for row in rows})


def as_text(rows: Sequence[Row], names: Sequence[str], unit: str) -> str:
    return "\n".join(
        f"The {names[place]}: {step.question}\n{fill(step.reading, 110)}\n\n{step.table.to_table()}"
        for place in places(rows)
        for step in steps(rows, place, unit)
    )


def _rules(shares: list[Row], rates: list[Row]) -> Step:
    table = Rows(
        {
            "prompts where": rate["cases"],
            "errors there": f"{round(share['value'] * share['prompts']):,} of {share['prompts']:,}",
            "error rate there": _rate(rate),
            "elsewhere": _percent(rate["control"]),
        }
        for share, rate in zip(shares, rates, strict=True)
    )
    reading = (
        "These rules were fitted to the errors on half of the prompts. The figures are of the other half."
    )
    drawn = Rows(row | {"name": row["cases"]} for row in rates)
    return Step("Which prompts go wrong?", reading, table, drawn, ("inside the rule", "elsewhere"))


def _neurons(lost: list[Row], broken: list[Row], unit: str) -> Step:
    table = Rows(
        {
            unit: _neuron(row),
            "label": row["condition"],
            "breaks when wrong": _rate(row),
            "when right": _percent(row["control"]),
            "extra lead lost": f"{cost['value'] - cost['control']:z.3f}",
        }
        for cost, row in zip(lost, broken, strict=True)
    )
    reading = (
        f"By straying from what their labels predict, these {unit}s lower the right token most on the errors, beyond"
        " what they do on right prompts of the same rules. That extra lead lost is an estimate from gradients, in logits."
        f" A {unit} breaks its label when it strays over halfway to the label's other side. A late {unit} may only be"
        " passing on an earlier one's mistake."
    )
    drawn = Rows(row | {"name": _neuron(row)} for row in broken)
    return Step(
        f"Which {unit}s stray from their labels there?",
        reading,
        table,
        drawn,
        ("wrong prompts", "right prompts"),
    )


def _repairs(repaired: list[Row], first: Row, unit: str) -> Step:
    table = Rows(
        {
            f"{unit}s": f"{row['size']} {row['condition']}",
            "prompts": f"{row['prompts']} {row['cases']}",
            "right before": _percent(row["intact"]),
            "right after": _rate(row),
            "control": _percent(row["control"]),
        }
        for row in repaired
    )
    reading = (
        f"Prompts are split by whether the first {unit}, {_neuron(first)}, should be silent or active by its label."
        " The wrong ones are from the rules, and the right ones, which show the harm, from everywhere. Setting a"
        f" {unit} to its label hands the model information that it may not have had. Silencing sets it to zero, and"
        f" hands over none. The control does the same to as many random {unit}s of the same layers."
    )
    drawn = Rows(row | {"name": f"{row['condition']}: {row['cases']}"} for row in repaired)
    return Step(
        f"Does mending those {unit}s mend the answer?",
        reading,
        table,
        drawn,
        (f"these {unit}s", f"random {unit}s"),
    )


def _neuron(row: Row) -> str:
    return f"L{row['layer']} N{row['neuron']}"


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def _rate(row: Row) -> str:
    return "" if row["value"] is None else f"{row['value']:.1%} ({row['low']:.0%} to {row['high']:.0%})"
