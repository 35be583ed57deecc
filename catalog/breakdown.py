"""An explanation added up by heuristic: what the neurons whose labels hold on a prompt did for its answer.

Each neuron counts once, under the first of its labels that holds. The groups, with the neurons that no
label claims and with the remainder, add up to the token's lead.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.explain import Explanation, TokenExplanation
from neuroncat.catalog.memo import remembered
from neuroncat.catalog.portrait import BY_VALUE
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.store.weights import weights_on_answers
from neuroncat.catalog.tasks.arithmetic import parse_problem

Grouping = Literal["family", "heuristic"]


@dataclass(frozen=True, eq=False)
class Tally:
    token: TokenExplanation
    groups: list[str]
    member: np.ndarray  # [neurons]: the group of each of `token.parts[0]`

    def steps(self) -> dict[str, float]:
        """Each group's lead, then the heads' if the model was run, then the remainder."""
        neurons, *others = self.token.parts
        leads = np.bincount(self.member, neurons.lead, len(self.groups))
        steps = dict(zip(self.groups, leads.tolist(), strict=True))
        steps |= {f"{part.kind}s ({len(part.lead):,})": float(part.lead.sum()) for part in others}
        return steps | {"remainder": self.token.lead - sum(steps.values())}


def tally(
    catalog: Catalog, explanation: Explanation, place: int = 0, by: Grouping = "family", count: int = 8
) -> Tally:
    """The `count` groups that move the lead most are named; the others share a group."""
    run, token = explanation.run, token_at(explanation, place)
    neurons = token.parts[0]
    with catalog.session():
        holding = [
            text
            for text, rule in remembered(Catalog.heuristics, catalog, run).items()
            if rule.mask(explanation.problem)[0]
        ]
        name = {"family": "replace(family, '_', ' ') || ' on ' || variable", "heuristic": "heuristic"}[by]
        claims = catalog.arrays(
            f"""
            SELECT layer, neuron, arg_min({name}, turn) AS name
            FROM (FROM heuristics WHERE run = $run AND heuristic IN (SELECT unnest($holding::VARCHAR[])))
            JOIN (FROM stored_labels WHERE run = $run AND place = $place AND rank <= $lowest) USING (heuristic)
            GROUP BY ALL
            """,
            run=run.run,
            place=place,
            holding=holding,
            lowest=run.neurons_per_layer if explanation.live else _lowest_rank(catalog, run, place),
        )
    names, claim = np.unique(claims["name"].astype(str), return_inverse=True)
    claimed = np.full(run.shape, len(names))
    claimed[claims["layer"], claims["neuron"]] = claim
    own = claimed[neurons.layer, neurons.index]  # len(names) where no label holds
    leads = np.bincount(own, neurons.lead, len(names) + 1)[:-1]
    named = sorted(np.argsort(-np.abs(leads), kind="stable")[:count], key=lambda at: -leads[at])
    group = np.full(len(names) + 1, len(named))
    group[named], group[-1] = range(len(named)), len(named) + 1
    used, member, sizes = np.unique(group[own], return_inverse=True, return_counts=True)
    words = [*names[named], "other labels that hold", "no label holds"]
    return Tally(token, [f"{words[at]} ({size:,})" for at, size in zip(used, sizes, strict=True)], member)


def votes(catalog: Catalog, explanation: Explanation, tallied: Tally) -> tuple[list[str], np.ndarray]:
    """The answer tokens, and what each group adds to each of their logits above their mean: [groups, tokens].

    Only for an explanation from the catalog, which has the weights of its neurons.
    """
    if explanation.live:
        raise NeuroncatError(
            "the catalog has weights only for neurons with a grid, and this covers every neuron"
        )
    run, problem, neurons = explanation.run, explanation.problem, tallied.token.parts[0]
    with catalog.session():
        tokens = catalog.sql(f"FROM tokens WHERE run = $run AND is_answer ORDER BY {BY_VALUE}", run=run.run)
        weights = weights_on_answers(catalog, run, neurons.layer, neurons.index)
        [prediction] = catalog.sql(
            "SELECT norm_scale FROM predictions WHERE run = $run AND place = $place AND a = $a AND b = $b",
            run=run.run,
            place=tallied.token.place,
            a=int(problem.a[0]),
            b=int(problem.b[0]),
        )
    weights = weights[:, [token["weight_index"] for token in tokens]]
    scaled = (tallied.member == np.arange(len(tallied.groups))[:, None]) * neurons.activation
    logits = scaled @ weights / prediction["norm_scale"]
    return [token["token"] for token in tokens], logits - logits.mean(1, keepdims=True)


def token_at(explanation: Explanation, place: int) -> TokenExplanation:
    if not 0 <= place < len(explanation.tokens):
        raise NeuroncatError(f"this answer has places 0-{len(explanation.tokens) - 1}, not {place}")
    return explanation.tokens[-1 - place]


def run_for(catalog: Catalog, text: str, near: Run) -> Run:
    """The run to explain a prompt in: this one or, for another operator, the first with the same weights."""
    operator = parse_problem(text).operator.name
    if operator == near.operator:
        return near
    for run in catalog.runs():
        if (run.weights, run.operator) == (near.weights, operator):
            return run
    raise NeuroncatError(
        f"this model has no run of {operator}: add one with `neuroncat ingest --ops {operator}`"
    )


def sample_prompt(catalog: Catalog, run: Run) -> tuple[int, int]:
    """Operands from the middle of the grid, of a prompt that the model gets right if there is one."""
    [row] = catalog.sql(
        "SELECT a, b FROM prompts WHERE run = $run ORDER BY correct DESC, abs(a - $a) + abs(b - $b), a, b LIMIT 1",
        run=run.run,
        a=run.operand_lo + run.side * 59 // 100,
        b=run.operand_lo + run.side * 36 // 100,
    )
    return row["a"], row["b"]


def _lowest_rank(catalog: Catalog, run: Run, place: int) -> int:
    """Of a neuron with a grid. Skipping the labels of lower ranks saves reading a million."""
    query = "SELECT max(rank) AS rank FROM stored_neurons WHERE run = $run AND place = $place AND has_grid"
    return catalog.sql(query, run=run.run, place=place)[0]["rank"]
