"""A catalog of invented numbers with the size and shape of a real one, for timing what reads it.

The rules are the real rulebook's, and each grid shows its neuron's labels under noise. Nothing else means anything.
It holds what an ingest stores. `invented_results.py` adds what a user's later work does.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import typer

from neuroncat import Catalog
from neuroncat.catalog.bags import save_bag
from neuroncat.catalog.compose import where
from neuroncat.catalog.store.grids import LEVELS
from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.store.runs import Run, identity_of, now
from neuroncat.catalog.store.stored_tasks import task_row
from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.task import Problems
from neuroncat.catalog.tasks.templates import Template
from neuroncat.catalog.writer import write_run
from neuroncat.ingest.arrow import blobs, ragged, table
from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.run.tables import name_heuristics

HEURISTICS = 6000
LABELS = (0.04, 0.08, 0.16, 0.22, 0.5)  # the shares of neurons with 0 to 4 labels, as in the demo
OPERATORS = ("add", "sub", "mul", "div")
SAMPLED = 200  # prompts with gradients
LEADERS = 10  # heuristics that are measured; each has 40 near copies
TOKENS = 1000  # an answer's one token is its last three digits
Random = np.random.Generator


@dataclass(frozen=True)
class Size:
    """By default Llama-3-8B's: 458,752 neurons a run."""

    layers: int = 32
    neurons: int = 14_336
    heads: int = 32
    side: int = 300
    top: int = 200


LLAMA_3_8B = Size()


def write_synthetic(
    path: str | Path, size: Size = LLAMA_3_8B, operators: tuple[str, ...] = OPERATORS, seed: int = 0
) -> Catalog:
    """Add a run and a bag for each operator. At full size, four take 2.6 GB of disk."""
    catalog, random = Catalog(path), np.random.default_rng(seed)
    for operator in operators:
        problems = make_task(operator, operands=(0, size.side - 1)).problems()
        book, answers = Rulebook(problems), np.unique(problems.result % TOKENS)
        tables = _prompts(problems, answers, random) | _neurons(size, book, random)
        tables |= _top_neurons(size, book, tables, len(answers), random) | _heads(size, random)
        tables |= _contributions(tables, random)
        accuracy = float(tables["prompts"]["correct"].to_numpy().mean())
        place = {"place": 0, "prompts": len(problems), "accuracy": accuracy, "false_label_rate": 0.0}
        run = _run(size, operator, seed, len(problems), accuracy)
        named = name_heuristics(book, tables)
        run = write_run(
            catalog,
            run,
            named | _leaders(named["heuristics"]) | {"places": [place], "tasks": [task_row(problems.task)]},
        )
        save_bag(catalog, run.run, where(catalog, "family = 'modulo'", run, limit=50), overwrite=True)
    return catalog


def _prompts(problems: Problems, answers: np.ndarray, random: Random) -> dict[str, pa.Table]:
    count, answer = len(problems), problems.result % TOKENS
    correct, pairs = random.random(count) < 0.85, {"a": problems.a, "b": problems.b}
    ids = np.stack(np.broadcast_arrays(TOKENS, problems.a, TOKENS + 1, problems.b, TOKENS + 2), axis=1)
    wrong = answers[(np.searchsorted(answers, answer) + 1) % len(answers)]
    return {
        "prompts": table(
            **pairs,
            result=problems.result,
            text=Template.find("bare", problems.task).fill(problems),
            answer=problems.answers(),
            token_ids=ragged(ids, ids >= 0),
            answer_ids=ragged(answer[:, None], answer[:, None] >= 0),
            correct=correct,
            held_out=random.random(count) < 0.5,
        ),
        "predictions": table(
            **pairs,
            place=0,
            answer_id=answer,
            predicted_id=np.where(correct, answer, wrong),
            answer_logit=np.where(correct, 20.0, 19.0),
            predicted_logit=20,
            mean_answer_logit=8,
            norm_scale=random.uniform(1, 2, count),
        ),
        "tokens": table(
            token_id=answers,
            token=answers.astype(str),
            is_answer=answers >= 0,
            weight_index=np.arange(len(answers)),
        ),
    }


