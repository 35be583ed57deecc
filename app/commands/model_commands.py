"""Commands that test claims on the model."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from neuroncat.app.commands import legends
from neuroncat.app.commands.options import (
    DB,
    BagName,
    Db,
    Device,
    Format,
    FormatOption,
    MovedModel,
    OnePlace,
    OtherRun,
    Place,
    RunOption,
    Seed,
    numbers,
    open_catalog,
    say,
    say_left_out,
    show,
    show_of_run,
)

if TYPE_CHECKING:
    from neuroncat.catalog.store.reader import Catalog
    from neuroncat.catalog.store.runs import Run

commands = Typer()


def _catalog_and_run(db: Path, bag: str | None, run: str | None) -> "tuple[Catalog, Run]":
    """Before the seconds that torch takes to import, so that a wrong name fails at once."""
    from neuroncat.catalog.bags import load_bag

    catalog = open_catalog(db)
    of_bag = None if bag is None else load_bag(catalog, bag).run
    return catalog, catalog.run(of_bag if run is None else run)


@commands.command()
def ablate(
    name: BagName,
    on: Annotated[
        str | None,
        Option(
            metavar="CONDITION",
            help="The prompts that count as matching, as 'ends in 7' or SQL. Default: the bag's own.",
        ),
    ] = None,
    mode: Annotated[
        Literal["mean", "zero", "clamp", "scale"],
        Option(help="Set the neurons to their mean, to zero or to --value, or multiply them by --value."),
    ] = "mean",
    value: Annotated[float | None, Option(help="For clamp and scale.")] = None,
    sizes: Annotated[
        str | None, Option(help="Ablate only the bag's first so many neurons, for each of these: 5,10,25.")
    ] = None,
    sample: Annotated[int, Option(help="Held-out prompts that match, and as many others.")] = 100,
    seed: Seed = 0,
    run: OtherRun = None,
    model: MovedModel = None,
    device: Device = None,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Ablate a bag's neurons, beside two controls.

    If the bag does what its labels say, accuracy falls on the matching prompts, and less on the others or
    under the controls.
    """
    chosen = None if sizes is None else numbers(sizes, "--sizes")
    catalog, used = _catalog_and_run(db, name, run)
    from neuroncat.ingest import ablate

    rows = ablate(
        catalog,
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
    show_of_run(catalog, used, rows, form, legends.ABLATION)


@commands.command()
def steer(
    name: BagName,
    to: Annotated[str, Option(help="The chosen value, or several: 3, 0,1,2 or Friday.")],
    variable: Annotated[
        str | None,
        Option(help="A SQL expression of a, b and result. Default: result % 10; for words, result."),
    ] = None,
    mode: Annotated[
        Literal["clamp", "shift"],
        Option(
            help="Set the neurons to their mean for the chosen value, or add that less their mean for the true one."
        ),
    ] = "clamp",
    scale: Annotated[float, Option(help="Multiplies the difference between the two means.")] = 1.0,
    sample: Annotated[int, Option(help="Held-out prompts for each value.")] = 100,
    seed: Seed = 0,
    run: OtherRun = None,
    model: MovedModel = None,
    device: Device = None,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Steer the answer by setting a bag's neurons.

    Each neuron gets its mean activation on the prompts that have the chosen value, such as a units digit of
    3. It counts how often the answer then has that value.
    """
    chosen = [value for value in re.split(r",|(?<=\d)\s+(?=-?\d)", to) if value.strip()]
    catalog, used = _catalog_and_run(db, name, run)
    from neuroncat.ingest import steer

    rows = steer(
        catalog,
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
    )
    show_of_run(catalog, used, rows, form, legends.STEERING)


@commands.command()
def replay(
    name: Annotated[str | None, Argument(metavar="BAG", help="Use only this bag's labels.")] = None,
    place: OnePlace = None,
    labels: Annotated[
        str | None,
        Option(
            help="Also replay only so many labels, those of the largest contribution. Default: 25,100,300; for a bag, none."
        ),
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
    """Test whether the labels are enough to give the answer.

    It replaces every neuron's activation by what its labels predict, and measures the accuracy on held-out
    prompts.
    """
    sizes = None if labels is None else numbers(labels, "--labels")
    catalog, used = _catalog_and_run(db, name, run)
    from neuroncat.ingest import replay

    rows = replay(
        catalog,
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
    for row in rows if form == Format.table else ():
        row["place"] = "whole answer" if row["place"] is None else row["place"]
        row["labels"] = row["labels"] or (None if row["arm"] in ("intact", "means") else "all")
    show_of_run(catalog, used, rows, form, legends.REPLAY)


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
    """Show which neurons raised and lowered one answer's logits."""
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
    """Store more neurons' activations on every prompt.

    An ingest stores these grids only for the top neurons. It takes one pass over the prompts, so name all the
    neurons that you want.
    """
    from neuroncat.catalog.compose import parse_neurons

    wanted = parse_neurons(" ".join(neurons), place)
    from neuroncat.ingest import record

    added = record(open_catalog(db), wanted, run, model=model, device=device)
    say(f"Recorded {len(added)} grids; {len(set(wanted)) - len(added)} were there already.")
