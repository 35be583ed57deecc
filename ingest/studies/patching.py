"""Activation patching and path patching: put a component's activation on the counterfactual into the prompt.

Gradients on the fitting pairs estimate every component. The strongest, and a few drawn at random, are then
patched exactly on the held-out pairs.

In path patching, every other head is held at its own activation while the MLPs react. To the logits, that is
the whole run. To other heads, that run only supplies their queries, keys or values to a second, free run.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.studies.plans import HEAD_SHARE, Head
from neuroncat.catalog.studies.results import NO_GAP
from neuroncat.ingest.interventions.gradients import gradients
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Kind, Site, UnservedError
from neuroncat.ingest.studies.estimates import mean, ratio
from neuroncat.ingest.studies.items import NO_GROUP, Pairs
from neuroncat.ingest.studies.lab import Findings, Lab, head_names
from neuroncat.ingest.studies.trials import Activations, Scores, Treatment, record, sites, swap, treat

EXACT = 32
EXACT_TO_HEADS = 12  # each costs two runs of the whole prompt


class Component(NamedTuple):
    layer: int
    head: int | None  # None: the MLP
    position: str


@dataclass(frozen=True, eq=False)
class Patcher:
    runner: Runner
    pairs: Pairs
    senders: list[Site]
    to: str | None = None  # None: by every path
    receivers: np.ndarray | None = None  # [layers, heads]

    @cached_property
    def at(self) -> np.ndarray:
        # With all heads held, nothing moves between positions: only those that predict the answer count.
        return self.pairs.compared if self.to == "logits" else self.pairs.live

    @cached_property
    def positions(self) -> dict[str, np.ndarray]:
        if self.to:
            return {"answer" if self.to == "logits" else "all": self.at}
        items, answer = self.pairs.items, self.pairs.compared
        named = {name: items.group == index for index, name in enumerate(items.groups)}
        before = {name: mask & ~answer for name, mask in (named | {"rest": items.group == NO_GROUP}).items()}
        return before | {"answer": answer}

    @cached_property
    def own(self) -> Activations:
        wanted = dict.fromkeys([*self.senders, *sites(self.runner.network, "heads")])
        return record(self.runner, self.pairs.items, self.at, list(wanted))

    @cached_property
    def other(self) -> Activations:
        return record(self.runner, self.pairs.counterfactuals, self.pairs.counterparts(self.at), self.senders)

    @cached_property
    def inlets(self) -> dict[Site, np.ndarray]:
        by_layer = () if self.receivers is None else enumerate(self.receivers)
        return {Site(cast(Kind, self.to), layer): heads for layer, heads in by_layer if heads.any()}

    def estimates(self) -> dict[Component, np.ndarray]:
        """Each component's effect on each pair, to first order."""
        network, items = self.runner.network, self.pairs.items
        towards = None
        if self.inlets:
            towards = gradients(self.runner, items, self.at, list(self.inlets), self.inlets)
            for site, receiving in self.inlets.items():
                towards[site].unflatten(1, (network.heads, -1))[:, np.flatnonzero(~receiving)] = 0
        held = dict.fromkeys(sites(network, "heads") if self.to else (), np.ones(1, dtype=bool))
        slopes = gradients(self.runner, items, self.at, self.senders, held, towards)
        of_pair = np.nonzero(self.at)[0] == np.arange(len(items))[:, None]  # [pairs, spots]
        found: dict[Component, np.ndarray] = {}
        for site in self.senders:
            heads = range(network.heads) if site.kind == "heads" else [None]
            fall = (self.own[site].float() - self.other[site].float()) * slopes[site]
            by_spot = fall.unflatten(1, (len(heads), -1)).sum(-1).cpu().numpy()
            for position, mask in self.positions.items():
                by_pair = (of_pair & mask[self.at]) @ by_spot
                found |= {
                    Component(site.layer, head, position): by_pair[:, at] for at, head in enumerate(heads)
                }
        return found

    def patch(self, component: Component) -> Treatment:
        network, (layer, head, position) = self.runner.network, component
        site = Site("mlp" if head is None else "heads", layer)
        chosen = None if head is None else np.tile(np.arange(network.heads) == head, (network.layers, 1))
        edits = swap({site: self.other[site]}, self.at, chosen, self.positions[position])
        if self.to:
            edits = swap({site: self.own[site] for site in sites(network, "heads")}, self.at) + edits
        if self.inlets:
            arriving = record(self.runner, self.pairs.items, self.at, list(self.inlets), edits)
            edits = swap(arriving, self.at, self.receivers)
        return edits


def activation_patching(lab: Lab) -> Findings:
    return _effects(lab, *_by_every_path(lab), lab.options.top or EXACT)


