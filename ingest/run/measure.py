"""One run, from a loaded model to its tables: rank, sweep, read outputs, label, weigh the labels."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
import torch
from torch import Tensor

from neuroncat.catalog.store.stored_tasks import task_row
from neuroncat.ingest.labels import control
from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.devices import return_freed_memory
from neuroncat.ingest.progress import Progress
from neuroncat.ingest.prompts.tokens import Prompts
from neuroncat.ingest.run import tables
from neuroncat.ingest.run.checkpoints import Checkpoint
from neuroncat.ingest.run.contributions import PlaceContributions
from neuroncat.ingest.run.labelling import PlaceLabeller, groups_at
from neuroncat.ingest.run.outputs import OutputWeights, weighted_tokens
from neuroncat.ingest.run.ranking import attribute
from neuroncat.ingest.run.settings import Job
from neuroncat.ingest.run.sweep import PlaceRecord, sweep
from neuroncat.ingest.run.top_neurons import Encoded


@dataclass(frozen=True)
class Measured:
    tables: dict[str, pa.Table]
    accuracy: float
    false_label_rate: float | None


def measure(
    runner: Runner,
    book: Rulebook,
    prompts: Prompts,
    held_out: np.ndarray,
    job: Job,
    progress: Progress,
    checkpoint: Checkpoint,
    fires: Tensor | None = None,
) -> Measured:
    """For features, `fires` [places, layers, units] says on how many prompts. Where that is none, they get no rows."""
    network, places, layers = runner.network, range(prompts.places), len(runner.network.units.layers)
    attribution = attribute(runner, prompts, held_out, job.seed, progress)
    # The sums rest on these, and a second attempt on another machine may round them differently.
    checkpoint.hold("ranking", [attribution.effect, attribution.centre])
    effect = attribution.effect[0]
    if fires is not None:  # those that no sampled prompt set off come next, the commonest first
        effect = effect.where(effect > 0, -1 / (1 + fires))
    rank = effect.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1) + 1
    top = _top_neurons(rank, job) if fires is None else (rank <= job.top) & (fires > 0)
    return_freed_memory()
    swept = sweep(
        runner,
        prompts,
        place_records(runner, book, prompts, held_out, attribution.centre, top, job.seed, fires),
        progress,
        checkpoint,
    )

    weighted = weighted_tokens(swept.answers.answer_tokens, swept.answers.predicted[:, :-1])
    outputs = OutputWeights.of(runner, top.any(0), weighted, progress)
    parts: dict[str, list[pa.Table]] = defaultdict(list)
    rankings: dict[str, list[pa.Table]] = defaultdict(list)  # these name their heuristics in text already
    summaries = []
    with progress.step("Fitting labels", 3 * layers * len(places)) as advance:
        for place in places:
            return_freed_memory()
            record = swept.records.pop(place)
            by_neuron: dict[str, Any] = {
                "direct_logit": record.direct_logit(runner),
                "effect": attribution.effect[0, place],
                "held_out_effect": attribution.effect[1, place],
                "rank": rank[place].int(),
            }
            if fires is not None:
                by_neuron["fires"] = fires[place]
            labeller = PlaceLabeller(book, prompts, held_out, place, record, top[place], job.seed)
            labels, is_echo, rules = labeller.fit(advance)
            by_label = {}
            if len(labels):
                carried = PlaceContributions(
                    runner, prompts, held_out, place, attribution.gradients, labels, is_echo, rules, job.seed
                )
                by_label, by_neuron["contribution"] = carried.by_label(), carried.by_neuron()
                for name, rows in carried.tables().items():
                    rankings[name].append(rows)
            advance(layers)
            for name, rows in labeller.tables(by_neuron, by_label, outputs):
                parts[name].append(rows)
            for name, rows in tables.gradient_tables(
                attribution.gradients[0], prompts, top[place], place
            ).items():
                parts[name].append(rows)
            advance(layers)
            encoded = Encoded.of(labeller.grids)
            parts["grids"].append(tables.grid_table(encoded, top[place], prompts, place))
            parts["similar_neurons"].append(tables.similar_table(encoded, top[place], place, job.seed))
            parts["predictions"].append(tables.prediction_table(swept, place))
            summaries.append(
                {
                    "place": place,
                    "prompts": len(record.having),
                    "accuracy": swept.answers.right_at(place).mean(),
                    "false_label_rate": labeller.false_label_rate,
                    "chance": labeller.chance,
                }
            )

    correct = swept.answers.correct(network.tokenizer)
    found = tables.name_heuristics(book, _joined(parts)) | {
        **_joined(rankings),
        "tasks": pa.Table.from_pylist([task_row(prompts.problems.task)]),
        "places": pa.Table.from_pylist(summaries),
        "prompts": tables.prompt_table(swept.answers, correct, held_out),
        "tokens": tables.token_table(network, swept, weighted),
        "heads": tables.head_table(network, attribution),
        "neuron_outputs": outputs.rows,
    }
    return Measured(found, float(correct.mean()), pa.compute.max(found["places"]["false_label_rate"]).as_py())


def _joined(parts: dict[str, list[pa.Table]]) -> dict[str, pa.Table]:
    """A place without labels lacks the columns of their contributions."""
    return {name: pa.concat_tables(rows, promote_options="permissive") for name, rows in parts.items()}


def place_records(
    runner: Runner,
    book: Rulebook,
    prompts: Prompts,
    held_out: np.ndarray,
    centre: Tensor,
    top: Tensor,
    seed: int,
    fires: Tensor | None = None,
) -> dict[int, PlaceRecord]:
    """Empty records that keep the grids of the top neurons [places, layers, neurons] and of the control's."""
    network = runner.network
    drawn = torch.randperm(
        top[0].numel(), generator=torch.Generator().manual_seed(seed)
    ) < control.drawn_neurons(len(prompts))
    kept = top | drawn.view(top[0].shape).to(network.device)
    kept = kept if fires is None else kept & (fires > 0)
    return {
        place: PlaceRecord(
            prompts,
            place,
            groups_at(book, prompts, held_out, place, False, network.device),
            centre[place],
            kept[place],
            network.dtype,
        )
        for place in range(prompts.places)
    }


def _top_neurons(rank: Tensor, job: Job) -> Tensor:
    """[places, layers, neurons]: the largest effects, or the neurons that the run to be like has grids for."""
    top = rank <= job.top
    if job.like and not job.like.run.dictionary and job.like.run.shape == rank.shape[1:]:
        place, layer, neuron = torch.as_tensor(
            job.like.grid_neurons[:, job.like.grid_neurons[0] < len(top)]
        ).long()
        top[: job.like.run.places] = False
        top[place, layer, neuron] = True
    return top
