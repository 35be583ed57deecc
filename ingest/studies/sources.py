"""Direct logit attribution, split by the tokens that each head reads.

A head's output is a sum over positions of attention * value, and the direct path is linear, so its
contribution to the logit difference splits exactly into one part for each token group and one for the rest.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from neuroncat.catalog.store.rows import Row
from neuroncat.ingest.interventions.activations import read_activations, sites
from neuroncat.ingest.interventions.edits import Treatment, swap
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.direct import DirectPath, check_direct_path
from neuroncat.ingest.model.network import Site, UnservedError
from neuroncat.ingest.prompts.tokens import Prompts
from neuroncat.ingest.studies.context import NO_GROUPS, Context, Findings, every_head
from neuroncat.ingest.studies.estimates import Estimate, figure, mean, ratio

DOMINANCE = 3.0  # a head is one source's if that gives this many times as much as any other
AT_ONCE = 16  # prompts whose values are held for every position


@dataclass(frozen=True, eq=False)
class Split:
    """Sources are the token groups, then the rest."""

    direct: np.ndarray  # [prompts, layers, heads, sources]
    attention: np.ndarray  # [prompts, layers, heads, sources]
    mlps: np.ndarray  # [prompts]


def sources(context: Context) -> Findings:
    with context.runner.using(context.network.neurons):  # the MLPs' share is that of their own neurons
        return _sources(context)


def _sources(context: Context) -> Findings:
    check_direct_path(context.runner.readout)
    fitting, prompts = (half.prompts.without_stop() for half in context.halves)
    if not prompts.groups:
        raise UnservedError(NO_GROUPS)
    names, heads = [*prompts.groups, "rest"], every_head(context.network)
    strength = np.abs(split(context.runner, fitting).direct.mean(0))
    second, first = np.moveaxis(np.sort(strength)[..., -2:], -1, 0)
    classes = np.where(first >= DOMINANCE * second, np.array(names)[strength.argmax(-1)], "mixed")
    found = split(context.runner, prompts)
    members = {
        name: mask
        for name in (*names, "mixed")
        if (mask := (classes == name) & context.head_mask(heads)).any()
    }
    by_head = [
        {"layer": layer, "head": head, "class": str(classes[layer, head]), "source": name}
        | {"attention": float(found.attention[:, layer, head, at].mean())}
        | mean(found.direct[:, layer, head, at]).columns("direct_logit")
        for layer, head in heads
        for at, name in enumerate(names)
    ]
    return {"study_results": _shares(context, prompts, found, members), "head_sources": by_head}


def split(runner: Runner, prompts: Prompts) -> Split:
    starts = range(0, len(prompts), AT_ONCE)
    parts = [_split(runner, prompts.take(slice(first, first + AT_ONCE))) for first in starts]
    return Split(*map(np.concatenate, zip(*parts, strict=True)))


def _split(runner: Runner, prompts: Prompts) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    network, readout, at = runner.network, runner.readout, prompts.weights > 0

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array, device=network.device)

    wanted = [site for kind in ("scores", "heads", "neurons") for site in sites(network, kind)]
    seen = read_activations(runner, prompts, at, wanted + readout.sites())
    values = read_activations(runner, prompts, prompts.fed, sites(network, "values"))
    prompt, count = np.nonzero(at)[0], len(prompts.groups) + 1
    spot = tensor((prompts.fed.cumsum() - 1).reshape(at.shape)[prompt])  # [reads, positions]
    source = tensor(prompts.group[prompt, :, None] % count == np.arange(count)).float()  # NO_GROUP comes last
    of_prompt = tensor((prompt == np.arange(len(prompts))[:, None]) * prompts.weights[at])  # [prompts, reads]
    answer, rival = (
        readout.directions(tensor(tokens[at]).long()) for tokens in (prompts.following, prompts.rivals)
    )
    path, direction = DirectPath(readout, seen), answer - rival
    direct, attention = torch.zeros(
        2, len(prompts), network.layers, network.heads, count, device=network.device
    )
    for layer in network.attention_layers:
        scores, output, value, weight = (
            x.float().unflatten(1, (network.heads, -1))
            for x in (
                seen[Site("scores", layer)],
                seen[Site("heads", layer)],
                values[Site("values", layer)],
                path.weights(Site("heads", layer), direction),
            )
        )
        pattern = scores.softmax(-1)
        if (torch.einsum("rhp,rphd->rhd", pattern, value[spot]) - output).norm() > 0.1 * output.norm():
            raise UnservedError(
                "this model's heads give more than attention times values, so they cannot be split"
            )
        by_position = pattern * torch.einsum("rphd,rhd->rhp", value[spot], weight)
        direct[:, layer], attention[:, layer] = (
            torch.einsum("ir,rhs->ihs", of_prompt, x @ source) for x in (by_position, pattern)
        )
    mlps = torch.stack([path.logits(site, direction).sum(1) for site in sites(network, "neurons")])
    return direct.cpu().numpy(), attention.cpu().numpy(), (of_prompt @ mlps.sum(0)).cpu().numpy()


def _shares(context: Context, prompts: Prompts, found: Split, members: dict[str, np.ndarray]) -> list[Row]:
    """Each class's share of the logit difference, then what the model loses without that direct path alone."""
    at, ranks = prompts.weights > 0, context.random_ranks(len(prompts))
    heads, neurons = sites(context.network, "heads"), sites(context.network, "neurons")
    intact = read_activations(context.runner, prompts, at, heads + neurons)
    nothing = {site: torch.zeros_like(seen) for site, seen in intact.items()}

    def cut(where: list[Site], chosen: np.ndarray | None) -> Treatment:
        return swap(intact, at) + swap({site: nothing[site] for site in where}, at, chosen)

    arms = [chosen for mask in members.values() for chosen in (mask, ranks < mask.sum())]
    treatments = [*(cut(heads, chosen) for chosen in arms), cut(neurons, None)]
    answers = context.treat(prompts, treatments, len(treatments))
    whole, lost = answers.difference[0], answers.falls[1:]
    if ratio(whole, whole).value is None:
        context.note("The logit difference is not clearly above zero, so it has no shares.")
    attributed = [*((found.direct.sum(-1) * chosen).sum((1, 2)) for chosen in arms), found.mlps]

    def share(measure: str, condition: str, part: np.ndarray, control: np.ndarray | None = None) -> Row:
        beside = Estimate() if control is None else ratio(control, whole)
        return figure(measure, len(prompts), ratio(part, whole), beside, condition=condition)

    def by_class(measure: str, parts: Sequence[np.ndarray]) -> Iterator[Row]:
        for turn, (name, mask) in enumerate(members.items()):
            yield share(measure, f"heads: {name}", *parts[2 * turn : 2 * turn + 2]) | {
                "size": int(mask.sum())
            }
        yield share(measure, "MLPs", parts[-1])

    by_source = zip([*prompts.groups, "rest"], found.direct.sum((1, 2)).T, strict=True)
    context.note(
        "Without a direct path the final norm rescales what is left, so a loss need not equal its share."
    )
    return [
        *by_class("attributed share", attributed),
        share("attributed share", "embedding and biases", whole - found.direct.sum((1, 2, 3)) - found.mlps),
        *by_class("share lost without its direct path", list(lost)),
        *(share("share by source", f"all heads, from {name}", part) for name, part in by_source),
    ]
