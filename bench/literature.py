"""Known GPT-2 circuits, found with `neuroncat study` on generated prompts.

GPT-2 small's name movers for indirect-object identification (Wang and others 2022), the heads that feed
their queries, and how far that task shares its heads with coloured objects in GPT-2 medium (Merullo and
others 2024).
"""

import random
import tempfile
from pathlib import Path

import typer

from neuroncat import Catalog
from neuroncat.catalog.compare import compare
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.studies.results import compact
from neuroncat.ingest.studies import study

NAME_MOVERS = "9.9,9.6,10.0"
NAMES = "Mary John Tom James Dan Paul Martin Amy Sarah Anna David Laura Mark Kate Alice Peter Emma Chris"
FRAMES = (
    "When {} and {} went to the {place}, {} gave a {thing} to",
    "Then, {} and {} had a lot of fun at the {place}. {} gave a {thing} to",
    "After {} and {} went to the {place}, {} handed a {thing} to",
)
PLACES, GIFTS = "store garden school office station house", "drink ring bone basketball computer snack"
COLOURS = "red blue green yellow orange purple brown black"
OBJECTS = "pencil cup book ball necklace plate shirt lamp key bottle"


def indirect_objects(draw: random.Random) -> Row:
    """The counterfactual repeats the other name, which changes the answer and nothing else."""
    receiver, giver = draw.sample(NAMES.split(), 2)
    frame, order = draw.choice(FRAMES), draw.sample([receiver, giver], 2)
    fields = {"place": draw.choice(PLACES.split()), "thing": draw.choice(GIFTS.split())}
    return {
        "prompt": frame.format(*order, giver, **fields),
        "counterfactual": frame.format(*order, receiver, **fields),
        "answer": f" {receiver}",
        "counterfactual_answer": f" {giver}",
        "receiver": receiver,
        "giver": giver,
        "giver_again": giver,
    }


def coloured_objects(draw: random.Random) -> Row:
    """After one fixed example. The counterfactual asks about another of the objects."""

    def question(colours: list[str], things: list[str], asked: str) -> str:
        first, second, third = (
            f"{'an' if c == 'orange' else 'a'} {c} {x}" for c, x in zip(colours, things, strict=True)
        )
        return f"Q: On the table, I see {first}, {second}, and {third}. What color is the {asked}?\nA:"

    example = question(["white", "pink", "gray"], ["hat", "box", "phone"], "box") + " Pink\n"
    colours, things = draw.sample(COLOURS.split(), 3), draw.sample(OBJECTS.split(), 3)
    asked, other = draw.sample(range(3), 2)
    return {
        "prompt": example + question(colours, things, things[asked]),
        "counterfactual": example + question(colours, things, things[other]),
        "answer": f" {colours[asked].capitalize()}",
        "counterfactual_answer": f" {colours[other].capitalize()}",
        "colour": colours[asked],
        "object": things[asked],
    }


def main(sample: int = 24, medium: bool = True, keep: Path | None = None) -> None:
    """With --keep FOLDER, the pairs files and the catalog stay there."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, draw = keep or Path(scratch), random.Random(0)
        catalog, ioi, colours = (
            Catalog(folder / "literature.duckdb"),
            folder / "ioi.csv",
            folder / "colours.csv",
        )
        for path, make in ((ioi, indirect_objects), (colours, coloured_objects)):
            path.write_text(Rows(make(draw) for _ in range(2 * sample)).to_csv(), encoding="utf-8")

        def run(name: str, model: str, pairs: Path, **options: object) -> None:
            print(study(catalog, name, pairs=pairs, model=model, sample=sample, **options)[0].describe())

        run("path-patching", "gpt2", ioi, top=144)
        run("path-patching", "gpt2", ioi, to="queries", heads=NAME_MOVERS)
        run("attention", "gpt2", ioi, heads=NAME_MOVERS)
        if medium:
            for pairs in (ioi, colours):
                run("path-patching", "gpt2-medium", pairs, top=8)
                run("patching", "gpt2-medium", pairs, top=8)
            print(compact(compare(catalog, ["gpt2-medium:ioi", "gpt2-medium:colours"]).rows).to_table())


if __name__ == "__main__":
    typer.run(main)
