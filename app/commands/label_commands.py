"""Commands that look beyond a neuron's own labels."""

from typing import Annotated, Literal

from typer import Argument, Option, Typer

from neuroncat.app.commands import legends
from neuroncat.app.commands.options import (
    DB,
    Db,
    Format,
    FormatOption,
    OnePlace,
    Place,
    RunOption,
    open_catalog,
    show_of_run,
)

commands = Typer()


@commands.command()
def heuristics(
    place: OnePlace = None,
    count: Annotated[int, Option(help="How many at each place.")] = 10,
    by: Annotated[Literal["heuristic", "family"], Option(help="What to sum the labels by.")] = "heuristic",
    run: RunOption = None,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Rank the heuristics by how much they move the answer."""
    from neuroncat.catalog.usage import heuristics

    catalog = open_catalog(db)
    rows, legend = heuristics(catalog, run, place, count, by), legends.HEURISTICS
    if form == Format.table and by == "heuristic":  # in words, and last, since they may be long
        figures = [name for name in rows.columns if name not in ("heuristic", "description")]
        rows, legend = rows.select(*figures, "description"), legend + legends.MEASURED
    show_of_run(catalog, catalog.run(run), rows, form, legend)


@commands.command()
def similar(
    neuron: Annotated[str, Argument(help="Such as 31:12 (layer:neuron).")],
    place: Place = 0,
    run: RunOption = None,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """List the neurons whose activations are most like one's."""
    from neuroncat.catalog.compose import parse_neuron
    from neuroncat.catalog.similar import similar

    catalog = open_catalog(db)
    rows = similar(catalog, *parse_neuron(neuron)[1:], place, run)
    show_of_run(catalog, catalog.run(run), rows, form, legends.SIMILAR)


@commands.command()
def clusters(
    place: Place = 0,
    below: Annotated[
        float, Option(help="Take the neurons whose labels explain less than this share of their variance.")
    ] = 0.3,
    count: Annotated[int, Option(help="How many clusters.")] = 12,
    run: RunOption = None,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Cluster the top neurons that no rule explains well.

    A cluster of like neurons may follow a kind of rule that neuroncat does not try yet.
    """
    from neuroncat.catalog.similar import clusters

    catalog = open_catalog(db)
    show_of_run(
        catalog, catalog.run(run), clusters(catalog, place, run, below, count), form, legends.CLUSTERS
    )


@commands.command()
def paper_labels(
    place: Place = 0, run: RunOption = None, form: FormatOption = Format.table, db: Db = DB
) -> None:
    """Label neurons as Nikankin and others (2024) do.

    It shows the share of top neurons that their rule labels, beside the share on shuffled activations.
    """
    from neuroncat.catalog.paper import paper_labels

    catalog = open_catalog(db)
    show_of_run(catalog, catalog.run(run), paper_labels(catalog, place, run), form, legends.PAPER_LABELS)
