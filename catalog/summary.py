"""A run in a few lines: how well the model does, how far to trust the labels, and the neurons that matter."""

from collections.abc import Iterator

from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Rows, printable
from neuroncat.catalog.store.runs import METHOD, Run

CANNOT_DO_BELOW = 0.1
CANNOT_DO = "This model cannot do this task. Its labels say how neurons respond, not how it calculates."
OLD_METHOD = (
    "neuroncat 0.2.0 made this run. Its echoes are marked and left out, but they took the place of other labels"
    " and count in `explained`: ingest the model again before you quote it."
)


def coverage(catalog: Catalog, run: RunName = None) -> Rows:
    """For each place: accuracy, and how many top neurons are labelled and how well, beside the control.

    Echoes do not count. A figure is None where nothing was fitted, or where an old run cannot leave them out.
    """
    run = catalog.run(run)
    return catalog.sql(
        """
        WITH labelled AS (
            SELECT DISTINCT place, layer, neuron FROM stored_labels WHERE run = $run AND is_top AND NOT is_echo
        ), figures AS (
            SELECT place, count(labelled.neuron) / count(*) AS top_labelled,
                if($without_echoes, median(coalesce(explained, 0)), NULL) AS median_explained
            FROM stored_neurons LEFT JOIN labelled USING (place, layer, neuron) WHERE run = $run AND is_top GROUP BY place
        )
        SELECT places.place, prompts, accuracy, top_labelled, median_explained, false_label_rate
        FROM places LEFT JOIN figures ON figures.place = places.place AND false_label_rate IS NOT NULL
        WHERE run = $run ORDER BY 1
        """,
        run=run.run,
        without_echoes=run.method > 1 or run.places == 1,
    )


def warnings(catalog: Catalog, run: Run) -> Iterator[str]:
    """What to know before reading any of a run's labels."""
    if run.accuracy < CANNOT_DO_BELOW:
        yield CANNOT_DO
    if run.method < METHOD:
        yield OLD_METHOD
    for row in catalog.sql(
        "FROM places WHERE run = $run AND false_label_rate IS NULL ORDER BY place", run=run.run
    ):
        yield f"Place {row['place']} has too few prompts ({row['prompts']}), so no labels were fitted there."
    yield from _tokenizer_notes(catalog, run)


def important_neurons(catalog: Catalog, run: RunName = None, per_place: int = 6) -> Rows:
    """The labelled neurons with the largest effects at each place, with their primary labels."""
    return catalog.sql(
        """
        SELECT place, layer, neuron, effect, explained, if(polarity > 0, 'high', 'low') AS "is", description AS "when"
        FROM neuron_labels WHERE run = $run AND is_primary
        QUALIFY row_number() OVER (PARTITION BY place ORDER BY effect DESC, layer, neuron) <= $count
        ORDER BY place, effect DESC
        """,
        run=catalog.run(run).run,
        count=per_place,
    )


def summary(catalog: Catalog, run: RunName = None) -> str:
    run = catalog.run(run)
    lines = [
        printable(f"Run {run.run}: {run.model}, {run.operator} on {run.operand_lo}-{run.operand_hi}"),
        f"Template: {run.template_name or 'your own'}, {run.template!r}",
        f"Accuracy: {run.accuracy:.1%} of {run.prompts:,} prompts",
    ]
    lines += warnings(catalog, run)
    lines += ["", "Place 0 is the last answer token.", coverage(catalog, run).to_table()]
    if neurons := important_neurons(catalog, run):
        return "\n".join([*lines, "The labelled neurons with the largest effects:", neurons.to_table()])
    return "\n".join(lines if run.false_label_rate is None else [*lines, "No neuron follows a rule.\n"])


def _tokenizer_notes(catalog: Catalog, run: Run) -> Iterator[str]:
    [found] = catalog.sql(
        """
        SELECT (SELECT max(length(trim(token))) FROM tokens WHERE run = $run AND is_answer) AS widest,
            avg((token = ' ')::INT) AS spaces
        FROM predictions JOIN prompts USING (run, a, b) JOIN tokens USING (run)
        WHERE run = $run AND place = len(answer_ids) - 1 AND token_id = predicted_id
        """,
        run=run.run,
    )
    if found["spaces"] > 0.5:
        yield "It mostly writes a space where the answer should begin: try the template with a space at its end."
    if found["widest"] > 1 and run.places > 1:
        yield "Answers split into tokens of several digits, so a place is not one column."
