"""Time and memory of a whole ingest for ten times the prompts, on a toy model so that our own work shows.

Each time stands beside the estimate that the ingest gives beforehand.
"""

import multiprocessing
import resource
import tempfile
from functools import partial
from pathlib import Path

import typer
from baselines import timed
from shapes import random_llama

from neuroncat import Catalog
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest import ingest
from neuroncat.ingest.model.loading import find_model
from neuroncat.ingest.model.network import Network
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.run.cost import estimate
from neuroncat.ingest.run.settings import Job


def one(operator: str, digits: int, hi: int, top: int) -> Row:
    model, tokenizer = random_llama("toy", digits)
    Network(model, tokenizer)  # so that the imports are not timed
    job = Job(make_task(operator, operands=(0, hi)), "bare", False, top, 0, None, None, None)
    estimated = estimate(find_model(model, tokenizer), job, Template.find("bare", job.task)).seconds
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder) / "c.duckdb"
        settings = {"ops": operator, "operands": (0, hi), "template": "bare", "top": top, "progress": QUIET}
        return {
            "operator": operator,
            "digits a token": digits,
            "operands": f"0-{hi}",
            "seconds": timed(partial(ingest, model, db, tokenizer=tokenizer, **settings)),
            "estimated": estimated,
            "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
            "file MB": db.stat().st_size / 1e6,
            **Catalog(db).sql("""SELECT count(*) AS "answer tokens" FROM predictions""")[0],
        }


def main(
    ops: str = "add,mul", digits: str = "3,1", small: int = 315, large: int = 999, top: int = 10
) -> None:
    rows = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # each has its own peak
        for operator in ops.split(","):
            for width in map(int, digits.split(",")):
                first, second = (pool.apply(one, (operator, width, hi, top)) for hi in (small, large))
                rows += [first, second | {"time ratio": second["seconds"] / first["seconds"]}]
    print(Rows(rows).to_table())


if __name__ == "__main__":
    typer.run(main)
