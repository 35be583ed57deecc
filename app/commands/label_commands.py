"""Commands that look beyond a neuron's own labels."""

from typing import Annotated, Literal

from typer import Argument, Option, Typer

from neuroncat.app.commands.options import (
    DB,
    Db,
    Format,
    FormatOption,
    Place,
    RunOption,
    open_catalog,
    say,
    show,
)
from neuroncat.catalog.errors import NeuroncatError

commands = Typer()


@commands.command()
def heuristics(
    place: Annotated[int | None, Option(help="Only this answer token, counted from the end.")] = None,
    count: Annotated[int, Option(help="How many at each place.")] = 10,
    by: Annotated[Literal["heuristic", "family"], Option(help="What to sum the labels by.")] = "heuristic",
    run: RunOption = None,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Rank the heuristics by how much of the answer they carry."""
    from neuroncat.catalog.store.rows import Rows
    from neuroncat.catalog.usage import heuristics

    rows = heuristics(open_catalog(db), run, place, count, by)
    show(Rows(rows, [name for name in rows.columns if name != "description" or form != Format.table]), form)
    say("Figures are in logits of lead. They overlap, since a neuron and those that it feeds both count.")


@commands.command()
def similar(
    neuron: Annotated[str, Argument(help="Such as 31:12 (layer:neuron).")],
    place: Place = 0,
    run: RunOption = None,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """List the neurons whose grids are most like one neuron's."""
    from neuroncat.catalog.compose import parse_neurons
    from neuroncat.catalog.similar import similar

    first, *others = parse_neurons(neuron)
    if others:
        raise NeuroncatError("give one neuron")
    show(similar(open_catalog(db), first.layer, first.neuron, place, run), form)


@commands.command()
def clusters(
    place: Place = 0,
    below: Annotated[float, Option(help="Take neurons whose labels explain less than this.")] = 0.3,
    count: Annotated[int, Option(help="How many clusters.")] = 12,
    run: RunOption = None,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Cluster the poorly explained top neurons, to find a family that has no name yet."""
    from neuroncat.catalog.similar import clusters

    show(clusters(open_catalog(db), place, run, below, count), form)


@commands.command()
def paper_labels(
    place: Place = 0, run: RunOption = None, form: FormatOption = Format.table, db: Db = DB
) -> None:
    """Label the top neurons by the published rule, beside the same rule on shuffled activations."""
    from neuroncat.catalog.paper import paper_labels

    show(paper_labels(open_catalog(db), place, run), form)
