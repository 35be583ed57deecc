"""From format 1, which 0.2.0 wrote, to today's.

Reading never changes a file: temporary views show its tables as they would be. The first write makes them so,
in that write's own transaction.
"""

import duckdb

from neuroncat.catalog.store import schema

# For each table that has gained columns, their values in an old file. Any other new column is NULL.
FILLED = {"runs": {"method": "1", "start_token": "true"}}


def show_as_current(raw: duckdb.DuckDBPyConnection) -> None:
    for name, query in _changed_tables(raw).items():
        raw.execute(f"CREATE TEMP VIEW {name} AS {query}")


def upgrade(raw: duckdb.DuckDBPyConnection) -> None:
    changed = _changed_tables(raw)
    for name, query in changed.items():
        raw.execute(f"CREATE TEMP TABLE upgraded_{name} AS {query}")
    for name in changed:
        raw.execute(f"CREATE OR REPLACE TABLE neuroncat.main.{name} {schema.definitions('TABLE')[name]}")
        raw.execute(f"INSERT INTO neuroncat.main.{name} FROM upgraded_{name}; DROP TABLE upgraded_{name}")
    for name, body in schema.definitions("VIEW").items():
        raw.execute(f"CREATE OR REPLACE VIEW neuroncat.main.{name} {body}")
    raw.execute(f"UPDATE neuroncat_format SET version = {schema.VERSION}")


def _changed_tables(raw: duckdb.DuckDBPyConnection) -> dict[str, str]:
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
            queries[name] = f"SELECT {values} " + (f"FROM neuroncat.main.{name} AS old" if old else "LIMIT 0")
    return queries
