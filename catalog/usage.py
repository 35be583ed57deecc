"""Which heuristics the model uses: their ranking by contribution, and the stored replays that test it."""

from typing import Literal

from neuroncat.catalog.errors import NeuroncatError, check_choice, check_count, option
from neuroncat.catalog.places import place_names, place_tokens
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.store.runs import Run

COLUMNS = {
    "heuristic": "heuristic, description, rules, labels, contribution, held_out_contribution, measured, low, high, control",
    "family": "family, rules, labels, contribution, held_out_contribution",
}


def heuristics(
    catalog: Catalog,
    run: RunName = None,
    place: int | None = None,
    count: int = 10,
    by: Literal["heuristic", "family"] = "heuristic",
) -> Rows:
    """The heuristics, or the families, that carry the most lead at a place; by default, at each of `open_places`.

    A row stands for `rules` nearly equal heuristics. The leading ones are also `measured` exactly, beside a control.
    """
    check_count(count, option("count"))
    check_choice(by, COLUMNS, option("by"))
    with catalog.session():
        check_contributions(run := catalog.run(run))
        catalog.check_place(run, place or 0)
        return catalog.sql(
            f"SELECT place, {COLUMNS[by]} FROM {by}_contributions"
            " WHERE run = $run AND list_contains($places::INT[], place) AND contribution IS NOT NULL"
            f" QUALIFY row_number() OVER (PARTITION BY place ORDER BY contribution DESC, {by}) <= $count"
            f" ORDER BY place, contribution DESC, {by}",
            run=run.run,
            places=list(open_places(catalog, run)) if place is None else [place],
            count=count,
        )


def check_contributions(run: Run) -> None:
    if run.method == 1:
        raise NeuroncatError(
            f"neuroncat 0.2.0 made run {run.run}, so it has no contributions: ingest the model again"
        )


def open_places(catalog: Catalog, run: Run) -> dict[int, str]:
    """The places where the model has a choice of tokens, each in words, such as "the units digit"."""
    named = zip(place_names(catalog, run), place_tokens(catalog, run), strict=True)
    return {place: f"the {name}" for place, (name, tokens) in enumerate(named) if len(tokens) > 1}


def replay_results(catalog: Catalog, experiment: str) -> Rows:
    return catalog.sql(
        "SELECT place, arm, labels, accuracy, low, high, prompts FROM replay_results"
        " WHERE experiment = $experiment ORDER BY turn",
        experiment=experiment,
    )


def latest_replay(
    catalog: Catalog,
    run: RunName = None,
    place: int | None = None,
    bag: str | None = None,
    layers: list[int] | None = None,
) -> Rows:
    """The rows of the last replay of a run's labels, or of a bag's, that covers a place or else whole answers."""
    with catalog.session():
        found = catalog.sql(
            "SELECT experiment FROM replay_results WHERE run = $run AND bag IS NOT DISTINCT FROM $bag"
            " AND place IS NOT DISTINCT FROM $place AND layers IS NOT DISTINCT FROM $layers::INT[]"
            " ORDER BY created DESC LIMIT 1",
            run=catalog.run(run).run,
            bag=bag,
            layers=layers,
            place=place,
        )
        return replay_results(catalog, found[0]["experiment"] if found else "")


def replay_at(
    catalog: Catalog, run: Run, place: int, bag: str | None = None, layers: list[int] | None = None
) -> Rows:
    """Only that place's rows."""
    return Rows(row for row in latest_replay(catalog, run, place, bag, layers) if row["place"] == place)
