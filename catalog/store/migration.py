"""From format 1, which 0.2.0 wrote, to today's.

Reading never changes a file: temporary views show its tables as they would be. The first write makes them so,
in that write's own transaction. No stored value changes.
"""

from collections.abc import Hashable, Iterator
from typing import Any

import duckdb
import numpy as np

from neuroncat.catalog.heuristics import from_term_rows
from neuroncat.catalog.heuristics.labels import ADDS_NOTHING, MOSTLY_WRITTEN, active_inside
from neuroncat.catalog.store import schema
from neuroncat.catalog.store.literals import quoted
from neuroncat.catalog.store.stored_tasks import read_task
from neuroncat.catalog.tasks.axes import MAX_SIDE
from neuroncat.catalog.tasks.built_in import OPERATORS
from neuroncat.catalog.tasks.task import Problems

MOST_PROMPTS = 20_000  # on which a rule is judged


def _by_operator(texts: dict[str, str]) -> str:
    return f"CASE operator {' '.join(f'WHEN {quoted(name)} THEN {quoted(text)}' for name, text in texts.items())} END"


# For each table that has gained columns, their values in an old file. Any other new column is NULL.
FILLED = {
    "runs": {"method": "1", "start_token": "true", "untrained": "false"},
    "stored_neurons": {
        # A run made like another took its top neurons from it. Only the ingest's own have neighbours stored.
        "is_top": "if(run IN (SELECT run FROM runs WHERE like_identity IS NULL),"
        " rank <= (SELECT top FROM runs WHERE runs.run = old.run),"
        " (run, place, layer, neuron) IN (SELECT run, place, layer, neuron FROM similar_neurons))"
    },
    "tasks": {
        "expression": _by_operator({name: each.result for name, each in OPERATORS.items()}),
        "question": _by_operator({name: f"{{a}} {each.symbol} {{b}}" for name, each in OPERATORS.items()}),
        "run": "old.run",
        **dict.fromkeys(("answers", "moduli", "variables", "a_words", "b_words"), "[]"),
        **dict.fromkeys(
            ("a_values", "b_values"), f"range(operand_lo, least(operand_hi, operand_lo + {MAX_SIDE}) + 1)"
        ),
        **dict.fromkeys(("a_sampled", "b_sampled"), "false"),
    },
    "prompts": {"answer": "result"},
    "steering_results": {"mode": "'shift'", "scale": "1"},
    "studies": {"method": "1"},
    "ablation_neurons": {"value": "if(mode = 'mean', mean_activation, 0)"},
    "stored_labels": {
        "is_top": "overlap IS NOT NULL",
        "is_echo": "marks.is_echo",
        "active_inside": "marks.active_inside",
    },
}
JOINED = {
    "stored_labels": "JOIN label_marks AS marks ON marks.label = old.rowid",
    "ablation_neurons": "JOIN ablations USING (experiment, run) JOIN stored_neurons USING (run, place, layer, neuron)",
}
DERIVED = {"tasks": "runs"}  # a new table that has a row for each row of an old one
_marks: dict[Hashable, Any] = {}  # of the file that was opened last: they take a second to work out


def show_as_current(raw: duckdb.DuckDBPyConnection, stamp: Hashable) -> None:
    for name, query in _changed_tables(raw, stamp).items():
        raw.execute(f"CREATE TEMP VIEW {name} AS {query}")


def upgrade(raw: duckdb.DuckDBPyConnection, stamp: Hashable) -> None:
    changed = _changed_tables(raw, stamp)
    for name, query in changed.items():
        raw.execute(
            f"CREATE TEMP TABLE upgraded_{name} AS {query} ORDER BY {'old.rowid' if 'FROM' in query else 1}"
        )
    for name in changed:
        raw.execute(f"CREATE OR REPLACE TABLE neuroncat.main.{name} {schema.definitions('TABLE')[name]}")
        raw.execute(f"INSERT INTO neuroncat.main.{name} FROM upgraded_{name}; DROP TABLE upgraded_{name}")
    for name, body in schema.definitions("VIEW").items():
        raw.execute(f"CREATE OR REPLACE VIEW neuroncat.main.{name} {body}")
    raw.execute(f"UPDATE neuroncat_format SET version = {schema.VERSION}")


