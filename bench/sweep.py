"""The sweep, a whole ingest and many ablations, each against plain TransformerLens in the same run.

python bench/sweep.py demo        SmolLM2-360M, 2,000 of the demo's prompts
python bench/sweep.py llama-8b    a GPU with 80 GB: the Llama-3-8B shape, 300 x 300, every neuron
python bench/sweep.py toy         the same steps on a toy model, to see that they run
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any, Literal

import baselines
import numpy as np
import torch
import typer
from baselines import timed
from shapes import random_llama

from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.store.runs import DEMO_MODEL
from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.halves import split
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest import ingest
from neuroncat.ingest.interventions.edits import knockout, treat
from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.loading import find_model
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.prompts.tokens import Prompts, tokenize
from neuroncat.ingest.run.measure import place_records
from neuroncat.ingest.run.sweep import sweep

ADD = make_task("add")
BAGS = 100


def our_sweep(runner: Runner, prompts: Prompts) -> float:
    """With every group sum, the control, and 200 grids a layer."""
    network = runner.network
    centre = torch.zeros(prompts.places, network.layers, network.width, device=network.device)
    top = (torch.arange(network.width, device=network.device) < 200).expand_as(centre)
    book, held_out = Rulebook(prompts.problems), split(prompts.problems, 0)
    return timed(
        lambda: sweep(runner, prompts, place_records(runner, book, prompts, held_out, centre, top, 0))
    )


def baseline_sweep(
    bridge: Any, prompts: Prompts, sizes: tuple[int, ...], cache_prefix: bool, share: int = 1
) -> float:
    """At the best of the batch sizes. With `share`, on one prompt in so many, scaled up."""
    order = np.random.default_rng(0).permutation(len(prompts))
    trial, some = prompts.take(order[: 4 * max(sizes)]), prompts.take(np.sort(order[: len(prompts) // share]))
    baselines.sweep(bridge, prompts.take(order[:4]), 4, cache_prefix)  # warm up
    best = (
        min(sizes, key=lambda size: timed(partial(baselines.sweep, bridge, trial, size, cache_prefix)))
        if len(sizes) > 1
        else sizes[0]
    )
    return timed(lambda: baselines.sweep(bridge, some, best, cache_prefix)) * len(prompts) / len(some)


def main(case: Literal["demo", "llama-8b", "toy"]) -> None:
    demo = case == "demo"
    source = find_model(DEMO_MODEL) if demo else find_model(*random_llama(case))
    runner, hi = Runner(source.load()), {"demo": 99, "llama-8b": 299, "toy": 29}[case]
    problems, template = make_task("add", operands=(0, hi)).problems(), "few-shot" if demo else "bare"
    if demo:
        problems = problems.take(problems.a % 5 == 2)
    prompts = tokenize(source.tokenizer, Template.find(template, ADD), problems)
    on_gpu, random = source.device.type == "cuda", np.random.default_rng(0)
    few = prompts.take(random.permutation(len(prompts))[: 200 if on_gpu else 20])
    network = runner.network
    bags = random.integers(0, (1, network.layers, network.width), (BAGS, 50, 3))
    with network.borrowed():
        runner.check_packing(prompts.sequences())
        treat(runner, few, [knockout(few, bags[0], None)])  # warm up
        swept, ablated = (
            our_sweep(runner, prompts),
            timed(lambda: treat(runner, few, (knockout(few, bag, None) for bag in bags))),
        )
    ingested = {}
    for ops in () if demo else ("add", "add,sub,mul,div"):
        with tempfile.TemporaryDirectory() as folder:
            settings: dict[str, Any] = {
                "ops": ops,
                "operands": (0, hi),
                "template": template,
                "progress": QUIET,
            }
            ingested[ops] = timed(
                partial(
                    ingest, source.model, Path(folder) / "c.duckdb", tokenizer=source.tokenizer, **settings
                )
            )

    bridge = baselines.bridge_of(source.model)
    plain = baseline_sweep(bridge, prompts, (1024, 2048, 4096) if on_gpu else (32,), False, 5 if demo else 1)
    cached = baseline_sweep(bridge, prompts, (1024, 2048, 4096) if on_gpu else (64, 128), True)
    looped = timed(lambda: [baselines.ablate(bridge, few, bag, len(few)) for bag in bags[:5]]) * BAGS / 5
    results = [
        (f"sweep of {len(prompts):,} prompts", swept, "plain batches", plain),
        (f"sweep of {len(prompts):,} prompts", swept, "batches on a cached prefix", cached),
        (f"{BAGS} ablations on {len(few)} prompts", ablated, "a loop of run_with_hooks", looped),
        *(
            (f"whole ingest: {ops}", seconds, "plain batches, add alone", plain)
            for ops, seconds in ingested.items()
        ),
    ]
    columns = ("work", "seconds", "baseline", "its seconds", "ratio")
    print(f"{case}: {source.dtype} on {source.device}, {torch.get_num_threads()} threads")
    print(Rows(dict(zip(columns, (*row, row[3] / row[1]), strict=True)) for row in results).to_table())


if __name__ == "__main__":
    typer.run(main)
