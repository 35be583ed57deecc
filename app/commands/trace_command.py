"""The command that traces one answer."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from neuroncat.app.commands.options import (
    DB,
    PLACE,
    Db,
    Device,
    Format,
    FormatOption,
    MovedModel,
    RunOption,
    Seed,
    open_catalog,
    save,
    say,
    show,
)

commands = Typer()


@commands.command()
def trace(
    prompt: Annotated[str, Argument(help="Such as '36 + 59'.")],
    place: Annotated[
        int | None,
        Option(help=f"{PLACE} Default: the first wrong token, or else 0."),
    ] = None,
    nodes: Annotated[int, Option(help="How many heads and neurons the graph has.")] = 30,
    svg: Annotated[Path | None, Option(metavar="FILE", help="Also draw the graph.")] = None,
    neuronpedia: Annotated[
        Path | None, Option(metavar="FILE", help="Also write Neuronpedia's graph JSON.")
    ] = None,
    bag: Annotated[str | None, Option(metavar="NAME", help="Also save its neurons as a bag.")] = None,
    seed: Seed = 0,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Trace again, and replace the files and the bag if they exist.")
    ] = False,
    run: RunOption = None,
    model: MovedModel = None,
    device: Device = None,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Trace one token of an answer through heads and neurons.

    It gives a small attribution graph, from the operands to the token's logit.
    """
    from neuroncat.app.trace_drawing import trace_svg
    from neuroncat.catalog.bags import check_bag_name
    from neuroncat.catalog.store.paths import check_new, write_text
    from neuroncat.catalog.traces.graph_file import neuronpedia_graph
    from neuroncat.catalog.traces.requests import TraceRequest

    catalog = open_catalog(db)
    request = TraceRequest.of(catalog, prompt, run, place, nodes, seed)
    for path in filter(None, (svg, neuronpedia)):
        check_new(path, overwrite)
    if bag is not None:
        check_bag_name(catalog, bag, overwrite)
    if overwrite or not (found := request.stored(catalog)):
        from neuroncat import ingest

        found = ingest.trace(
            catalog,
            prompt,
            run,
            place=place,
            nodes=nodes,
            seed=seed,
            overwrite=overwrite,
            model=model,
            device=device,
        )
    if form == Format.table:
        print(found.describe(), end="")
    else:
        show(found.edges, form)
        for line in (found.headline, *found.check_rows().to_table().splitlines()):
            say(line)
    if svg:
        write_text(svg, trace_svg(catalog, found), overwrite)
    if neuronpedia:
        write_text(neuronpedia, neuronpedia_graph(found), overwrite)
    if bag is not None:
        unit, members = found.run.unit, found.as_bag(catalog)
        if members:
            save(catalog, bag, members, overwrite)
        else:
            say(
                f"Bag {bag} is not saved: the trace has no {unit} where the answer is predicted. Try more --nodes."
            )
