"""Commands that compose, list and export bags."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from neuroncat.app.commands import legends
from neuroncat.app.commands.options import (
    DB,
    PLACE,
    BagName,
    Db,
    Device,
    Format,
    FormatOption,
    MovedModel,
    OtherRun,
    Output,
    Overwrite,
    RunOption,
    Seed,
    check_printable,
    open_catalog,
    save,
    say,
    show,
    show_of_run,
)
from neuroncat.catalog.errors import NeedsModelError, NeuroncatError

commands = Typer()
bag = Typer(help="Compose and manage bags: named sets of neurons.", no_args_is_help=True)
commands.add_typer(bag, name="bag")


@bag.command()
def create(
    name: BagName,
    where: Annotated[
        str | None,
        Option(
            metavar="CONDITION", help="The neurons with a label that meets SQL on the view neuron_labels."
        ),
    ] = None,
    for_: Annotated[
        str | None,
        Option(
            "--for",
            metavar="CONDITION",
            help="The neurons that raise the answers of some prompts: 'ends in 7', or SQL.",
        ),
    ] = None,
    prompt: Annotated[
        str | None, Option(help="The neurons that are active on one prompt, such as '36 + 59'.")
    ] = None,
    neurons: Annotated[
        str | None, Option(help="These neurons, as layer:neuron, such as '31:12, 30:7'.")
    ] = None,
    union: Annotated[str | None, Option(metavar="BAG,BAG", help="The neurons in any of these bags.")] = None,
    intersection: Annotated[str | None, Option(metavar="BAG,BAG", help="Those in all of them.")] = None,
    difference: Annotated[str | None, Option(metavar="BAG,BAG", help="Those in only the first.")] = None,
    place: Annotated[
        int | None, Option(help=f"{PLACE} Default: 0 for --for and --neurons, else every place.")
    ] = None,
    limit: Annotated[
        int | None,
        Option(help="Keep only this many, the most important first. Default: 50 for --for and --prompt."),
    ] = None,
    run: RunOption = None,
    overwrite: Overwrite = False,
    db: Db = DB,
) -> None:
    """Make a bag, and save it.

    Choose its neurons with exactly one of --for, --where, --prompt, --neurons, --union, --intersection and
    --difference.
    """
    from neuroncat.catalog import compose
    from neuroncat.catalog.bags import load_bag

    catalog = open_catalog(db)
    ways = {"where": where, "for": for_, "prompt": prompt, "neurons": neurons}
    ways |= {"union": union, "intersection": intersection, "difference": difference}
    given = [(way, text) for way, text in ways.items() if text is not None]
    if len(given) != 1:
        raise NeuroncatError(f"give exactly one of --{', --'.join(ways)}")
    [(way, text)] = given
    if choose := {"where": compose.where, "for": compose.for_prompts, "prompt": compose.for_prompt}.get(way):
        made = choose(catalog, text, run, place, limit)
    elif way == "neurons":
        made = compose.of_neurons(catalog, compose.parse_neurons(text, place or 0), run).narrowed(None, limit)
    else:
        names = [part.strip() for part in text.split(",")]
        made = compose.combine(way, [load_bag(catalog, each) for each in names]).narrowed(place, limit)
    if run is not None and catalog.run(run) != made.run:
        raise NeuroncatError(f"these bags belong to run {made.run.run}, not to run {run}")
    save(catalog, name, made, overwrite)


@bag.command()
def shrink(
    name: BagName,
    new: Annotated[str, Argument(help="The smaller bag's name.")],
    fall: Annotated[
        float, Option(help="The share of the matching right answers that it must take away.")
    ] = 0.8,
    on: Annotated[
        str | None, Option(metavar="CONDITION", help="The prompts that count as matching, in words or SQL.")
    ] = None,
    sample: Annotated[
        int, Option(help="Prompts to choose the size on, and of each kind to judge it on.")
    ] = 100,
    seed: Seed = 0,
    model: MovedModel = None,
    device: Device = None,
    overwrite: Overwrite = False,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Find how few of a bag's neurons the model depends on.

    It saves the fewest of the bag's first neurons whose ablation loses the share --fall of the right answers,
    and tests that smaller bag on held-out prompts.
    """
    from neuroncat.catalog.bags import check_bag_name, load_bag, save_bag
    from neuroncat.catalog.rescue import store
    from neuroncat.catalog.store.file import check_can_store
    from neuroncat.catalog.writer import write_run

    catalog = open_catalog(db)
    check_can_store(catalog.path)
    check_bag_name(catalog, new, overwrite)
    whole = load_bag(catalog, name)
    from neuroncat.ingest import Subject, ablate, shrink

    subject = Subject(catalog, whole.run, model, device=device)
    found = shrink(catalog, whole, fall, on=on, sample=sample, seed=seed, subject=subject)
    smaller = store(
        catalog,
        "bag",
        lambda target: save_bag(target, new, found, overwrite),
        lambda spare: write_run(spare, whole.run, {}),
    )
    say(
        f"Saved bag {new}: the first {len(smaller):,} of {len(whole):,} {whole.run.unit}s. On held-out prompts:"
    )
    rows = ablate(catalog, smaller, on=on, sample=sample, seed=seed, subject=subject)
    show_of_run(catalog, whole.run, rows, form, legends.ABLATION)


