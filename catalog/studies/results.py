"""Stored studies: finding them, and reading their rows whole or as a short table."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.places import place_names, readable
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Row, Rows, html_block, one_line, printable
from neuroncat.catalog.store.runs import for_unit
from neuroncat.catalog.studies import error_steps
from neuroncat.catalog.studies.plans import STUDIES, Options, Study

TABLES = ("study_results", "patching_effects", "head_sources", "mean_edges")
SHOWN = 12
NO_GAP = "That is not clearly above zero: the model may not do this task."
MATCHING_STUDIES = ("heuristic-knockout", "prompt-knockout", "failures")
OLD_MATCHING = (
    "neuroncat 0.2.0 made this, and matched some neurons on prompts where they are silent: run it again."
)
OWN_POSITION = "predicting it"  # the position whose logits give the probed token


@dataclass(frozen=True)
class Result:
    """A row of `studies`, with the rows that it stored in each table."""

    experiment: str
    run: str | None
    study: Study
    model: str
    pairs: str | None
    settings: dict[str, Any]
    notes: list[str]
    tables: dict[str, Rows]
    unit: str = "neuron"  # or "feature"
    place_names: Sequence[str] = ()

    @classmethod
    def load(cls, catalog: Catalog, experiment: str) -> Self:
        with catalog.session():
            found = catalog.sql("FROM studies WHERE experiment = $experiment", experiment=experiment)
            if not found or found[0]["study"] not in STUDIES:
                raise NeuroncatError(f"{catalog.path} has no study {experiment!r} that this neuroncat knows")
            query = "SELECT * EXCLUDE (experiment, run, turn) FROM {} WHERE experiment = $experiment ORDER BY turn"
            tables = {name: catalog.sql(query.format(name), experiment=experiment) for name in TABLES}
            [row] = found
            run = catalog.run(row["run"]) if row["run"] else None
            unit, names = (run.unit, place_names(catalog, run)) if run else (cls.unit, [])
        about = row["run"], STUDIES[row["study"]], row["model"], row["pairs"]
        notes = row["notes"] + [OLD_MATCHING] * (row["method"] == 1 and row["study"] in MATCHING_STUDIES)
        return cls(experiment, *about, read_settings(row["settings"]), notes, tables, unit, names)

    @property
    def title(self) -> str:
        """The study as a command, with the options that are not at their defaults."""
        words = [self.study.name]
        for name, value in self.settings.items():
            if value != getattr(Options, name, None):
                shown = ",".join(f"{layer}.{head}" for layer, head in value) if name == "heads" else value
                words.append(f"--{name.replace('_', '-')} {shown}")
        return " ".join(words) + (f" --pairs {self.pairs}" if self.pairs else "")

    @property
    def rows(self) -> Rows:
        """Every figure, without the columns that this study leaves empty."""
        return _trimmed(self.tables["patching_effects"] or self.tables["study_results"])

    @property
    def digest(self) -> Rows:
        """The few rows that give the finding."""
        if effects := self.tables["patching_effects"]:
            top, drawn = ([row for row in effects if row["arm"] == arm] for arm in ("top", "random"))
            top, drawn = (sorted(rows, key=lambda row: -abs(row["effect"])) for rows in (top, drawn))
            kept = sorted(top[:SHOWN], key=lambda row: -row["effect"]) + drawn[:1]
            return _trimmed(
                Rows(kept).select("layer", "head", "position", "arm", "effect", "low", "high", "share")
            )
        rows = self.rows
        if self.study.name == "probes" and rows:
            layers = np.linspace(0, max(row["layer"] for row in rows), 9).round()
            spaced = (row["condition"] == OWN_POSITION and row["layer"] in layers for row in rows)
            return Rows(
                row for row, keep in zip(rows, spaced, strict=True) if keep or row["layer"] == layers[-1]
            )
        return rows

    @property
    def table(self) -> Rows:
        """The digest, for people to read."""
        return readable(compact(self.digest), self.place_names, self.unit)

    @property
    def caption(self) -> str:
        drawn = ", of which the strongest is shown" if self.tables["patching_effects"] else ""
        return for_unit(f"{self.study.question} Control: {self.study.control}{drawn}.", self.unit)

    def __repr__(self) -> str:
        return one_line(f"Study {self.title}, on {self.run or self.model}: {len(self.rows):,} rows")

    def _repr_html_(self) -> str:
        return html_block(repr(self), self.caption, *self.notes, self.table)

    def describe(self) -> str:
        lines = map(printable, [f"{self.title}, on {self.run or self.model}", self.caption, *self.notes])
        return "\n".join(lines) + "\n\n" + (self._findings() if self.rows else "")

    def _findings(self) -> str:
        if self.study.name == "errors":
            return error_steps.as_text(self.tables["study_results"], self.place_names, self.unit)
        return self.table.to_table()


def list_studies(catalog: Catalog) -> Rows:
    """In the order in which they were made."""
    return catalog.sql("SELECT * EXCLUDE (notes) FROM studies ORDER BY created, experiment")


def stored_results(catalog: Catalog, run: str | None) -> dict[str, Result]:
    """Those on a run and on pairs files, by experiment, the oldest first."""
    with catalog.session():
        found = [
            row for row in list_studies(catalog) if row["run"] in (run, None) and row["study"] in STUDIES
        ]
        return {row["experiment"]: Result.load(catalog, row["experiment"]) for row in found}


def is_stored(catalog: Catalog, experiment: str) -> bool:
    return catalog.path.exists() and any(row["experiment"] == experiment for row in list_studies(catalog))


def compact(rows: Rows) -> Rows:
    """For reading: each interval in one cell, and figures to two or three decimals."""
    ranges = {"low": ("high", "95%"), "control_low": ("control_high", "control 95%")}

    def cells(row: Row) -> Row:
        shown: Row = {}
        for name, value in row.items():
            if name in ranges:
                high, heading = ranges[name]
                shown[heading] = None if value is None else f"{value:z.2f} to {row[high]:z.2f}"
            elif name == "head" and value is None:
                shown[name] = "MLP"
            elif name not in ("high", "control_high"):
                shown[name] = round(value, 3) + 0.0 if isinstance(value, float) else value
        return shown

    return Rows(map(cells, rows))


def _trimmed(rows: Rows) -> Rows:
    return rows.select(*(name for name in rows.columns if any(row[name] is not None for row in rows)))


def read_settings(text: str) -> dict[str, Any]:
    try:
        settings = dict(json.loads(text))
        if settings.get("heads"):
            settings["heads"] = [(layer, head) for layer, head in settings["heads"]]
    except (ValueError, TypeError) as error:
        raise NeuroncatError(f"a study's stored settings are damaged: {text[:80]!r}") from error
    return settings
