"""Activation patching and path patching: put a component's activation on the counterfactual into the prompt.

Gradients on the fitting pairs estimate every component. The strongest, and a few drawn at random, are then
patched exactly on the held-out pairs.

In path patching, every other head is held at its own activation while the MLPs react. To the logits, that is
the whole run. To other heads, that run only supplies their queries, keys or values to a second, free run.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np

from neuroncat.catalog.errors import option
from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.studies.plans import HEAD_SHARE, Head
from neuroncat.catalog.studies.results import NO_GAP
from neuroncat.ingest.interventions.activations import Activations, read_activations, sites
from neuroncat.ingest.interventions.edits import Treatment, swap, treat
from neuroncat.ingest.interventions.gradients import Objective, gradients
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Kind, Site, UnservedError
from neuroncat.ingest.prompts.counterfactuals import Pairs
from neuroncat.ingest.prompts.scoring import Answers
from neuroncat.ingest.prompts.tokens import NO_GROUP
from neuroncat.ingest.studies.context import Context, Findings, head_names
from neuroncat.ingest.studies.estimates import mean, ratio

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
        prompts, answer = self.pairs.prompts, self.pairs.compared
        groups = [*enumerate(prompts.groups), (NO_GROUP, "rest")]
        return {name: (prompts.group == index) & ~answer for index, name in groups} | {"answer": answer}

    @cached_property
    def intact(self) -> Activations:
        wanted = dict.fromkeys([*self.senders, *sites(self.runner.network, "heads")])
        return read_activations(self.runner, self.pairs.prompts, self.at, list(wanted))

    @cached_property
    def counterfactual(self) -> Activations:
        there = self.pairs.counterparts(self.at)
        return read_activations(self.runner, self.pairs.counterfactuals, there, self.senders)

    @cached_property
    def inlets(self) -> dict[Site, np.ndarray]:
        by_layer = () if self.receivers is None else enumerate(self.receivers)
        return {Site(cast(Kind, self.to), layer): heads for layer, heads in by_layer if heads.any()}

    def estimates(self) -> dict[Component, np.ndarray]:
        """Each component's effect on each pair, to first order."""
        network, prompts = self.runner.network, self.pairs.prompts
        objective, towards = Objective.logit_difference(prompts), None
        backward = partial(gradients, self.runner, prompts, self.at, objective=objective)
        if self.inlets:
            towards, _ = backward(list(self.inlets), held=self.inlets)
            for site, receiving in self.inlets.items():
                towards[site].unflatten(1, (network.heads, -1))[:, np.flatnonzero(~receiving)] = 0
        held = dict.fromkeys(sites(network, "heads") if self.to else (), np.ones(1, dtype=bool))
        slopes, _ = backward(self.senders, held=held, towards=towards)
        of_pair = np.nonzero(self.at)[0] == np.arange(len(prompts))[:, None]  # [pairs, spots]
        found: dict[Component, np.ndarray] = {}
        for site in self.senders:
            heads = range(network.heads) if site.kind == "heads" else [None]
            fall = (self.intact[site].float() - self.counterfactual[site].float()) * slopes[site]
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
        edits = swap({site: self.counterfactual[site]}, self.at, chosen, self.positions[position])
        if self.to:
            edits = swap({site: self.intact[site] for site in sites(network, "heads")}, self.at) + edits
        if self.inlets:
            arriving = read_activations(self.runner, self.pairs.prompts, self.at, list(self.inlets), edits)
            edits = swap(arriving, self.at, self.receivers)
        return edits


def activation_patching(context: Context) -> Findings:
    return _effects(context, *_by_every_path(context), context.options.top or EXACT)


def path_patching(context: Context) -> Findings:
    options = context.options
    senders = sites(context.network, "heads" if options.senders == "heads" else "mlp")
    if options.to == "logits":
        return _effects(context, *_patchers(context, senders, "logits"), options.top or EXACT)
    heads = options.heads or key_heads(context, None, first_layer=1)
    context.note(f"The receivers are the {options.to} of heads {head_names(heads)}.")
    if not (senders := [site for site in senders if site.layer < max(heads, default=(0, 0))[0]]):
        raise UnservedError(
            f"nothing comes before the receiving heads: choose later ones with {option('heads')}"
        )
    patchers = _patchers(context, senders, options.to, context.head_mask(heads))
    return _effects(context, *patchers, options.top or EXACT_TO_HEADS)


