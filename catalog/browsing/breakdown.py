"""An explanation broken down by heuristic: what the neurons that are active on a prompt did for its answer.

Each neuron counts once, under the first of its labels that calls it active. The groups, with the neurons that no
label claims and with the remainder, add up to the token's lead.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from neuroncat.catalog.compose import ACTIVE
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.explain import Explanation, TokenExplanation
from neuroncat.catalog.portrait import BY_VALUE
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.weights import weights_on_answers

GroupBy = Literal["family", "heuristic"]
NAMES = {"family": "replace(family, '_', ' ') || ' on ' || variable", "heuristic": "active_when"}


@dataclass(frozen=True, eq=False)
class Breakdown:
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


def break_down(
    catalog: Catalog, explanation: Explanation, place: int = 0, by: GroupBy = "family", count: int = 8
) -> Breakdown:
    """The `count` groups that move the lead most are named; the others share a group."""
    token = explanation.at(place)
    names, claims = _claims(catalog, explanation, place, by)
    leads = np.bincount(claims, token.parts[0].lead, len(names) + 1)[:-1]
    named = sorted(np.argsort(-np.abs(leads), kind="stable")[:count], key=lambda at: -leads[at])
    group = np.full(len(names) + 1, len(named))
    group[named], group[-1] = range(len(named)), len(named) + 1
    used, member, sizes = np.unique(group[claims], return_inverse=True, return_counts=True)
    words = [*names[named], "other active labels", "no active label"]
    return Breakdown(token, [f"{words[at]} ({size:,})" for at, size in zip(used, sizes, strict=True)], member)


def _claims(
    catalog: Catalog, explanation: Explanation, place: int, by: GroupBy
) -> tuple[np.ndarray, np.ndarray]:
    """The groups' names, and each explained neuron's index among them: one past the last if no label is active."""
    run, neurons = explanation.run, explanation.at(place).parts[0]
    with catalog.session():
        query = "SELECT layer FROM stored_neurons WHERE run = $run AND place = $place AND is_top"
        top = catalog.arrays(query, run=run.run, place=place)["layer"]
        found = catalog.arrays(
            f"SELECT layer, neuron, arg_min({NAMES[by]}, turn) AS name FROM neuron_labels"
            f" WHERE run = $run AND place = $place AND NOT is_echo AND {ACTIVE}"
            " AND (is_top = true OR $others) GROUP BY ALL",
            run=run.run,
            place=place,
            holding=catalog.holding(run, explanation.problem),
            others=len(neurons.layer) > len(top),
        )
    names, index = np.unique(found["name"].astype(str), return_inverse=True)
    claimed = np.full(run.shape, len(names))
    claimed[found["layer"], found["neuron"]] = index
    return names, claimed[neurons.layer, neurons.index]


def votes(catalog: Catalog, explanation: Explanation, grouped: Breakdown) -> tuple[list[str], np.ndarray]:
    """The answer tokens, and what each group adds to each of their logits above their mean: [groups, tokens].

    Only for an explanation from the catalog, which has the weights of its neurons.
    """
    if explanation.live:
        raise NeuroncatError(
            "the catalog has weights only for neurons with a grid, and this covers every neuron"
        )
    run, problem, neurons = explanation.run, explanation.problem, grouped.token.parts[0]
    with catalog.session():
        tokens = catalog.sql(f"FROM tokens WHERE run = $run AND is_answer ORDER BY {BY_VALUE}", run=run.run)
        weights = weights_on_answers(catalog, run, neurons.layer, neurons.index)
        [prediction] = catalog.sql(
            "SELECT norm_scale FROM predictions WHERE run = $run AND place = $place AND a = $a AND b = $b",
            run=run.run,
            place=grouped.token.place,
            **problem.operands,
        )
    weights = weights[:, [token["weight_index"] for token in tokens]]
    scaled = (grouped.member == np.arange(len(grouped.groups))[:, None]) * neurons.activation
    logits = scaled @ weights / prediction["norm_scale"]
    return [token["token"] for token in tokens], logits - logits.mean(1, keepdims=True)
