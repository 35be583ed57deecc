"""A run in a few lines: how well the model does, how far to trust the labels, and the neurons that matter."""

from collections.abc import Iterator

from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Rows, printable
from neuroncat.catalog.store.runs import Run

CANNOT_DO_BELOW = 0.1
CANNOT_DO = "This model cannot do this task. Its labels say how neurons respond, not how it calculates."


def coverage(catalog: Catalog, run: RunName = None) -> Rows:
    """For each place: accuracy, and how many top neurons are labelled and how well, beside the control."""
    return catalog.sql(
        """
        SELECT place, prompts, accuracy, top_labelled, median_explained, false_label_rate
        FROM places LEFT JOIN (
            SELECT place, count(explained) / count(*) AS top_labelled, median(coalesce(explained, 0)) AS median_explained
            FROM stored_neurons JOIN runs USING (run) WHERE run = $run AND rank <= top GROUP BY place
        ) USING (place)
        WHERE run = $run ORDER BY place
        """,
        run=catalog.run(run).run,
    )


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
    if run.accuracy < CANNOT_DO_BELOW:
        lines.append(CANNOT_DO)
    lines += _tokenizer_notes(catalog, run)
    lines += ["", "Place 0 is the last answer token.", coverage(catalog, run).to_table()]
    if neurons := important_neurons(catalog, run):
        return "\n".join([*lines, "The labelled neurons with the largest effects:", neurons.to_table()])
    reason = "there are too few prompts" if run.false_label_rate is None else "none follows a rule"
    return "\n".join([*lines, f"No neuron is labelled: {reason}.\n"])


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
        yield "Answers split into tokens of several digits, so a place is not one column, and labels can reflect the split."
