"""What traces find, how well each gradient rule chooses their nodes, and how long one takes."""

import shutil
import tempfile
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import typer

from neuroncat import Catalog
from neuroncat.catalog.compose import parse_neurons
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.tasks.asking import find_problem
from neuroncat.catalog.traces.requests import NODES
from neuroncat.ingest import Subject, trace
from neuroncat.ingest.interventions.activations import sites
from neuroncat.ingest.interventions.direct_edges import DirectEdges
from neuroncat.ingest.interventions.effects import Effects, Part
from neuroncat.ingest.interventions.run_means import EMBEDDING
from neuroncat.ingest.model.architecture import on_input
from neuroncat.ingest.model.network import Site

STEPS = 3
bench = typer.Typer(help=__doc__)


class Integrated(Effects):
    """Integrated gradients: the mean plain gradient on the way from the mean embeddings to the prompt's."""

    @cached_property
    def slopes(self):
        steps = []
        for share in (np.arange(STEPS) + 0.5) / STEPS:
            between = self.means[EMBEDDING].lerp(self.intact[EMBEDDING], share)[None]

            def put(stream, between=between):
                return torch.cat([stream[:, : -self.span], between], dim=1)

            with on_input(self.runner.network.anatomy.layers[0].block, put):
                steps.append(
                    Effects(self.runner, self.prompts, self.at, self.means, self.objective, "plain").slopes
                )
        return {site: sum(step[site] for step in steps) / STEPS for site in steps[0]}


class EitherSign(Effects):
    """Takes the nodes that lower the lead as well."""

    def estimates(self, site):
        return np.abs(super().estimates(site))


def subject_of(db):
    catalog = Catalog(db)
    return Subject(catalog, catalog.run())


def held_out_tokens(subject, count):
    """(problem, place): right answers, in turn at each place where the answers differ."""
    catalog, random = subject.catalog, np.random.default_rng(0)
    varied = "SELECT place FROM predictions GROUP BY ALL HAVING count(DISTINCT answer_id) > 1 ORDER BY place"
    right = catalog.arrays("SELECT a, b FROM prompts WHERE correct AND held_out")
    for place in np.resize(catalog.arrays(varied)["place"], count).tolist():
        problems = catalog.problems(subject.run, place)[0]
        yield (
            problems.take(
                random.choice(np.flatnonzero(problems.among(zip(*right.values(), strict=True))), 1)
            ),
            place,
        )


@bench.command()
def rules(db: Path = Path("neuroncat.duckdb"), sample: int = 30) -> None:
    """The share of the lead that is left, with the nodes that each rule chooses and with random ones."""
    subject, left, random = subject_of(db), {}, np.random.default_rng(0)
    with subject.running() as runner:
        for problem, place in held_out_tokens(subject, sample):
            effects = Effects.of(subject, runner, subject.prompts(problem), place, everywhere=True)
            given = runner, effects.prompts, effects.at, effects.means, effects.objective
            chosen = {
                "relevance": effects.strongest(NODES),
                "relevance, either sign": EitherSign(*given).strongest(NODES),
                "plain": effects.plain().strongest(NODES),
                f"integrated, {STEPS} steps": Integrated(*given).strongest(NODES),
            }
            chosen["random, like relevance"] = effects.random_like(chosen["relevance"], random)
            checks = [
                (effects.removing(some), effects.keeping(some), effects.keeping(some, 1))
                for some in chosen.values()
            ]
            lead, *others = effects.under(treatment for three in checks for treatment in three)[0][:, 0]
            for name, shares in zip(chosen, np.reshape(others, (-1, 3)) / lead, strict=True):
                left.setdefault(name, []).append(shares)
    print(f"The share of the lead left with {NODES} nodes: medians over {sample} held-out tokens.")
    rows = (
        {"rule": name}
        | dict(
            zip(("removed", "kept", "kept_last"), np.median(shares, axis=0).round(2).tolist(), strict=True)
        )
        | {"nine tenths removed on": int((np.array(shares)[:, 0] <= 0.1).sum())}
        for name, shares in left.items()
    )
    print(Rows(rows).to_table())


@bench.command()
def example(
    db: Path = Path("neuroncat.duckdb"), prompt: str = "36 + 59", place: int = 1, neuron: str = "24:1679"
) -> None:
    """One neuron on one prompt, with plain gradients; then how well each rule estimates that trace's edges."""
    subject, [(_, layer, number)] = subject_of(db), parse_neurons(neuron)
    with subject.running() as runner:
        prompts = subject.asked(find_problem(subject.catalog, prompt)[1])
        effects = Effects.of(subject, runner, prompts, place, everywhere=True)
        plain, part = effects.plain(), Part(Site("neurons", layer), number)
        estimates = np.stack([plain.estimates(site)[0, 0] for site in sites(runner.network, "neurons")])
        own, [[measured]] = estimates[layer, number], effects.falls([effects.removing([part])])
        rank = (np.abs(estimates) >= abs(own)).sum()
        print(f"Neuron {neuron}: estimated effect {own:.2f}, number {rank} by size; measured {measured:.2f}.")
        for name, ranking in (
            ("that raise the lead most", estimates),
            ("of the largest size", np.abs(estimates)),
        ):
            best = zip(*np.unravel_index(np.argsort(-ranking, axis=None)[:NODES], ranking.shape), strict=True)
            removal = effects.removing(Part(Site("neurons", at), index) for at, index in best)
            lead, left = effects.under([removal])[0][:, 0]
            print(f"The {NODES} neurons {name} take the lead from {lead:.2f} to {left:.2f}.")
        heads = [Part(Site("heads", layer), head) for head in range(runner.network.heads)]
        given = -DirectEdges.among(plain, heads, [part]).changes[0].flatten().cpu().numpy()
        print(
            "Its layer's heads add to it:",
            ", ".join(f"{layer}.{at} {given[at]:+.1f}" for at in np.argsort(-abs(given))[:4]),
        )

        nodes = effects.strongest(NODES)
        edges = DirectEdges.among(plain, nodes, nodes)
        pairs = np.argwhere(edges.possible)
        exact = effects.falls(edges.patch(*pair) for pair in pairs)[:, 0]
        for rule in (plain, effects):
            estimated = replace(edges, effects=rule).estimates()[*pairs.T, 0]
            agreement = np.corrcoef(estimated, exact)[0, 1]
            print(f"{rule.rule} estimates of {len(pairs)} edges correlate {agreement:.2f} with exact ones.")


@bench.command()
def timing(db: Path = Path("neuroncat.duckdb"), sample: int = 6) -> None:
    """Whole traces on a copy of the catalog, with the model loaded. A place's first also samples the means."""
    with tempfile.TemporaryDirectory() as folder:
        subject, rows = subject_of(shutil.copy(db, folder)), []
        with subject.running():
            wanted = list(held_out_tokens(subject, sample))
        for problem, place in wanted:
            first, wall, cpu = ("means", place) not in subject.memo, time.perf_counter(), time.process_time()
            found = trace(
                subject.catalog, problem.questions()[0], place=place, subject=subject, overwrite=True
            )
            spent = {"seconds": time.perf_counter() - wall, "CPU seconds": time.process_time() - cpu}
            rows.append({"prompt": found.prompt, "place": place, "first": first, **spent})
    print(f"On {torch.get_num_threads()} threads:\n{Rows(rows).to_table()}")


if __name__ == "__main__":
    bench()