def _changed_tables(raw: duckdb.DuckDBPyConnection, stamp: Hashable) -> dict[str, str]:
    """For each table that is new or has new columns, a query that gives its rows."""
    listing = "SELECT table_name, list(column_name) FROM duckdb_columns() WHERE database_name = 'neuroncat' GROUP BY 1"
    stored, queries = dict(raw.execute(listing).fetchall()), {}
    for name, columns in schema.columns().items():
        old, filled = stored.get(name, ()), FILLED.get(name, {})
        if not set(columns) <= set(old):
            values = ", ".join(
                f'old."{column}"'
                if column in old
                else f'({filled.get(column, "NULL")})::{kind} AS "{column}"'
                for column, kind in columns.items()
            )
            origin = name if old else DERIVED.get(name)
            source = (
                f"FROM neuroncat.main.{origin} AS old {JOINED.get(name, '')}" if origin else "WHERE false"
            )
            queries[name] = f"SELECT {values} {source}"
    if stamp not in _marks:
        _marks.clear()
        _marks[stamp] = _label_marks(raw, queries.get("tasks", "FROM tasks"))
    raw.register("label_marks", _marks[stamp])
    return queries


def _label_marks(raw: duckdb.DuckDBPyConnection, tasks: str) -> Any:
    """For each row of `stored_labels`: whether it is an echo, and on which side its neuron is active."""
    import pyarrow as pa

    kinds = {
        "run": pa.string(),
        "place": pa.int32(),
        "heuristic": pa.string(),
        "share": pa.float64(),
        "written": pa.bool_(),
    }
    raw.register("old_rules", pa.Table.from_pylist(list(_rules(raw, tasks)), pa.schema(kinds)))
    found = raw.execute(
        f"SELECT stored_labels.rowid AS label, written OR beyond_forced_token < {ADDS_NOTHING} AS is_echo,"
        " fitting_mean, coefficient, share FROM stored_labels JOIN old_rules USING (run, place, heuristic)"
        " JOIN stored_neurons USING (run, place, layer, neuron)"
    ).fetchnumpy()
    raw.unregister("old_rules")
    active = active_inside(found["fitting_mean"], found["coefficient"], found["share"])
    return pa.table({"label": found["label"], "is_echo": found["is_echo"], "active_inside": active})


def _rules(raw: duckdb.DuckDBPyConnection, tasks: str) -> Iterator[dict[str, Any]]:
    """At each place: the share of prompts that each rule holds on, and whether the written tokens mostly settle it."""
    for run, operator, places in raw.execute("SELECT run, operator, places FROM runs").fetchall():
        [row] = raw.execute(f"FROM ({tasks}) WHERE run = ?", [run]).to_arrow_table().to_pylist()
        task = read_task(run, operator, row, lambda query: raw.execute(query).fetchnumpy())
        terms = raw.execute(
            "FROM stored_terms WHERE run = ? ORDER BY heuristic, term", [run]
        ).to_arrow_table()
        rules = from_term_rows(terms.to_pylist())
        for place in range(places):
            found = raw.execute(
                "SELECT a, b, dense_rank() OVER (ORDER BY answer_ids[:len(answer_ids) - $place - 1]) AS written FROM"
                " (FROM prompts WHERE run = $run AND len(answer_ids) > $place ORDER BY hash(a, b) LIMIT $most) ORDER BY 3",
                {"run": run, "place": place, "most": MOST_PROMPTS},
            ).fetchnumpy()
            problems = Problems(task, found["a"], found["b"])
            _, starts, sizes = np.unique(found["written"], return_index=True, return_counts=True)
            used = "SELECT DISTINCT heuristic FROM stored_labels WHERE run = ? AND place = ?"
            for (text,) in raw.execute(used, [run, place]).fetchall():
                inside = np.add.reduceat(rules[text].mask(problems), starts, dtype=np.int32)
                share = inside.sum() / len(problems)
                within = (inside * (1 - inside / sizes)).sum() / max(1, len(problems) - len(sizes))
                written = within < (1 - MOSTLY_WRITTEN) * share * (1 - share)
                yield {"run": run, "place": place, "heuristic": text, "share": share, "written": written}
