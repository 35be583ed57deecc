"""Studies: the stored experiments on this run and on pairs files, and this run beside another."""

import streamlit as st

from neuroncat.app import study_figures
from neuroncat.app.pages import address, parts
from neuroncat.app.pages.view import View, remembered
from neuroncat.catalog.compare import Comparison, compare
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Rows, printable
from neuroncat.catalog.studies.results import Result, stored_results


def show(view: View) -> None:
    if not stored(view.catalog, view.run.run):
        parts.notice("This run has no studies yet. This command runs them all:")
        st.code(view.command("study all"), language="bash")
    if others := {run.run: run for run in view.catalog.runs() if run.run != view.run.run}:
        parts.section(
            "Beside another run", "Each overlap stands between chance and a run's agreement with itself."
        )
        if not (other := address.choice("Other run", "other", ["", *others])):
            return
        if view.place < others[other].places:
            parts.subject(run=view.run.run, beside=other, place=view.place)
            _comparison(remembered(_compared, view.catalog, view.run.run, other, view.place))
        else:
            parts.notice(f"No answer of run {other} has a place {view.place}: choose a lower one to compare.")


def stored(catalog: Catalog, run: str | None) -> bool:
    """Offers the results on this run and on pairs files, and says whether there are any."""
    parts.title("Studies", "Chosen on one half of the prompts and measured on the other, with 95% intervals.")
    if results := remembered(stored_results, catalog, run):
        names = {
            code: printable(result.title + ("" if result.run else f", on {result.model}"))
            for code, result in results.items()
        }
        _study(results[address.choice("Study", "study", list(results), format_func=names.get)])
    return bool(results)


def _compared(catalog: Catalog, first: str, second: str, place: int) -> Comparison:
    return compare(catalog, [first, second], place=place)


def _study(result: Result) -> None:
    parts.section(
        parts.own_words(result.study.question), parts.own_words(f"Control: {result.study.control}.")
    )
    for note in result.notes:
        parts.note(note)
    parts.subject(run=result.run, pairs=result.pairs, study=result.study.name)
    drawn = list(study_figures.figures(result).items())
    for first in range(0, len(drawn), 2):
        row = drawn[first : first + 2]
        for column, (heading, figure) in zip(st.columns(len(row), gap="medium"), row, strict=True):
            with column:
                parts.chart(figure, heading)
    _table(result.table)


def _comparison(found: Comparison) -> None:
    for note in found.notes:
        parts.note(note)
    if found.rows:
        parts.chart(study_figures.overlap(found.rows, found.place_names), "Overlap", found.rows)
        _table(found.table)


def _table(rows: Rows) -> None:
    cells = [["" if row.get(name) is None else row[name] for name in rows.columns] for row in rows]
    parts.table([name.replace("_", " ").capitalize() for name in rows.columns], cells, terms=False)