def path_patching(lab: Lab) -> Findings:
    options = lab.options
    senders = sites(lab.network, "heads" if options.senders == "heads" else "mlp")
    if options.to == "logits":
        fitting, held_out = (Patcher(lab.runner, half.unjudged(), senders, "logits") for half in lab.halves)
        return _effects(lab, fitting, held_out, options.top or EXACT)
    heads = options.heads or key_heads(lab, None, first_layer=1)
    lab.note(f"The receivers are the {options.to} of heads {head_names(heads)}.")
    if not (senders := [site for site in senders if site.layer < max(heads, default=(0, 0))[0]]):
        raise UnservedError("nothing comes before the receiving heads: choose later ones with --heads")
    fitting, held_out = (
        Patcher(lab.runner, half.unjudged(), senders, options.to, lab.head_mask(heads))
        for half in lab.aligned_halves
    )
    return _effects(lab, fitting, held_out, options.top or EXACT_TO_HEADS)


def key_heads(lab: Lab, count: int | None, first_layer: int = 0) -> list[Head]:
    """The heads whose paths to the logits help the answer most, on fitting pairs. By default, 2% of all."""
    patcher = Patcher(lab.runner, lab.halves[0].unjudged(), sites(lab.network, "heads"), "logits")
    screened = _screen(lab, patcher)
    ranked = sorted((c for c in screened if c.layer >= first_layer), key=lambda c: -screened[c])
    chosen = ranked[: count or max(1, round(HEAD_SHARE * len(screened)))]
    return [(layer, head) for layer, head, _ in chosen if head is not None]


def ranked_heads(lab: Lab) -> list[Head]:
    """Every head, by the size of its activation patching effects at all positions, on fitting pairs."""
    sizes: dict[Head, float] = {}
    for (layer, head, _), estimate in _screen(lab, _by_every_path(lab)[0]).items():
        if head is not None:
            sizes[layer, head] = sizes.get((layer, head), 0) + abs(estimate)
    return sorted(sizes, key=lambda head: -sizes[head])


def _by_every_path(lab: Lab) -> tuple[Patcher, Patcher]:
    senders = sites(lab.network, "heads") + sites(lab.network, "mlp")
    fitting, held_out = (Patcher(lab.runner, half.unjudged(), senders) for half in lab.aligned_halves)
    return fitting, held_out


def _screen(lab: Lab, fitting: Patcher) -> dict[Component, float]:
    receivers = None if fitting.receivers is None else fitting.receivers.tobytes()
    key = lab.options.sample, fitting.to, receivers, *fitting.senders
    if key not in lab.memo:
        lab.memo[key] = {component: float(found.mean()) for component, found in fitting.estimates().items()}
    return lab.memo[key]


def _effects(lab: Lab, fitting: Patcher, held_out: Patcher, count: int) -> Findings:
    screened, estimates = _screen(lab, fitting), held_out.estimates()
    patchable = {position for position, mask in held_out.positions.items() if (mask & held_out.at).any()}
    ranked = sorted((c for c in screened if c.position in patchable), key=lambda c: -abs(screened[c]))
    others = ranked[count:]
    drawn = [others[index] for index in lab.random.permutation(len(others))[: max(count // 4, 4)]]
    arms = dict.fromkeys(ranked[:count], "top") | dict.fromkeys(drawn, "random")
    scores = lab.treat(held_out.pairs.items, map(held_out.patch, arms), len(arms))
    gap = scores.difference[0] + treat(lab.runner, held_out.pairs.counterfactuals, ()).difference[0]
    lab.note(
        f"On {len(gap)} held-out pairs, the logit difference is {gap.mean():.2f} higher than on their counterfactuals."
    )
    if ratio(gap, gap).value is None:
        lab.note(NO_GAP)
    if not drawn:
        lab.note("Every component is patched exactly, so none is left to draw as a control.")
    turns = {component: turn for turn, component in enumerate(arms, start=1)}

    def row(component: Component) -> Row:
        turn = turns.get(component)
        falls = scores.falls[turn] if turn else estimates[component]
        return {
            **component._asdict(),
            "arm": arms.get(component, "estimated"),
            **dict(zip(("effect", "low", "high"), mean(falls), strict=True)),
            "share": ratio(falls, gap).value,
            "paper_effect": _paper_effect(scores, turn) if turn else None,
            "estimate": screened[component],
            "held_out_estimate": float(estimates[component].mean()),
        }

    return {"patching_effects": sorted(map(row, ranked), key=lambda row: -row["effect"])}


def _paper_effect(scores: Scores, turn: int) -> float:
    """((P*(r') - P(r')) / P(r') + (P(r) - P*(r)) / P*(r)) / 2, where * is with the patch."""
    rises = scores.rival_log_p[turn] - scores.rival_log_p[0], scores.log_p[0] - scores.log_p[turn]
    return float(np.expm1(rises).mean())
