"""Commands that make, list and query runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from neuroncat.app.commands.options import (
    DB,
    Db,
    Device,
    Format,
    FormatOption,
    Output,
    Overwrite,
    RunOption,
    Seed,
    open_catalog,
    say,
    say_left_out,
    show,
)
from neuroncat.catalog.store.runs import DEMO_MODEL

commands = Typer()


@commands.command()
def ingest(
    model: Annotated[str, Argument(help="A hub name or a folder.")] = DEMO_MODEL,
    ops: Annotated[
        str | None, Option(help="The operators: any of add,sub,mul,div,remainder. Default: add.")
    ] = None,
    task: Annotated[
        str | None,
        Option(metavar="NAME|FILE", help="An operator, add-mod-N, larger, weekdays, months, or a TOML file."),
    ] = None,
    result: Annotated[
        str | None, Option(metavar="SQL", help="A task of your own, such as '(a + b) % 113'.")
    ] = None,
    operands: Annotated[
        str | None,
        Option(help="The values of a and b: 0-99, -9 to 9, 0-990 by 10, or 2,3,5. Default: 0-99."),
    ] = None,
    sample: Annotated[
        int | None, Option(metavar="N", help="Draw about so many prompts from a large range of operands.")
    ] = None,
    template: Annotated[
        str | None,
        Option(
            help="bare, spaced, few-shot, worded, or text with {a}, {op} and {b}. Default: the most accurate.",
        ),
    ] = None,
    revision: Annotated[
        str | None, Option(help="Hub branches, tags or commits, separated by commas.")
    ] = None,
    adapter: Annotated[str | None, Option(help="A LoRA adapter: a hub name or a folder.")] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="NAME|FOLDER", help="For a model that comes without its tokenizer.")
    ] = None,
    dictionary: Annotated[
        str | None,
        Option(metavar="NAME|FOLDER", help="Catalog the features of sparse autoencoders or transcoders."),
    ] = None,
    no_start_token: Annotated[
        bool, Option("--no-start-token", help="Put no start (BOS) token before the prompts.")
    ] = False,
    untrained: Annotated[
        bool, Option("--untrained", help="Measure the same architecture with random weights, as a control.")
    ] = False,
    chat: Annotated[bool, Option("--chat", help="Wrap each prompt in the model's chat template.")] = False,
    device: Device = None,
    dtype: Annotated[str | None, Option(help="float32, bfloat16 or float16.")] = None,
    top: Annotated[
        int | None,
        Option(help="For how many neurons a layer to store the activation on every prompt. Default: 200."),
    ] = None,
    name: Annotated[str | None, Option(help="The run's name.")] = None,
    like: Annotated[
        str | None,
        Option(
            metavar="RUN",
            help="Use another run's prompts, held-out half and top neurons, to compare with it.",
        ),
    ] = None,
    seed: Seed = 0,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Spread the runs over a Ray cluster.")] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Redo the run, dropping its bags and results.")
    ] = False,
    db: Db = DB,
) -> None:
    """Run a model on a task, and label its neurons.

    It asks the model every pair of operands, fits rules such as 'a is even' to each MLP neuron, and stores
    all of that in the catalog as a run.
    """
    from neuroncat.catalog.summary import summary
    from neuroncat.ingest import ingest

    runs = ingest(
        model,
        db,
        ops=ops,
        task=task,
        result=result,
        operands=operands,
        sample=sample,
        template=template,
        revision=revision,
        adapter=adapter,
        dictionary=dictionary,
        tokenizer=tokenizer,
        start_token=not no_start_token,
        untrained=untrained,
        chat=chat,
        device=device,
        dtype=dtype,
        top=top,
        name=name,
        like=like,
        seed=seed,
        ray=ray,
        overwrite=overwrite,
    )
    print("\n".join(summary(open_catalog(db), run) for run in runs), end="")


@commands.command()
def sql(
    query: Annotated[str, Argument(help="One SELECT.")],
    form: Annotated[
        Format | None,
        Option("--format", case_sensitive=False, help="Default: table; for a file, as its ending says."),
    ] = None,
    output: Output = None,
    overwrite: Overwrite = False,
    db: Db = DB,
) -> None:
    """Query the catalog with SQL. It only reads."""
    with (catalog := open_catalog(db)).session():
        with catalog.stream(query) as rows:
            if output:
                rows.save(output, form, overwrite)
            else:
                show(rows, form or Format.table)
        say_left_out(catalog)


@commands.command()
def runs(form: FormatOption = Format.table, db: Db = DB) -> None:
    """List the runs."""
    columns = (
        "run, model, operator, operand_lo, operand_hi, template_name, prompts, accuracy, false_label_rate"
    )
    with (catalog := open_catalog(db)).session():
        show(catalog.sql(f"SELECT {columns} FROM runs ORDER BY created, run"), form)
        say_left_out(catalog)


@commands.command()
def summary(run: RunOption = None, db: Db = DB) -> None:
    """Show a run's accuracy and its leading heuristics."""
    from neuroncat.catalog.summary import summary

    print(summary(open_catalog(db), run), end="")


@commands.command()
def merge(
    files: Annotated[list[Path], Argument(help="Other catalogs.")],
    overwrite: Annotated[
        bool,
        Option("--overwrite", help="Replace older runs of the same name or settings, and repeated results."),
    ] = False,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Add other catalogs' runs, bags and results to this one. Safe to repeat."""
    from neuroncat.catalog.merge import merge

    show(merge(open_catalog(db), *files, overwrite=overwrite), form)


@commands.command()
def delete(run: Annotated[str, Argument(help="The run's name.")], db: Db = DB) -> None:
    """Remove a run, with its bags and results."""
    from neuroncat.catalog.writer import belongings, delete_run

    catalog = open_catalog(db)
    with catalog.session(write=True):
        had = belongings(catalog, catalog.run(run))
        delete_run(catalog, run)
    say(f"Deleted run {run}, which had {had}.")
