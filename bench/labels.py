"""How much the labels explain, beside the same model with random weights."""

from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM

from neuroncat import Catalog
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.store.runs import DEMO_MODEL
from neuroncat.ingest import ingest
from neuroncat.ingest.model.loading import find_model

FIGURES = """
    SELECT operator, if(origin = 'memory', 'random', 'trained') AS weights, place, places.accuracy AS token_accuracy,
        count(explained) / count(*) AS labelled, median(coalesce(explained, 0)) AS median_explained, places.false_label_rate
    FROM neurons JOIN runs USING (run) JOIN places USING (run, place)
    WHERE run IN (SELECT unnest($runs)) AND rank <= top AND layer >= layers // 2 AND place < 2
    GROUP BY ALL ORDER BY operator, place, weights DESC
"""


def main(
    model: str = DEMO_MODEL,
    ops: str = "add,sub,mul,div",
    operands: str = "0-49",
    db: Path = Path("labels.duckdb"),
) -> None:
    runs = ingest(model, db, ops=ops, operands=operands, template="few-shot")
    source = find_model(model)
    torch.manual_seed(0)
    untrained = AutoModelForCausalLM.from_config(source.config, dtype=source.dtype).to(source.device)
    for operator in ops.split(","):
        name = f"{Path(model).name}-random-{operator}"
        runs += ingest(
            untrained,
            db,
            tokenizer=source.tokenizer,
            ops=operator,
            operands=operands,
            template="few-shot",
            name=name,
        )
    print(Rows({"run": run.run, "accuracy": run.accuracy} for run in runs).to_table())
    print(Catalog(db).sql(FIGURES, runs=[run.run for run in runs]).to_table())


if __name__ == "__main__":
    typer.run(main)
