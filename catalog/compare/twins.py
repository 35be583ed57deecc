"""A run beside its untrained twin. Random neurons follow rules too, but those rules do not carry the answer."""

from collections.abc import Sequence

from neuroncat.catalog import summary, usage
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.runs import Run, twin_weights

LEGEND = (
    "Labels describe any model, so `top_labelled` and `median_explained` need not tell runs apart. What does:"
    " the `contribution` of the ten leading heuristics on held-out prompts, and accuracy under `replay`,"
    " which is empty until a run has been replayed."
)


def twin(catalog: Catalog, run: Run) -> Run | None:
    """The last untrained twin of a run, on the same prompts; or, of a twin, its trained model's run."""
    for other in reversed(catalog.runs()):
        trained, drawn = (other, run) if run.untrained else (run, other)
        if (
            other.method > 1
            and drawn.weights == twin_weights(trained.weights, drawn.seed)
            and (other.dictionary, other.template) == (run.dictionary, run.template)
            and catalog.task(other).identity == catalog.task(run).identity
        ):
            return other
    return None


def use_of_labels(catalog: Catalog, runs: Sequence[Run]) -> Rows:
    """For each place that has a choice of tokens, and each run: how well labels describe it, and what they carry."""
    rows: list[Row] = []
    for run in runs:
        coverage = summary.coverage(catalog, run)
        for place in usage.open_places(catalog, run):
            leading = usage.heuristics(catalog, run, place, count=10)
            replayed = {
                (row["arm"], row["labels"]): row["accuracy"] for row in usage.replay_at(catalog, run, place)
            }
            rows.append(
                {
                    "place": place,
                    "run": run.run,
                    **{key: coverage[place][key] for key in ("accuracy", "top_labelled", "median_explained")},
                    "contribution": sum(row["held_out_contribution"] or 0 for row in leading),
                    "replay": replayed.get(("labels", None)),
                }
            )
    return Rows(sorted(rows, key=lambda row: row["place"]))
