"""A run in a few lines: how well the model does, how far to trust the labels, and what it uses."""

from collections.abc import Iterator

from neuroncat.catalog import dictionaries, usage
from neuroncat.catalog.intervals import wilson
from neuroncat.catalog.places import place_names, readable
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Rows, printable
from neuroncat.catalog.store.runs import METHOD, Run, for_unit

CANNOT_DO_BELOW = 0.1
CANNOT_DO = "This model cannot do this task. Its labels say how {unit}s respond, not how it calculates."
UNTRAINED = (
    "This is an untrained twin: its weights are random. Its labels show what the architecture alone gives."
)
OLD_METHOD = (
    "neuroncat 0.2.0 made this run. Its echoes are marked and left out, but they took the place of other labels"
    " and count in `explained`: ingest the model again before you quote it."
)

READING_COVERAGE = """\
Each token of the answer has a place, counted from the end, and is predicted with the right tokens before it.
A label is a rule that a neuron follows. Of each layer's top neurons, `top_labelled` have one, and their labels
explain `median_explained` of the variance. `false_label_rate` is how many get one from shuffled activations."""
READING_USE = """\
`contribution` estimates, in logits, how far labels raise the right token's lead over the other answer tokens.
`measured` is what is lost when a rule is taken out of its neurons, and `control` the same for random neurons.
`effect` is how much a neuron moves that lead either way. Its `contribution` is that of all its labels, while
`explained` and `when` are of its first label alone.
"""


def coverage(catalog: Catalog, run: RunName = None) -> Rows:
    """For each place: accuracy, and how many top neurons are labelled and how well, beside the control.

    Echoes do not count. A figure is None where nothing was fitted, or where an old run cannot leave them out.
    """
    run = catalog.run(run)
    return catalog.sql(
        """
        WITH labelled AS (
            SELECT DISTINCT place, layer, neuron FROM stored_labels WHERE run = $run AND is_top = true AND NOT is_echo
        ), figures AS (
            SELECT place, count(labelled.neuron) / count(*) AS top_labelled,
                if($without_echoes, median(coalesce(explained, 0)), NULL) AS median_explained
            FROM stored_neurons LEFT JOIN labelled USING (place, layer, neuron) WHERE run = $run AND is_top
                AND run NOT IN (SELECT run FROM extracts) GROUP BY place
            UNION ALL SELECT place, top_labelled, median_explained FROM extracts WHERE run = $run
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
    yield from filter(None, [catalog.left_out(run)])
    yield from dictionaries.fit_warnings(catalog, run)
    if run.untrained:
        yield UNTRAINED
    elif run.accuracy < CANNOT_DO_BELOW:
        yield CANNOT_DO.format(unit=run.unit)
    elif guess := _guess_as_good(catalog, run):
        yield guess
    if run.method < METHOD:
        yield OLD_METHOD
    for row in catalog.sql(
        "FROM places WHERE run = $run AND false_label_rate IS NULL ORDER BY place", run=run.run
    ):
        name = place_names(catalog, run)[row["place"]]
        yield f"The {name} (place {row['place']}) has too few prompts ({row['prompts']}), so no labels were fitted there."
    yield from _tokenizer_notes(catalog, run)


def important_neurons(catalog: Catalog, run: RunName = None, per_place: int = 6) -> Rows:
    """At each place, the neurons whose labels carry the most lead, with their primary labels."""
    order = "contribution DESC NULLS LAST, effect DESC, layer, neuron"
    return catalog.sql(
        f"""
        WITH chosen AS MATERIALIZED (
            SELECT place, layer, neuron, rank, contribution, effect FROM stored_neurons
            SEMI JOIN (FROM stored_labels WHERE run = $run AND turn = 1 AND NOT is_echo) USING (place, layer, neuron)
            WHERE run = $run QUALIFY row_number() OVER (PARTITION BY place ORDER BY {order})
                <= least($count, (SELECT min(top) FROM extracts WHERE run = $run))
        )
        SELECT place, layer, neuron, contribution, effect, explained,
            if(polarity > 0, 'high', 'low') AS "is", description AS "when"
        FROM (SELECT * EXCLUDE (contribution, effect) FROM neuron_labels WHERE run = $run AND turn = 1)
        JOIN chosen USING (place, layer, neuron, rank)
        ORDER BY place, {order}
        """,
        run=catalog.run(run).run,
        count=per_place,
    )


def summary(catalog: Catalog, run: RunName = None) -> str:
    with catalog.session():
        run = catalog.run(run)
        names, neurons = place_names(catalog, run), important_neurons(catalog, run)
        whose = "the task's own" if run.template_chosen else "your own"
        lines = [
            printable(f"Run {run.run}: {run.model}, {catalog.task(run)}"),
            f"Template: {run.template_name or whose}, {run.template!r}",
            f"Accuracy: {run.accuracy:.1%} of {run.prompts:,} prompts",
            *warnings(catalog, run),
            *dictionaries.fit_report(catalog, run),
            "",
            for_unit(READING_COVERAGE, run.unit),
            readable(coverage(catalog, run), names).to_table(),
            *([for_unit(READING_USE, run.unit)] if neurons else []),
        ]
        for place, name in usage.open_places(catalog, run).items():
            if run.method > 1 and (used := usage.heuristics(catalog, run, place, count=5)):
                columns = "contribution", "measured", "control", "labels", "description"
                lines += [
                    f"The heuristics that carry {name}:",
                    Rows(used, columns).to_table(),
                ]
            if leading := [row for row in neurons if row["place"] == place]:
                lines += [
                    f"The leading {run.unit}s for {name}:",
                    readable(Rows(leading, neurons.columns[1:]), names, run.unit).to_table(),
                ]
    return "\n".join(
        lines + [f"No {run.unit} follows a rule.\n"] * (run.false_label_rate is not None and not neurons)
    )


def _guess_as_good(catalog: Catalog, run: Run) -> str | None:
    """Where a task has few answers, an accuracy that looks fair may be no more than chance."""
    query = (
        "SELECT answer, count(*) AS count FROM prompts WHERE run = $run GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 1"
    )
    [commonest] = catalog.sql(query, run=run.run)
    if run.accuracy > wilson(commonest["count"], run.prompts)[1]:
        return None
    return (
        f"Always answering {commonest['answer']!r} would get {commonest['count'] / run.prompts:.0%} right,"
        " and this model does not clearly beat that."
    )


def _tokenizer_notes(catalog: Catalog, run: Run) -> Iterator[str]:
    [found] = catalog.sql(
        """
        SELECT (SELECT max(length(trim(token))) FROM tokens WHERE run = $run AND is_answer) AS widest,
            avg((token = ' ' AND predicted_id != answer_id)::INT) AS spaces
        FROM predictions JOIN prompts USING (run, a, b) JOIN tokens USING (run)
        WHERE run = $run AND place = len(answer_ids) - 1 AND token_id = predicted_id
        """,
        run=run.run,
    )
    if found["spaces"] > 0.5:
        yield "It mostly writes a space where the answer should begin: try the template with a space at its end."
    if found["widest"] > 1 and run.places > 1 and not catalog.task(run).answers:
        yield "Answers split into tokens of several digits, so a place is a token and not a digit."
