"""How much the labels explain and carry, beside the same architecture with random weights."""

from pathlib import Path

import typer

from neuroncat import Catalog
from neuroncat.catalog.compare.twins import use_of_labels
from neuroncat.catalog.store.runs import DEMO_MODEL
from neuroncat.ingest import ingest, replay


def main(
    model: str = DEMO_MODEL, ops: str = "add", operands: str = "0-49", db: Path = Path("labels.duckdb")
) -> None:
    catalog, runs = Catalog(db), []
    for untrained in (False, True):
        runs += ingest(model, db, ops=ops, operands=operands, template="few-shot", untrained=untrained)
    for run in runs:
        replay(catalog, run=run, labels=100, sample=100)
    print(use_of_labels(catalog, runs).to_table())


if __name__ == "__main__":
    typer.run(main)
