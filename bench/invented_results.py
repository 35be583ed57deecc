"""Adds invented bags, notes and results to each run of a catalog, for timing what reads them. Use it on a copy."""

import json
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path

import numpy as np
import typer

from neuroncat import Catalog
from neuroncat.catalog import compose
from neuroncat.catalog.bags import Bag, Neuron, save_bag
from neuroncat.catalog.bags.designs import ARMS, SAMPLE
from neuroncat.catalog.neuron_notes import add_notes
from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.store.runs import METHOD, Run, identity_of, now
from neuroncat.catalog.store.schema import tables_with
from neuroncat.catalog.tasks.task import Problems
from neuroncat.catalog.traces import CHECKS, LOGIT, node_name
from neuroncat.catalog.traces.requests import NODES, TraceRequest
from neuroncat.catalog.writer import Tables, numbered, result_name, write_experiment, write_run

BAGS, MEMBERS, NOTES, TRACES = 5, 50, 100, 2  # usual numbers for a run
TOKENS = ["<s>", "a", "op", "b", "="]
INTERVAL = {"low": 0.1, "high": 0.9}


@dataclass(frozen=True)
class Inventor:
    catalog: Catalog
    run: Run
    problems: Problems  # some of the run's
    labelled: Bag  # its leading neurons at place 0

    def store(self, what: object, tables: Tables, bag: str | None = None) -> None:
        experiment = result_name(identity_of({"invented": [self.run.identity, what]})[:12], bag)
        write_experiment(self.catalog, experiment, tables, run=self.run.run, **({"bag": bag} if bag else {}))

    def ablated_bag(self, name: str, size: int) -> None:
        bag = save_bag(self.catalog, name, self.labelled.narrowed(None, size), overwrite=True)
        pairs = enumerate(zip(self.problems.a.tolist(), self.problems.b.tolist(), strict=True))
        tables = {
            "ablations": [{"mode": "mean", "matching": "some prompts", "seed": 0, "created": now()}],
            "ablation_neurons": [
                {"arm": arm, "priority": priority, **neuron._asdict(), "effect": 0.1, "value": 0.0}
                for arm, (priority, neuron) in product(ARMS, enumerate(bag.neurons, start=1))
            ],
            "ablation_results": [
                {"mode": "mean", "arm": arm, "size": len(bag), "a": a, "b": b, "matches": at % 2 == 0}
                | {"correct_before": True, "correct": at % 3 > 0, "logit_change": -1.0}
                for arm, (at, (a, b)) in product(ARMS, pairs)
            ],
        }
        self.store("ablation", tables, name)

    def replay(self) -> None:
        sized = product(("labels", "operand_labels"), (25, 100, 300, None))
        arms = [("intact", None), ("means", None), *sized, ("other_prompt", None)]
        rows = (
            {"place": place, "arm": arm, "labels": labels, "prompts": 200, "accuracy": 0.5, "created": now()}
            for place, (arm, labels) in product([*range(self.run.places), None], arms)
        )
        self.store("replay", {"replay_results": numbered(row | INTERVAL for row in rows)})

    def trace(self, prompt: str) -> None:
        request = TraceRequest.of(self.catalog, prompt, self.run, 0)
        nodes = [{"node": f"T{at}", "kind": "token", "position": at} for at in (1, 3)] + self._nodes()
        about = {
            "prompt": prompt,
            **request.problem.operands,
            "place": 0,
            "tokens": TOKENS,
            "lead": 9.0,
            "size": NODES,
        }
        links = [*list(combinations(nodes, 2))[::5], *((node, {"node": LOGIT}) for node in nodes[2:])]
        tables = {
            "traces": [about | {"token": "5", "right_token": "5", "seed": 0, "created": now()}],
            "trace_nodes": numbered(
                node | {"fold": node["node"], "effect": 1 / (1 + at), "fold_effect": 1 / (1 + at)}
                for at, node in enumerate(nodes)
            ),
            "trace_edges": numbered(
                {"source": source["node"], "target": target["node"], "weight": 1 / (1 + at)}
                for at, (source, target) in enumerate(links)
            ),
            "trace_checks": numbered(
                {"arm": arm, "lead": 1.0, "random_leads": [8.0, 9.0], "empty_lead": 0.0} for arm in CHECKS
            ),
        }
        write_experiment(self.catalog, request.experiment, tables, run=self.run.run)

    def edges(self) -> None:
        def end(side: str, node: Row) -> Row:
            return {side: node["node"]} | {f"{side}_{key}": node[key] for key in ("kind", "layer", "number")}

        about = {"study": "edges", "model": self.run.model, "weights": self.run.weights, "method": METHOD}
        figure = {"measure": "direct effect", "place": 0, "prompts": 100, "value": 0.5, "control": 0.0}
        tables = {
            "studies": [
                about | {"settings": json.dumps({"sample": 100}), "notes": ["invented"], "created": now()}
            ],
            "study_results": numbered([figure | INTERVAL]),
            "mean_edges": numbered(
                end("source", source) | end("target", target) | INTERVAL | {"place": 0, "weight": 0.5}
                for source, target in combinations(self._nodes(), 2)
            ),
        }
        self.store("edges", tables)

    def _nodes(self) -> list[Row]:
        """Heads and neurons, in the order in which the model computes them."""
        heads = [
            {"kind": "head", "layer": layer, "number": 0, "attention": [0.2] * len(TOKENS), "reads": 1}
            for layer in range(0, self.run.layers, 4)
        ]
        units = [
            {"kind": "unit", "layer": layer, "number": neuron, "heuristic": texts[0], "holds": True}
            | {"is_echo": False, "accounted": 0.5, "activation": 1.0, "mean_activation": 0.0}
            for (_, layer, neuron), texts in list(self.labelled.neurons.items())[: NODES - len(heads)]
        ]
        return [
            node
            | {"node": node_name(node["kind"], node["layer"], node["number"]), "place": 0}
            | {"position": len(TOKENS) - 1}
            for node in sorted(heads + units, key=lambda node: node["layer"])
        ]


