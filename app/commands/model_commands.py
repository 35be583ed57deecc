"""Commands that test claims on the model."""

import re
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
    say_left_out,
    show,
)

commands = Typer()


@commands.command()
def ablate(
    name: BagName,
    on: Annotated[str | None, Option(metavar="CONDITION", help="The prompts that count as matching.")] = None,
    mode: Annotated[
        Literal["mean", "zero", "clamp", "scale"],
        Option(help="Set the neurons to their mean, to zero or to --value, or multiply them by --value."),
    ] = "mean",
    value: Annotated[float | None, Option(help="For clamp and scale.")] = None,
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
        value=value,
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
    to: Annotated[str, Option(help="The chosen value, or several: 3, 0,1,2 or Friday.")],
    variable: Annotated[
        str | None,
        Option(help="A SQL expression of a, b and result.", show_default="result % 10; for words, result"),
    ] = None,
    mode: Annotated[
        Literal["clamp", "shift"],
        Option(help="Set the neurons to their mean under the value, or add the gap to it."),
    ] = "clamp",
    scale: Annotated[float, Option(help="Multiplies the gap.")] = 1.0,
    sample: Annotated[int, Option(help="Held-out prompts for each value.")] = 100,
    seed: Seed = 0,
    run: OtherRun = None,
    model: MovedModel = None,
    device: Device = None,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Move a bag's neurons towards a chosen value, and count how often the model follows."""
    chosen = [value for value in re.split(r",|(?<=\d)\s+(?=-?\d)", to) if value.strip()]
    from neuroncat.ingest import steer

    show(
        steer(
            open_catalog(db),
            name,
            chosen,
            variable,
            mode=mode,
            scale=scale,
            sample=sample,
            seed=seed,
            run=run,
            model=model,
            device=device,
        ),
        form,
    )


@commands.command()
def replay(
    name: Annotated[str | None, Argument(metavar="[BAG]", help="Use only this bag's labels.")] = None,
    place: Annotated[int | None, Option(help="Only this answer token, counted from the end.")] = None,
    labels: Annotated[
        str | None,
        Option(help="Also keep only the best so many labels.", show_default="25,100,300; for a bag, none"),
    ] = None,
    layers: Annotated[str | None, Option(help="Replace only these layers' neurons: 24,25,26.")] = None,
    sample: Annotated[int, Option(help="Held-out prompts.")] = 200,
    seed: Seed = 0,
    run: RunOption = None,
    model: MovedModel = None,
    device: Device = None,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Replace every neuron by what its labels predict, and see if the model still answers."""
    sizes = None if labels is None else numbers(labels, "--labels")
    from neuroncat.catalog.usage import REPLAY_LEGEND
    from neuroncat.ingest import replay

    rows = replay(
        open_catalog(db),
        name,
        place=place,
        labels=sizes,
        layers=None if layers is None else numbers(layers, "--layers"),
        sample=sample,
        seed=seed,
        run=run,
        model=model,
        device=device,
    )
    show(rows, form)
    say(REPLAY_LEGEND)


@commands.command()
def explain(
    prompt: Annotated[str, Argument(help="Such as '36 + 59', or any task's two values: 'Monday, 3'.")],
    live: Annotated[bool, Option("--live", help="Run the model, to cover every neuron and head.")] = False,
    count: Annotated[int, Option(help="Neurons to show that raised a token, and that lowered it.")] = 5,
    run: RunOption = None,
    model: MovedModel = None,
    device: Device = None,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Show which neurons raised and lowered each token of the model's answer."""
    from neuroncat.catalog.explain import Explanation, stored_or_live

    def from_model() -> Explanation:
        from neuroncat.ingest import explain

        return explain(catalog, prompt, run, live=True, model=model, device=device)

    catalog = open_catalog(db)
    explanation = stored_or_live(catalog, prompt, run, live, from_model)
    if form == Format.table:
        print(explanation.describe(catalog, count), end="")
    else:
        show(explanation.rows(catalog, count), form)
        say_left_out(catalog, explanation.run)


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