@bag.command("import")
def import_(
    name: BagName,
    file: Annotated[
        Path, Argument(help="An exported JSON bag, or a CSV or JSON list with layer and neuron.")
    ],
    place: Annotated[int | None, Option(help="For a list without a place column. Default: 0.")] = None,
    run: RunOption = None,
    overwrite: Overwrite = False,
    db: Db = DB,
) -> None:
    """Read a bag from a file."""
    from neuroncat.catalog.importing import read_bag

    catalog = open_catalog(db)
    save(catalog, name, read_bag(catalog, file, run, place), overwrite)


@bag.command("list")
def list_(form: FormatOption = Format.table, db: Db = DB) -> None:
    """List the bags, and how each was made."""
    from neuroncat.catalog.bags import list_bags

    show(list_bags(open_catalog(db)), form)


@bag.command("show")
def show_(name: BagName, form: FormatOption = Format.table, db: Db = DB) -> None:
    """Show a bag's neurons, and where their labels are active."""
    from neuroncat.catalog.bags import coverage, load_bag, show_bag
    from neuroncat.catalog.bags.editing import editions
    from neuroncat.catalog.store.rows import printable

    catalog = open_catalog(db)
    loaded = load_bag(catalog, name)
    show_of_run(catalog, loaded.run, show_bag(catalog, loaded), form)
    if form == Format.table:
        grid = coverage(catalog, loaded)
        counts = grid.values[~grid.missing]
        print(printable(f"Run {loaded.run.run}; made from: {loaded.recipe}"))
        for line in loaded.note.splitlines():
            print(printable(f"Note: {line}"))
        for row in editions(catalog, name):
            print(
                printable(
                    f"Earlier results are under {row['bag']}, which has {row['neurons']:,} {loaded.run.unit}s."
                )
            )
        print(
            f"Its labels are active on {(counts > 0).mean():.0%} of prompts,"
            f" from {counts.min():.0f} to {counts.max():.0f} on each. A denser cell has more."
        )
        print(grid.sketch(), end="")


@bag.command()
def delete(name: BagName, db: Db = DB) -> None:
    """Remove a bag, with its earlier versions and their results."""
    from neuroncat.catalog.bags import delete_bag

    delete_bag(open_catalog(db), name)
    say(f"Deleted bag {name}.")


@commands.command()
def export(
    name: BagName,
    form: Annotated[
        str | None,
        Option(
            "--format",
            help="json, csv, parquet, markdown, latex, neuronpedia, or a script: transformer-lens, nnsight, hooks."
            " Default: json; for a file, as its ending says.",
        ),
    ] = None,
    output: Output = None,
    experiment: Annotated[
        bool,
        Option(
            "--experiment",
            help="Add the latest ablation's prompts, controls and accuracy; ablate if there is none.",
        ),
    ] = False,
    run: OtherRun = None,
    model: MovedModel = None,
    device: Device = None,
    overwrite: Overwrite = False,
    db: Db = DB,
) -> None:
    """Write a bag for use in other tools."""
    from neuroncat.catalog.export import export_bytes, format_for
    from neuroncat.catalog.store.paths import check_new, drafting

    form = form and form.lower()
    if output:
        check_new(output, overwrite)
    form = format_for(output, form) if output else check_printable(form or "json")
    catalog = open_catalog(db)
    try:
        content = export_bytes(catalog, name, form, run, experiment)
    except NeedsModelError:
        from neuroncat.ingest import ablate

        ablate(catalog, name, run=run, model=model, device=device)
        content = export_bytes(catalog, name, form, run, experiment)
    if output:
        with drafting(output, overwrite) as draft:
            draft.write_bytes(content)
    else:
        sys.stdout.buffer.write(content)
