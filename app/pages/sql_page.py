"""SQL: a console that can only read the catalog."""

import streamlit as st

from neuroncat.app.pages import parts
from neuroncat.app.pages.view import View, remembered
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.store import console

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


def _forget_link() -> None:
    st.query_params.pop("sql", None)


def show(view: View) -> None:
    limits = console.LIMITS
    parts.title(
        "SQL",
        f"One DuckDB SELECT over all runs. It can only read the catalog, and is stopped after {limits.seconds:g} seconds "
        f"or {limits.megabytes:,} MB.",
    )
    left, right = st.columns([3, 1.1], gap="large")
    with right:
        schema = remembered(console.columns, view.catalog)
        name = st.selectbox("Schema", schema, index=list(schema).index("neuron_labels"))
        parts.table(
            ["Column", ">Type"], ([parts.code(column), kind.lower()] for column, kind in schema[name])
        )
    with left:
        example = EXAMPLES[st.selectbox("Examples", EXAMPLES, on_change=_forget_link)]
        with st.form("console", border=False):
            # A link fills in its query but does not run it.
            text = st.text_area(
                "Query", st.query_params.get("sql", example), height=170, key=f"query-{hash(example)}"
            )
            submitted = st.form_submit_button("Run", type="primary", icon=":material/play_arrow:")
        if submitted:
            st.query_params["sql"] = text
            try:
                st.session_state["answer"] = text, *console.query(view.catalog, text)
            except NeuroncatError as error:
                st.session_state.pop("answer", None)
                parts.failure(error)
        asked, rows, more = st.session_state.get("answer", (None, None, False))
        if asked == text:
            if more:
                parts.notice(
                    f"These are only the first {limits.rows:,} rows. ",
                    parts.code("neuroncat sql"),
                    " gives them all.",
                    kind="warning",
                )
            st.dataframe(rows.frame(), hide_index=True)
            with st.container(horizontal=True, vertical_alignment="center"):
                parts.download("CSV", rows.to_csv, "query.csv")
                parts.note(f"{len(rows):,} row{'s' * (len(rows) != 1)}")
    console.prepare()