def add_results(catalog: Catalog, run: Run, times: int = 1) -> list[str]:
    """`times` multiplies the bags, their members, the notes and the traces. Returns the prompts that have a trace."""
    with catalog.session(write=True):
        problems = catalog.problems(run)[0]
        problems = problems.take(np.random.default_rng(0).permutation(len(problems))[: 2 * SAMPLE])
        inventor = Inventor(catalog, run, problems, compose.where(catalog, "true", run, 0, NOTES * times))
        neurons: list[Neuron] = list(inventor.labelled.neurons)
        add_notes(catalog, run, {neuron[1:]: f"A note on neuron {neuron.neuron}." for neuron in neurons})
        for number in range(BAGS * times):
            inventor.ablated_bag(f"{run.run}-{number}", MEMBERS * times)
        inventor.replay()
        inventor.edges()
        for prompt in (traced := problems.questions()[: TRACES * times]):
            inventor.trace(prompt)
    return traced


def repeat_runs(catalog: Catalog, times: int) -> None:
    """Store each run so many times in all, without its bags and results."""
    for run, turn in product(catalog.runs(), range(1, times)):
        with catalog.session(write=True):
            names = set(tables_with("run")) - {"runs", *tables_with("bag"), *tables_with("experiment")}
            tables = {name: catalog.arrow(f"FROM {name} WHERE run = $run", run=run.run) for name in names}
            write_run(
                catalog, replace(run, identity=identity_of({run.identity: turn}), created=now()), tables
            )


def main(db: Path, times: int = 1) -> None:
    catalog = Catalog(db)
    for run in catalog.runs():
        add_results(catalog, run, times)
    repeat_runs(catalog, times)


if __name__ == "__main__":
    typer.run(main)