def key_heads(context: Context, count: int | None, first_layer: int = 0) -> list[Head]:
    """The heads whose paths to the logits help the answer most, on fitting pairs. By default, 2% of all."""
    screened = _screen(context, _patchers(context, sites(context.network, "heads"), "logits")[0])
    ranked = sorted((c for c in screened if c.layer >= first_layer), key=lambda c: -screened[c])
    chosen = ranked[: count or max(1, round(HEAD_SHARE * len(screened)))]
    return [(layer, head) for layer, head, _ in chosen if head is not None]


def ranked_heads(context: Context) -> list[Head]:
    """Every head, by the size of its activation patching effects at all positions, on fitting pairs."""
    sizes: dict[Head, float] = {}
    for (layer, head, _), estimate in _screen(context, _by_every_path(context)[0]).items():
        if head is not None:
            sizes[layer, head] = sizes.get((layer, head), 0) + abs(estimate)
    return sorted(sizes, key=lambda head: -sizes[head])


def _patchers(
    context: Context, senders: list[Site], to: str | None = None, receivers: np.ndarray | None = None
) -> tuple[Patcher, Patcher]:
    """Of the fitting and the held-out pairs. Only paths to the logits can do with prompts of unequal length."""
    halves = context.halves if to == "logits" else context.aligned_halves
    fitting, held_out = (Patcher(context.runner, x.without_stop(), senders, to, receivers) for x in halves)
    return fitting, held_out


def _by_every_path(context: Context) -> tuple[Patcher, Patcher]:
    return _patchers(context, sites(context.network, "heads") + sites(context.network, "mlp"))


def _screen(context: Context, fitting: Patcher) -> dict[Component, float]:
    receivers = None if fitting.receivers is None else fitting.receivers.tobytes()
    key = context.options.sample, fitting.to, receivers, *fitting.senders
    if key not in context.memo:
        context.memo[key] = {part: float(found.mean()) for part, found in fitting.estimates().items()}
    return context.memo[key]


def _effects(context: Context, fitting: Patcher, held_out: Patcher, count: int) -> Findings:
    screened, estimates = _screen(context, fitting), held_out.estimates()
    patchable = {position for position, mask in held_out.positions.items() if (mask & held_out.at).any()}
    ranked = sorted((c for c in screened if c.position in patchable), key=lambda c: -abs(screened[c]))
    others = ranked[count:]
    drawn = [others[index] for index in context.random.permutation(len(others))[: max(count // 4, 4)]]
    arms = dict.fromkeys(ranked[:count], "top") | dict.fromkeys(drawn, "random")
    answers = context.treat(held_out.pairs.prompts, map(held_out.patch, arms), len(arms))
    gap = answers.difference[0] + treat(context.runner, held_out.pairs.counterfactuals, ()).difference[0]
    context.note(
        f"On {len(gap)} held-out pairs, the logit difference is {gap.mean():.2f} higher than on their counterfactuals."
    )
    if ratio(gap, gap).value is None:
        context.note(NO_GAP)
    if not drawn:
        context.note("Every component is patched exactly, so none is left to draw as a control.")
    falls, turns = answers.falls, {component: turn for turn, component in enumerate(arms, start=1)}

    def row(component: Component) -> Row:
        turn = turns.get(component)
        effects = falls[turn] if turn else estimates[component]
        return {
            **component._asdict(),
            "arm": arms.get(component, "estimated"),
            **mean(effects).columns("effect"),
            "share": ratio(effects, gap).value,
            "paper_effect": _paper_effect(answers, turn) if turn else None,
            "estimate": screened[component],
            "held_out_estimate": float(estimates[component].mean()),
        }

    return {"patching_effects": sorted(map(row, ranked), key=lambda row: -row["effect"])}


def _paper_effect(answers: Answers, turn: int) -> float:
    """((P*(r') - P(r')) / P(r') + (P(r) - P*(r)) / P*(r)) / 2, where * is with the patch."""
    log_p, rival_log_p = answers.log_probabilities
    rises = rival_log_p[turn] - rival_log_p[0], log_p[0] - log_p[turn]
    return float(np.expm1(rises).mean())
