"""What tokens, heads and neurons do for a lead. Traces, `explain` and the study of edges share this.

A part is one token's embedding, one head or one neuron, at one position. To remove it is to set it to its mean,
and its total effect is the fall in the lead when it alone is removed. One backward pass estimates that for every
part, as slope * (activation - mean). The estimates only choose parts: what is reported is measured.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from neuroncat.catalog.bags import Neuron
from neuroncat.catalog.bags.random_control import Pool, same_layers
from neuroncat.catalog.traces import NodeKind
from neuroncat.ingest.interventions.activations import Activations, fill_rows, sites
from neuroncat.ingest.interventions.edits import Treatment, intervene, swap_parts, treated_copies
from neuroncat.ingest.interventions.gradients import GradientRule, Objective, gradients
from neuroncat.ingest.interventions.run_means import EMBEDDING, run_means, varying
from neuroncat.ingest.interventions.subject import Subject
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Kind, Site
from neuroncat.ingest.progress import Advance
from neuroncat.ingest.prompts.scoring import not_finite
from neuroncat.ingest.prompts.spans import with_groups
from neuroncat.ingest.prompts.tokens import Prompts

KINDS: dict[Kind, NodeKind] = {"residual": "token", "heads": "head", "neurons": "unit"}


class Part(NamedTuple):
    site: Site
    number: int  # of the head or neuron; 0 for a token
    back: int = 0  # how many positions before the one that predicts the place


@dataclass(frozen=True, eq=False)
class Effects:
    """Of some prompts at one place."""

    runner: Runner
    prompts: Prompts  # cut after the place
    at: np.ndarray  # where parts may lie: as many spots in each prompt, up to the one that predicts the place
    means: Activations
    objective: Objective
    rule: GradientRule = "relevance"

    @classmethod
    def of(cls, subject: Subject, runner: Runner, prompts: Prompts, place: int, everywhere: bool) -> Self:
        """At the position that predicts the place or, for one prompt, `everywhere` from its first operand on."""
        prompts = with_groups(runner.network.tokenizer, prompts)
        at, cut = varying(prompts, place) if everywhere else prompts.at_place(place), prompts.cut_after(place)
        means = run_means(subject, runner, prompts, place, at)
        return cls(runner, cut, at, means, Objective.lead(cut, cut.at_place(0)))

    def of_token(self, said: int) -> Self:
        """For one prompt and the token that the model predicts. A wrong token's lead is over the right one."""
        at = self.objective.at
        if said == (right := self.prompts.following[at][0]):
            return self
        return replace(
            self, objective=Objective(at, np.array([[said, right]]), np.array([[1, -1]], np.float32))
        )

    def plain(self) -> Self:
        """With the model's own gradient, which is the better guide to the effect of a small change."""
        return replace(self, rule="plain")

    @cached_property
    def span(self) -> int:
        return int(self.at[0].sum())

    @cached_property
    def back(self) -> np.ndarray:
        """[spots]"""
        return np.tile(np.arange(self.span)[::-1], len(self.prompts))

    @cached_property
    def writers(self) -> list[Site]:
        return sites(self.runner.network, "heads") + sites(self.runner.network, "neurons")

    @cached_property
    def outputs(self) -> list[Site]:
        return sites(self.runner.network, "attention") + sites(self.runner.network, "mlp")

    @property
    def slopes(self) -> Activations:
        return self._backward[0]

    @property
    def intact(self) -> Activations:
        """With parts everywhere, it also has each "pattern" as [spots, heads, positions]."""
        return self._backward[1]

    @cached_property
    def _backward(self) -> tuple[Activations, Activations]:
        prompts, record = self.prompts, [EMBEDDING, *self.writers, *self.outputs]
        if self.span > 1:
            prompts = replace(prompts, in_group=np.eye(len(prompts.depth), dtype=bool)[None])
            record += sites(self.runner.network, "pattern")
        return gradients(
            self.runner, prompts, self.at, self.writers, self.objective, record=record, rule=self.rule
        )

    def swings(self, site: Site) -> Tensor:
        """[prompts, back, parts, a part's columns]: activation - mean"""
        return self.by_part(site, self.intact[site].float() - self.means[site])

    def estimates(self, site: Site) -> np.ndarray:
        """[prompts, back, parts]: of total effects."""
        return (self.swings(site) * self.by_part(site, self.slopes[site])).sum(-1).cpu().numpy()

    def strongest(self, count: int) -> list[Part]:
        """The heads and neurons that are estimated to raise the lead most."""
        estimates = [self.estimates(site).mean(0) for site in self.writers]
        joined, starts = np.hstack(estimates), np.cumsum([0, *(each.shape[1] for each in estimates)])
        best = np.argsort(-joined, axis=None, kind="stable")[: min(count, int((joined > 0).sum()))]
        back, column = np.unravel_index(best, joined.shape)
        site = np.searchsorted(starts, column, side="right") - 1
        return [
            Part(self.writers[at], number, before)
            for at, number, before in np.c_[site, column - starts[site], back].tolist()
        ]

    def random_like(self, parts: Sequence[Part], random: np.random.Generator) -> list[Part]:
        """For each of these, another head or neuron of its layer and position."""
        drawn: dict[Part, Part] = {}
        for site in dict.fromkeys(part.site for part in parts):
            taken = {Neuron(part.back, site.layer, part.number): part for part in parts if part.site == site}
            others = same_layers(list(taken), taken, self._pool(site), random)
            drawn |= {
                part: part._replace(number=other.neuron)
                for part, other in zip(taken.values(), others, strict=True)
            }
        return [drawn[part] for part in parts]

    def removing(self, parts: Iterable[Part]) -> Treatment:
        return self._to_means(self._masks(parts))

    def keeping(self, parts: Iterable[Part], span: int | None = None) -> Treatment:
        """Removes every other head and neuron; with `span`, only at the last so many positions."""
        kept, within = self._masks(parts), self.back[:, None] < (span or self.span)
        return self._to_means(
            {site: within & ~kept[site] if site in kept else within for site in self.writers}
        )

    def falls(self, treatments: Iterable[Treatment], advance: Advance | None = None) -> np.ndarray:
        """[treatments, prompts]: how much lower the lead is than in the intact model."""
        leads, _ = self.under(treatments, (), advance)
        return leads[0] - leads[1:]

    def under(
        self, treatments: Iterable[Treatment], watched: Sequence[Part] = (), advance: Advance | None = None
    ) -> tuple[np.ndarray, list[Tensor]]:
        """Intact and under each treatment: the lead [1 + treatments, prompts], and each watched part's columns."""
        backs = sorted({0, *(part.back for part in watched)})
        record, count = list(dict.fromkeys(part.site for part in watched)), len(self.prompts)
        leads, found = [], [list[Tensor]() for _ in watched]
        for copies, edits in treated_copies(self.prompts, treatments):
            back, copy = np.repeat(backs, len(copies)), np.tile(np.arange(len(copies)), len(backs))
            sequences = copies.sequences(np.tile(self.at, (len(copies) // count, 1)))
            lead, columns = np.empty(len(copies)), dict[Part, Tensor]()
            for here, output, seen in intervene(
                self.runner,
                sequences,
                edits,
                copy,
                copies.position(copy, back),
                record,
                advance,
                scored=len(copies),
                tokens=self.objective.tokens,
            ):
                last = here[back[here] == 0]
                lead[last] = self.objective.of(output.logits, last % count).cpu().numpy()
                fill_rows(columns, len(copy), here, {part: self._columns(seen, part) for part in watched})
            leads.append(lead.reshape(-1, count))
            for values, part in zip(found, watched, strict=True):
                values.append(columns[part].unflatten(0, (len(backs), -1, count))[backs.index(part.back)])
        if not all(np.isfinite(lead).all() for lead in leads):
            raise not_finite("logits", self.runner.network.dtype)
        return np.concatenate(leads), [torch.cat(values) for values in found]

    def count(self, site: Site) -> int:
        """How many parts a site has at each position."""
        if site.kind == "neurons":
            return self.means[site].shape[1]
        return self.runner.network.heads if site.kind == "heads" else 1

    def by_part(self, site: Site, values: Tensor) -> Tensor:
        """From [spots, width] to [prompts, back, parts, a part's columns]."""
        return values.reshape(len(self.prompts), self.span, self.count(site), -1).flip(1)

    def pick(self, values: Activations, part: Part) -> Tensor:
        """[prompts, the part's columns]"""
        return self._columns(values, part)[self.span - 1 - part.back :: self.span]

    def _pool(self, site: Site) -> Pool:
        """Among features, only those that removing would change."""
        network = self.runner.network
        if site.kind != "neurons" or network.units is network.neurons:
            return self.count(site)
        moved = (self.swings(site) != 0).any(0).any(-1).cpu().numpy()  # [back, features]
        return np.broadcast_to(moved[:, None], (self.span, network.layers, self.count(site)))

    def _columns(self, values: Activations, part: Part) -> Tensor:
        return values[part.site].unflatten(1, (self.count(part.site), -1))[:, part.number].float()

    def _masks(self, parts: Iterable[Part]) -> dict[Site, np.ndarray]:
        masks: dict[Site, np.ndarray] = {}
        for site, number, back in parts:
            mask = masks.setdefault(site, np.zeros((len(self.back), self.count(site)), dtype=bool))
            mask[self.back == back, number] = True
        return masks

    def _to_means(self, masks: dict[Site, np.ndarray]) -> Treatment:
        return [edit for site in masks for edit in swap_parts(site, self.means[site], self.at, masks[site])]
