"""Commands that run the published experiments, and that compare runs."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from neuroncat.app.commands.options import (
    DB,
    Db,
    Device,
    Format,
    FormatOption,
    OnePlace,
    Overwrite,
    RunOption,
    Seed,
    open_catalog,
    say,
    show,
)
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.studies.plans import SAMPLE, STUDIES, make_plans

commands = Typer()
REPORT = Path("neuroncat-report.html")
LISTED = 40
# \b keeps the lines of a help text as they are.
_LISTING = "\b\n" + "\n".join(f"{study.name:<19} {study.question}" for study in STUDIES.values())


@commands.command(epilog=_LISTING)
def study(
    name: Annotated[str, Argument(metavar="NAME", help="One of those below, or all.")],
    run: RunOption = None,
    pairs: Annotated[
        Path | None,
        Option(metavar="FILE", help="A CSV of prompt, counterfactual, answer and counterfactual_answer."),
    ] = None,
    model: Annotated[
        str | None,
        Option(
            help="Where the run's model has moved, or a model for the pairs. Default: the run's.",
        ),
    ] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="NAME|FOLDER", help="If it is not that model's own.")
    ] = None,
    revision: Annotated[str | None, Option(help="The hub revision of the pairs' model.")] = None,
    dtype: Annotated[str | None, Option(help="For that model: float32, bfloat16 or float16.")] = None,
    sample: Annotated[int, Option(help="Training pairs or prompts, and as many held-out ones.")] = SAMPLE,
    top: Annotated[
        int | None,
        Option(help="How many components are patched exactly, or key heads or heuristics are taken."),
    ] = None,
    heads: Annotated[
        str | None, Option(help="As layer.head, such as 9.9,10.0. Default: those that help the answer most.")
    ] = None,
    to: Annotated[
        str | None,
        Option(
            help="For path-patching, where the paths end: logits; or queries, keys or values of --heads. Default: logits."
        ),
    ] = None,
    senders: Annotated[
        str | None, Option(help="For path-patching, where they start: heads or mlps. Default: heads.")
    ] = None,
    mode: Annotated[str | None, Option(help="Set neurons to their mean, or to zero. Default: mean.")] = None,
    from_layer: Annotated[int | None, Option(help="The first layer of neurons. Default: the middle.")] = None,
    report: Annotated[
        Path | None,
        Option("--report", "-o", metavar="FILE", help=f"Write an HTML report. Default: for all, {REPORT}."),
    ] = None,
    seed: Seed = 0,
    device: Device = None,
    overwrite: Overwrite = False,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Run a published experiment, and store its result.

    It works on a run, or on a file of your own pairs of prompts.
    """
    from neuroncat.catalog.store import paths
    from neuroncat.catalog.tasks.pairs import PairsFile

    options = {"sample": sample, "seed": seed, "top": top, "heads": heads, "to": to, "senders": senders}
    options |= {"mode": mode, "from_layer": from_layer}
    # Mistakes are found before the seconds that torch takes to import.
    make_plans(name, pairs is not None, **options)
    if pairs:
        PairsFile.read(pairs)
    if report := report or (REPORT if name == "all" else None):
        paths.check_new(report, overwrite)
    from neuroncat.ingest.studies import study

    where = {"pairs": pairs, "model": model, "tokenizer": tokenizer}
    where |= {"revision": revision, "dtype": dtype, "device": device}
    results = study(open_catalog(db), name, run, overwrite=overwrite, **where, **options)  # type: ignore[arg-type]
    if form == Format.table:
        print("\n".join(result.describe() for result in results), end="")
    else:
        for note in dict.fromkeys(note for result in results for note in result.notes):
            say(note)
        named = Rows({"study": result.title, **row} for result in results for row in result.rows)
        show(named if name == "all" else results[0].rows, form)
    if report:
        from neuroncat.app.report import report_html

        paths.write_text(report, report_html(results), overwrite)
        say(f"Wrote {report}.")


@commands.command()
def compare(
    names: Annotated[
        list[str], Argument(metavar="RUN RUN...", help="Runs, or pairs files that were studied.")
    ],
    what: Annotated[
        Literal["overlap", "neurons", "timeline", "use", "features"] | None,
        Option(
            "--show",
            help="overlap: what two runs share. neurons: which kept their label. timeline: when each heuristic appears."
            " use: a run beside its untrained twin. features: a dictionary's features beside neurons."
            " Default: the one that suits the runs.",
        ),
    ] = None,
    place: OnePlace = None,
    top: Annotated[int | None, Option(help="Top neurons a layer. Default: those with grids.")] = None,
    related: Annotated[bool, Option("--related", help="One model was trained from the other.")] = False,
    form: FormatOption = Format.table,
    db: Db = DB,
) -> None:
    """Compare the heads, neurons and heuristics of runs.

    It needs no model.
    """
    from neuroncat.catalog.compare import compare

    found = compare(open_catalog(db), names, what, place, top, related)
    for note in found.notes:
        say(note)
    if form == Format.table and what == "neurons" and len(found.rows) > LISTED:
        say(f"These are the {LISTED} that matter most: --format csv gives all {len(found.rows):,}.")
        found = replace(found, rows=Rows(sorted(found.rows, key=_weight)[:LISTED]))
    show(found.table if form == Format.table else found.rows, form)


def _weight(row: Row) -> float:
    return -(row.get("effect_before") or row.get("contribution") or 0)
