"""A run's dictionary: where it sits in the model, and how well it fits the task."""

from collections.abc import Iterator
from pathlib import Path

from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Row, Rows, printable
from neuroncat.catalog.store.runs import Run

IN_MEMORY = "(in memory)"
HOOKS = {  # TransformerLens's name for each point that a dictionary may read or write
    "block_input": "hook_resid_pre",
    "norm_input": "ln2.hook_in",
    "normalised": "ln2.hook_in",
    "mlp_input": "mlp.hook_in",
    "mlp_output": "mlp.hook_out",
    "mlp_joined": "ln2_post.hook_out",
    "block_output": "hook_resid_post",
}
LEAST_RECONSTRUCTED = 0.5
LEAST_ACCURACY_KEPT = 0.5
LEAST_TO_LOSE = 0.1  # below this accuracy, a fall is noise
LEGEND = (
    "Where the answer is predicted: `alive` features fire on some prompt, `active` is how many fire on one, and"
    " `reconstructed` is the share of the variance between prompts."
)


def split_name(name: str) -> tuple[str, list[str]]:
    """A folder, release or repository, and the patterns after its colon that choose among what it holds."""
    if ":" not in name or Path(name).expanduser().is_dir():
        return name, ["*"]
    source, _, patterns = name.rpartition(":")
    return source, [pattern.strip() for pattern in patterns.split(",")]


def coders(catalog: Catalog, run: Run) -> dict[int, Row]:
    """For each layer that has features, its row of `dictionary_layers` and its TransformerLens hooks."""
    rows = catalog.sql(
        "SELECT * EXCLUDE (run) FROM dictionary_layers WHERE run = $run ORDER BY layer", run=run.run
    )
    return {
        row["layer"]: row
        | {f"{side}_hook": f"blocks.{row['layer']}.{HOOKS[row[f'{side}s']]}" for side in ("read", "write")}
        for row in rows
    }


def unit_layers(catalog: Catalog, run: Run) -> list[int]:
    return list(coders(catalog, run) if run.dictionary else range(run.layers))


def unit_count(catalog: Catalog, run: Run) -> str:
    if not (layers := coders(catalog, run).values()):
        return f"{run.layers} × {run.neurons_per_layer:,}"
    return f"{sum(row['alive'] for row in layers):,} alive of {sum(row['features'] for row in layers):,}"


def fit_table(catalog: Catalog, run: RunName = None) -> Rows:
    """For each layer that has features. A run of neurons has no rows."""
    return catalog.sql(
        "SELECT layer, reads, features, alive, active, reconstructed FROM dictionary_layers"
        " WHERE run = $run ORDER BY layer",
        run=catalog.run(run).run,
    )


def fit_warnings(catalog: Catalog, run: Run) -> Iterator[str]:
    if not run.dictionary:
        return
    layers = fit_table(catalog, run)
    [splice] = catalog.sql("FROM splices WHERE run = $run", run=run.run)
    measured = (row for row in layers if row["reconstructed"] is not None)
    worst, faults = min(measured, key=lambda row: row["reconstructed"], default=None), []
    if worst and worst["reconstructed"] < LEAST_RECONSTRUCTED:
        share = f"{worst['reconstructed']:.0%}" if worst["reconstructed"] > 0 else "none"
        faults.append(f"it reconstructs {share} of the variance in layer {worst['layer']}")
    if splice["intact"] >= LEAST_TO_LOSE and splice["spliced"] < LEAST_ACCURACY_KEPT * splice["intact"]:
        faults.append(f"splicing it in takes accuracy from {splice['intact']:.0%} to {splice['spliced']:.0%}")
    if faults:
        yield (
            f"The dictionary fits this task badly: {', and '.join(faults)}."
            " Its features may miss much of what the model computes."
        )
    if any(row["reads"].startswith("block") for row in layers):
        yield (
            "Features of the residual stream restate what earlier heads, MLPs and features wrote,"
            " so their direct logits overlap and do not add up."
        )


def splicing(catalog: Catalog, run: Run) -> str:
    [splice] = catalog.sql("FROM splices WHERE run = $run", run=run.run)
    return (
        f"Accuracy with its reconstruction spliced in: {splice['spliced']:.1%}, against {splice['intact']:.1%}"
        f" intact, on {splice['prompts']:,} prompts"
    )


def fit_report(catalog: Catalog, run: Run) -> Iterator[str]:
    if run.dictionary:
        yield from (printable(f"Dictionary: {run.dictionary}"), splicing(catalog, run))
        yield from (LEGEND, fit_table(catalog, run).to_table())
