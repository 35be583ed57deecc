"""Figures, neurons and labels in words, the same in the app and on published pages."""

from neuroncat.catalog.store.rows import Row

READING_GRIDS = (
    "A picture has a cell for each prompt: a runs up and b across. Red is positive, blue is negative,"
    " and grey has no prompt."
)
READING_REPLAY = (
    "A label on the result hands the model its answer, so replay can beat the intact model: read it beside the labels"
    " that name only the operands."
)
READING_COVERAGE = (
    "Labels are chosen on half of the prompts and scored on the other half. The same is done to shuffled activations,"
    " where every label is false."
)
READING_ABLATION = (
    "If the bag does its job, removing it hurts the matching prompts more than removing either control does."
)


def percent(share: float | None) -> str:
    """Never rounded to all or nothing unless it is."""
    if share is None:
        return "–"
    return "<0.1%" if 0 < share < 0.0005 else ">99.9%" if 0.9995 <= share < 1 else number(share, "z.1%")


def number(value: float | None, form: str = ".3g") -> str:
    return "–" if value is None else format(value, form).replace("-", "−")


def label_words(row: Row) -> str:
    if row["description"] is None:
        return "No label"
    words = f"{'High' if row['polarity'] > 0 else 'Low'} when {row['description']}"
    return f"Echo of the written tokens: {words[0].lower()}{words[1:]}" if row["is_echo"] else words


def neuron_name(layer: int, neuron: int) -> str:
    return f"L{layer} N{neuron}"


def strength_and_contribution(row: Row) -> str:
    """A neuron that has no contribution, as in a run of 0.2.0, shows its effect."""
    strength = "" if row["strength"] is None else f"strength {percent(row['strength'])} · "
    measure = "effect" if row["contribution"] is None else "contribution"
    return f"{strength}{measure}\N{NO-BREAK SPACE}{number(row[measure], '.2g')}"


def measurement(row: Row, unit: str) -> str:
    """Of a row of `heuristic_contributions` that has one."""
    measured, low, high, control = (
        number(row[key], "z.2f") for key in ("measured", "low", "high", "control")
    )
    doubt = (
        "" if row["low"] is not None and row["low"] > row["control"] else ", which it does not clearly beat"
    )
    return f"measured {measured} ({low} to {high}); random {unit}s {control}{doubt}"