def _neurons(size: Size, book: Rulebook, random: Random) -> dict[str, pa.Table]:
    effect = random.lognormal(-7, 1.5, (size.layers, size.neurons))
    rank = (-effect).argsort(1).argsort(1).ravel() + 1
    layer, neuron = np.indices(effect.shape).reshape(2, -1)
    own = {"layer": layer, "neuron": neuron, "effect": effect.ravel(), "rank": rank}
    count, mean = effect.size, random.normal(0, 0.2, effect.size)
    labels, explained = random.choice(len(LABELS), count, p=LABELS), random.beta(2, 2, count)
    owner, turn = np.nonzero(np.arange(len(LABELS) - 1) < labels[:, None])
    # A few rules label most neurons. A neuron's rules are neighbours in the list, so that they differ.
    rules = random.permutation(len(book.rules))[:HEURISTICS]
    first = (random.random(count) ** 4 * len(rules)).astype(int)
    polarity, share = random.choice([-1, 1], len(owner)), explained[owner] * 0.6 / (1 + turn) ** 2
    carried = own["effect"][owner] * share * random.normal(0.3, 1, len(owner))
    periodic = np.where(random.random(count) < 0.05, 1, np.nan)
    return {
        "stored_neurons": table(
            **own,
            contribution=np.where(labels > 0, np.bincount(owner, carried, count), np.nan),
            period_a=10 * periodic,
            phase_a=random.uniform(0, 10, count) * periodic,
            periodic_a=explained * periodic,
            place=0,
            mean_activation=mean,
            fitting_mean=mean,
            std_activation=random.uniform(0.1, 1, count),
            direct_logit=random.normal(0, own["effect"]),
            held_out_effect=own["effect"] * random.uniform(0.9, 1.1, count),
            explained=np.where(labels > 0, explained, np.nan),
            forced_token_explained=0,
            is_top=rank <= size.top,
            has_grid=rank <= size.top,
        ),
        "stored_labels": table(
            **{name: column[owner] for name, column in own.items()},
            **dict.fromkeys(("explained", "added", "beyond_forced_token"), share),
            place=0,
            heuristic=rules[(first[owner] + turn) % len(rules)],
            polarity=polarity,
            turn=turn + 1,
            is_echo=turn < 0,
            active_inside=polarity > 0,
            is_top=rank[owner] <= size.top,
            contribution=carried,
            held_out_contribution=carried * random.uniform(0.8, 1.2, len(owner)),
            sampled=random.integers(1, SAMPLED // 2, len(owner)),
            direct_score=np.where(rank[owner] <= size.top, random.uniform(-1, 1, len(owner)), np.nan),
            baseline=mean[owner],
            coefficient=polarity * np.sqrt(share) * 2,
            overlap=np.where(rank[owner] <= size.top, np.sqrt(share), np.nan),
        ),
    }


def _top_neurons(
    size: Size, book: Rulebook, tables: dict[str, pa.Table], tokens: int, random: Random
) -> dict[str, pa.Table]:
    neurons, labels = (
        tables[name].to_pandas().query(f"rank <= {size.top}") for name in ("stored_neurons", "stored_labels")
    )
    labels_of = labels.groupby(["layer", "neuron"]).indices
    rule, coefficient = labels["heuristic"].to_numpy(), labels["coefficient"].to_numpy(np.float32)
    problems, count = book.problems, len(neurons)
    cells, noise = (
        problems.cells,
        random.normal(0, 0.15, len(problems) + count).astype(np.float32),
    )
    codes, low, step = np.zeros((count, size.side**2), np.uint8), np.empty(count), np.empty(count)
    for at, row in enumerate(neurons.itertuples()):
        values = noise[at : at + len(problems)] + np.float32(row.mean_activation)
        for label in labels_of.get((row.layer, row.neuron), ()):
            values += coefficient[label] * book.rules[rule[label]].heuristic.mask(problems)
        low[at], step[at] = values.min(), np.ptp(values) / (LEVELS - 1)
        codes[at][cells] = (values - values.min()) / np.float32(step[at]) + 1.5
    layer, neuron = neurons["layer"].to_numpy(), neurons["neuron"].to_numpy()
    weights = random.normal(0, 0.02, (count, tokens)).astype(np.float32)
    order, outputs = weights.argsort(1), {"weights": weights}
    for side, chosen in (("promoted", order[:, :-11:-1]), ("suppressed", order[:, :10])):
        outputs |= {side: chosen.astype(str), f"{side}_weights": np.take_along_axis(weights, chosen, 1)}
    own = np.repeat(np.arange(count), 8)
    other = (own + np.tile(np.arange(1, 9), count) * max(1, count // 9)) % count
    return {
        "grids": table(place=0, layer=layer, neuron=neuron, low=low, step=step, cells=blobs(codes)),
        "neuron_outputs": table(
            layer=layer,
            neuron=neuron,
            **{name: ragged(x, np.ones(x.shape, bool)) for name, x in outputs.items()},
        ),
        "similar_neurons": table(
            place=0,
            layer=layer[own],
            neuron=neuron[own],
            other_layer=layer[other],
            other_neuron=neuron[other],
            correlation=random.uniform(-1, 1, len(own)),
        ),
    }


def _contributions(tables: dict[str, pa.Table], random: Random) -> dict[str, pa.Table]:
    """The gradients behind them, and the top neurons' other labels."""
    prompts, top = tables["prompts"], tables["grids"].select(["place", "layer", "neuron"])
    sample = prompts.filter(~pc.field("held_out")).select(["a", "b"])
    sample = sample.take(random.permutation(len(sample))[:SAMPLED])
    gradients = random.normal(0, 0.01, (len(top), len(sample))).astype(np.float32)
    labels = tables["stored_labels"].filter(pc.field("is_top") & (pc.field("turn") == 1))
    labels = labels.select(["place", "layer", "neuron", "heuristic", "polarity", "explained"])
    return {
        "stored_samples": table(
            place=0, position=np.arange(len(sample)), a=sample["a"].to_numpy(), b=sample["b"].to_numpy()
        ),
        "stored_gradients": top.append_column("gradients", ragged(gradients, np.isfinite(gradients))),
        "swapped_labels": labels,
        "neuron_writes": labels,
    }


def _leaders(heuristics: pa.Table) -> dict[str, list[Row]]:
    texts = heuristics["heuristic"].to_pylist()
    measured = {
        "measured": 0.3,
        "low": 0.2,
        "high": 0.4,
        "control": 0.0,
        "control_low": -0.1,
        "control_high": 0.1,
    }
    return {
        "heuristic_leaders": [
            {"place": 0, "heuristic": text, "leader": texts[at % LEADERS]}
            for at, text in enumerate(texts[LEADERS : 41 * LEADERS])
        ],
        "stored_measurements": [{"place": 0, "heuristic": text, **measured} for text in texts[:LEADERS]],
    }


def _heads(size: Size, random: Random) -> dict[str, pa.Table]:
    layer, head = np.indices((size.layers, size.heads))
    effect, attention = (
        random.lognormal(-4, 1.3, layer.shape),
        random.dirichlet([0.3, 0.3, 0.3, 3], layer.shape),
    )
    columns = {f"attention_to_{name}": attention[..., at] for at, name in enumerate(("a", "operator", "b"))}
    columns |= {"effect": effect, "held_out_effect": effect, "direct_logit": random.normal(0, effect)}
    return {"heads": table(place=0, layer=layer, head=head, **columns)}


def _run(size: Size, operator: str, seed: int, prompts: int, accuracy: float) -> Run:
    return Run(
        **dict.fromkeys(("revision", "commit", "adapter", "like_identity")),
        **dict.fromkeys(("template_chosen", "chat", "checks_stop"), False),
        run=f"synthetic-{operator}",
        model="synthetic",
        operator=operator,
        operand_lo=0,
        operand_hi=size.side - 1,
        template="{a}{op}{b}=",
        template_name="bare",
        prompts=prompts,
        accuracy=accuracy,
        false_label_rate=0.0,
        origin="memory",
        weights=f"synthetic-{seed}",
        dtype="bfloat16",
        device="cpu",
        top=size.top,
        seed=seed,
        identity=identity_of({"synthetic": [repr(size), operator, seed]}),
        places=1,
        layers=size.layers,
        neurons_per_layer=size.neurons,
        heads_per_layer=size.heads,
        neuron_module="model.layers.{layer}.mlp.down_proj",
        packed=True,
        linear_writes=True,
        versions="{}",
        created=now(),
    )


def main(
    db: Path,
    layers: int = Size.layers,
    neurons: int = Size.neurons,
    side: int = Size.side,
    top: int = Size.top,
    ops: str = ",".join(OPERATORS),
) -> None:
    catalog = write_synthetic(db, Size(layers, neurons, Size.heads, side, top), tuple(ops.split(",")))
    counts = (
        f"(SELECT count(*) FROM {name}) AS {name}"
        for name in ("neurons", "neuron_labels", "heuristics", "grids")
    )
    print(catalog.sql(f"SELECT {', '.join(counts)}").to_table(), end="")


if __name__ == "__main__":
    typer.run(main)
