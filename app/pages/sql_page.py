"""SQL: a console that can only read the catalog."""

import math

import streamlit as st

from neuroncat.app.pages import address, parts
from neuroncat.app.pages.view import View, remembered
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store import console
from neuroncat.catalog.store.paths import stamp
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Rows

EXAMPLES = {
    "The labelled neurons that matter most": """\
SELECT run, place, layer, neuron, heuristic, polarity, explained, effect
FROM neuron_labels WHERE is_primary
ORDER BY effect DESC LIMIT 20""",
    "Families by strength": """\
SELECT run, place, family, count(*) AS neurons, median(explained) AS median_explained
FROM neuron_labels WHERE is_primary
GROUP BY ALL ORDER BY run, place, neurons DESC""",
    "Ranges of the result that cover 150": """\
SELECT run, place, layer, neuron, heuristic, explained
FROM neuron_labels JOIN heuristic_terms AS term USING (heuristic)
WHERE term.variable = 'result' AND 150 BETWEEN lo AND hi
ORDER BY explained DESC LIMIT 20""",
    "Labels that hold on 59 and 36": """\
SELECT run, place, layer, neuron, heuristic, polarity, effect
FROM prompt_heuristics JOIN neuron_labels USING (run, heuristic)
WHERE a = 59 AND b = 36
ORDER BY effect DESC LIMIT 20""",
    "Accuracy by last digit": """\
SELECT run, result % 10 AS digit, count(*) AS prompts, avg(correct::INT) AS accuracy
FROM prompts GROUP BY ALL ORDER BY ALL""",
}
KEPT = 5  # answers, for Back


def show(view: View) -> None:
    console_of(view.catalog)


def console_of(catalog: Catalog) -> None:
    limits = console.LIMITS
    parts.title(
        "SQL",
        f"One DuckDB SELECT over all runs. It can only read the catalog, and is stopped after {limits.seconds:g} seconds "
        f"or {limits.megabytes:,} MB.",
    )
    left, right = st.columns([3, 1.1], gap="large")
    with right:
        schema = remembered(console.columns, catalog)
        name = address.choice("Schema", "schema", list(schema), "neuron_labels", follows=())
        parts.table(
            ["Column", ">Type"], ([parts.code(column), kind.lower()] for column, kind in schema[name])
        )
    with left:
        example = EXAMPLES[address.choice("Examples", "example", list(EXAMPLES), follows=())]
        text = address.text("Query", "sql", example, follows=("example",), box=st.text_area, height=170)
        # A link fills in its query but does not run it.
        answers, asked = st.session_state.setdefault("answers", {}), (text, stamp(catalog.path))
        if st.button("Run", type="primary", icon=":material/play_arrow:", shortcut="Ctrl+Enter"):
            try:
                answers[asked] = console.query(catalog, text)
            except NeuroncatError as error:
                parts.failure(error)
            for old in list(answers)[:-KEPT]:
                del answers[old]
        if asked in answers:
            _answer(catalog, text, *answers[asked])
    console.prepare()


def _answer(catalog: Catalog, text: str, rows: Rows, more: bool) -> None:
    if more:
        parts.notice(
            f"These are only the first {len(rows):,} rows. ",
            parts.code("neuroncat sql"),
            " gives them all.",
            kind="warning",
        )
    frame = rows.frame()
    for name in frame.columns:
        if not all(_fits_a_table(row[name]) for row in rows):
            frame[name] = [None if row[name] is None else str(row[name]) for row in rows]
    st.dataframe(frame, hide_index=True)
    with st.container(horizontal=True, vertical_alignment="center"):
        parts.download("CSV", rows.to_csv, parts.file_name(catalog.path.stem, text) + ".csv")
        parts.note(f"{len(rows):,} row{'s' * (len(rows) != 1)}")


def _fits_a_table(value: object) -> bool:
    """Streamlit's table rounds or refuses a huge number, and shows NaN as it shows NULL."""
    if isinstance(value, float):
        return math.isfinite(value)
    return abs(value) <= 2**53 if isinstance(value, int) else not isinstance(value, list | dict)
