"""What to call a place. Places count an answer's tokens from its end, so with a token a digit, 0 is the units digit."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.store.runs import Run, for_unit
from neuroncat.catalog.tasks.task import Task
from neuroncat.catalog.tasks.variables import DIGIT_NAMES


def place_names(catalog: Catalog, run: Run) -> list[str]:
    """For each of the run's places: "units digit", "tens digit or sign", "last token" and so on."""
    return name_places(catalog.task(run), place_tokens(catalog, run))


@lru_cache(maxsize=16)
def place_tokens(catalog: Catalog, run: Run) -> list[list[str]]:
    """For each place, the tokens that right answers have there."""
    rows = catalog.sql(
        "SELECT place, token FROM (SELECT DISTINCT run, place, answer_id AS token_id FROM predictions WHERE run = $run)"
        " JOIN tokens USING (run, token_id)",
        run=run.run,
    )
    return [[row["token"] for row in rows if row["place"] == place] for place in range(run.places)]


def name_places(task: Task, tokens: Sequence[Collection[str]]) -> list[str]:
    """From each place's tokens. A place is a column of digits only if it and every later token hold one digit at most."""
    if len(tokens) == 1:
        return ["answer"]
    names, in_columns = [], not task.answers
    for place, texts in enumerate(tokens):
        digits = any(re.search(r"\d", text) for text in texts)
        signs = any(not re.search(r"\d", text) for text in texts)
        in_columns &= all(re.fullmatch(r" ?[0-9]|\W+", text) for text in texts)
        if in_columns and digits:
            names.append(f"{DIGIT_NAMES[place]} digit" + " or sign" * signs)
        else:
            names.append(
                "sign" if in_columns and any("-" in text for text in texts) else _from_the_end(place)
            )
    return names


def numbered_place(names: Sequence[str], place: int) -> str:
    """For a table or a list of choices. The number is what commands and queries take."""
    return f"{place}: {names[place]}" if place < len(names) else str(place)


def readable(rows: Rows, names: Sequence[str], unit: str = "neuron") -> Rows:
    """For people and not for programs: places have their names, and headings and measures say what the units are."""

    def cell(column: str, value: object) -> object:
        if column == "place" and isinstance(value, int):
            return numbered_place(names, value)
        return for_unit(str(value), unit) if column == "measure" else value

    cells = ([cell(column, row.get(column)) for column in rows.columns] for row in rows)
    return Rows.of([for_unit(column, unit) for column in rows.columns], cells)


def _from_the_end(place: int) -> str:
    count = place + 1
    ending = {1: "st", 2: "nd", 3: "rd"}.get(count if count < 20 else count % 10, "th")
    return f"{count}{ending}-last token" if place else "last token"
