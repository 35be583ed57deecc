"""Commands that test claims on the model."""

from contextlib import suppress
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from neuroncat.app.commands.options import (
    DB,
    BagName,
    Db,
    Device,
    Format,
    FormatOption,
    MovedModel,
    OtherRun,
    Place,
    RunOption,
    Seed,
    numbers,
    open_catalog,
    say,
    show,
    without_pandas,
)
from neuroncat.catalog.errors import NeedsModelError

commands = Typer()


@commands.command()
def ablate(
    name: BagName,
    on: Annotated[str | None, Option(metavar="CONDITION", help="The prompts that count as matching.")] = None,
    mode: Annotated[Literal["mean", "zero"], Option(help="What the neurons are set to.")] = "mean",
    sizes: Annotated[str | None, Option(help="Such as 5,10,25,50: ablate the first so many.")] = None,
    sample: Annotated[int, Option(help="Held-out prompts that match, and as many others.")] = 100,
    seed: Seed = 0,
    run: OtherRun = None,
    model: MovedModel = None,
    device: Device = None,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Remove a bag's neurons, and compare the damage with two controls."""
    chosen = None if sizes is None else numbers(sizes, "--sizes")
    from neuroncat.ingest import ablate

    rows = ablate(
        open_catalog(db),
        name,
        on=on,
        mode=mode,
        sizes=chosen,
        sample=sample,
        seed=seed,
        run=run,
        model=model,
        device=device,
    )
    show(rows, form)


@commands.command()
def steer(
    name: BagName,
    to: Annotated[str, Option(help="The chosen value, or several: 3, or 0,1,2.")],
    variable: Annotated[str, Option(help="A SQL expression of the result.")] = "result % 10",
    sample: Annotated[int, Option(help="Held-out prompts for each value.")] = 100,
    seed: Seed = 0,
    run: OtherRun = None,
    model: MovedModel = None,
    device: Device = None,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Shift a bag's neurons towards a chosen value, and count how often the model follows."""
    chosen = numbers(to, "--to")
    from neuroncat.ingest import steer

    show(
        steer(
            open_catalog(db),
            name,
            chosen,
            variable,
            sample=sample,
            seed=seed,
            run=run,
            model=model,
            device=device,
        ),
        form,
    )


@commands.command()
def explain(
    prompt: Annotated[str, Argument(help="Such as '36 + 59'.")],
    live: Annotated[bool, Option("--live", help="Run the model, to cover every neuron and head.")] = False,
    count: Annotated[int, Option(help="Neurons to show that raised a token, and that lowered it.")] = 5,
    run: RunOption = None,
    model: MovedModel = None,
    device: Device = None,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Show which neurons raised and lowered each token of the model's answer."""
    from neuroncat.catalog import explain as stored

    catalog, explanation = open_catalog(db), None
    with suppress(NeedsModelError), without_pandas():
        explanation = None if live else stored.explain(catalog, prompt, run)
    if explanation is None:
        from neuroncat.ingest import explain

        explanation = explain(catalog, prompt, run, live=True, model=model, device=device)
    with without_pandas():
        if form == Format.table:
            print(explanation.describe(catalog, count), end="")
        else:
            show(explanation.rows(catalog, count), form)


@commands.command()
def record(
    neurons: Annotated[list[str], Argument(help="Such as 31:12 30:7 (layer:neuron).")],
    place: Place = 0,
    run: RunOption = None,
    model: MovedModel = None,
    device: Device = None,
    db: Db = DB,
) -> None:
    """Add the grids of more neurons to a run. It takes one sweep, so name all that you want."""
    from neuroncat.catalog.compose import parse_neurons

    wanted = parse_neurons(" ".join(neurons), place)
    from neuroncat.ingest import record

    added = record(open_catalog(db), wanted, run, model=model, device=device)
    say(f"Recorded {len(added)} grids; {len(set(wanted)) - len(added)} were there already.")
