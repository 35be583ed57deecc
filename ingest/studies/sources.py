"""Direct logit attribution, split by the tokens that each head reads.

A head's output is a sum over positions of attention * value, and the direct path is linear, so its
contribution to the logit difference splits exactly into one part for each token group and one for the rest.
"""

from dataclasses import dataclass

import numpy as np
import torch

from neuroncat.catalog.store.rows import Row
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Site, UnservedError
from neuroncat.ingest.model.readout import Writer
from neuroncat.ingest.studies.estimates import Estimate, figure, mean, ratio
from neuroncat.ingest.studies.items import Items
from neuroncat.ingest.studies.lab import Findings, Lab, every_head
from neuroncat.ingest.studies.trials import Treatment, check_direct_path, record, sites, swap

DOMINANCE = 3.0  # a head is one source's if that gives this many times as much as any other
AT_ONCE = 16  # items whose values are held for every position


@dataclass(frozen=True, eq=False)
class Split:
    """Sources are the token groups, then the rest."""

    direct: np.ndarray  # [items, layers, heads, sources]
    attention: np.ndarray  # [items, layers, heads, sources]
    mlps: np.ndarray  # [items]


def sources(lab: Lab) -> Findings:
    check_direct_path(lab.runner)
    fitting, items = (half.items.unjudged() for half in lab.halves)
    if not items.groups:
        raise UnservedError("this study needs token groups: add a column that names a span of each prompt")
    names, heads = [*items.groups, "rest"], every_head(lab.network)
    strength = np.abs(split(lab.runner, fitting).direct.mean(0))
    second, first = np.moveaxis(np.sort(strength)[..., -2:], -1, 0)
    classes = np.where(first >= DOMINANCE * second, np.array(names)[strength.argmax(-1)], "mixed")
    found = split(lab.runner, items)
    members = {
        name: mask for name in (*names, "mixed") if (mask := (classes == name) & lab.head_mask(heads)).any()
    }
    by_head = [
        {"layer": layer, "head": head, "class": str(classes[layer, head]), "source": name}
        | {"attention": float(found.attention[:, layer, head, at].mean())}
        | dict(zip(("direct_logit", "low", "high"), mean(found.direct[:, layer, head, at]), strict=True))
        for layer, head in heads
        for at, name in enumerate(names)
    ]
    return {"study_results": _shares(lab, items, found, members), "head_sources": by_head}


def split(runner: Runner, items: Items) -> Split:
    parts = [
        _split(runner, items.take(slice(first, first + AT_ONCE))) for first in range(0, len(items), AT_ONCE)
    ]
    return Split(*map(np.concatenate, zip(*parts, strict=True)))


def _split(runner: Runner, items: Items) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    network, readout, at = runner.network, runner.readout, items.weights > 0

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array, device=network.device)

    wanted = [site for kind in ("scores", "heads", "neurons") for site in sites(network, kind)]
    seen = record(runner, items, at, wanted + readout.sites())
    values = record(runner, items, items.fed, sites(network, "values"))
    item, count = np.nonzero(at)[0], len(items.groups) + 1
    spot = tensor((items.fed.cumsum() - 1).reshape(at.shape)[item])  # [reads, positions]
    source = tensor(items.group[item, :, None] % count == np.arange(count)).float()  # NO_GROUP comes last
    of_item = tensor((item == np.arange(len(items))[:, None]) * items.weights[at])  # [items, reads]
    answer, rival = (
        readout.directions(tensor(tokens[at]).long()) for tokens in (items.following, items.rivals)
    )

    def weights(kind: Writer, layer: int) -> torch.Tensor:
        scale = readout.scale(seen) * readout.own_scale(seen, kind, layer)
        return readout.weights(kind, layer, answer - rival) / scale[:, None]

    direct, attention = torch.zeros(
        2, len(items), network.layers, network.heads, count, device=network.device
    )
    for layer in network.attention_layers:
        scores, output, value, weight = (
            x.float().unflatten(1, (network.heads, -1))
            for x in (
                seen[Site("scores", layer)],
                seen[Site("heads", layer)],
                values[Site("values", layer)],
                weights("heads", layer),
            )
        )
        pattern = scores.softmax(-1)
        if (torch.einsum("rhp,rphd->rhd", pattern, value[spot]) - output).norm() > 0.1 * output.norm():
            raise UnservedError(
                "this model's heads give more than attention times values, so they cannot be split"
            )
        by_position = pattern * torch.einsum("rphd,rhd->rhp", value[spot], weight)
        direct[:, layer], attention[:, layer] = (
            torch.einsum("ir,rhs->ihs", of_item, x @ source) for x in (by_position, pattern)
        )
    mlps = torch.stack(
        [(seen[site] * weights("neurons", site.layer)).sum(1) for site in sites(network, "neurons")]
    )
    return direct.cpu().numpy(), attention.cpu().numpy(), (of_item @ mlps.sum(0)).cpu().numpy()


def _shares(lab: Lab, items: Items, found: Split, members: dict[str, np.ndarray]) -> list[Row]:
    """Each class's share of the logit difference, then what the model loses without that direct path alone."""
    at, ranks = items.weights > 0, lab.random_ranks(len(items))
    heads, neurons = sites(lab.network, "heads"), sites(lab.network, "neurons")
    own = record(lab.runner, items, at, heads + neurons)
    nothing = {site: torch.zeros_like(seen) for site, seen in own.items()}

    def cut(where: list[Site], chosen: np.ndarray | None) -> Treatment:
        return swap(own, at) + swap({site: nothing[site] for site in where}, at, chosen)

    arms = [chosen for mask in members.values() for chosen in (mask, ranks < mask.sum())]
    scores = lab.treat(items, [*(cut(heads, chosen) for chosen in arms), cut(neurons, None)], len(arms) + 1)
    whole, lost = scores.difference[0], scores.falls[1:]
    if ratio(whole, whole).value is None:
        lab.note("The logit difference is not clearly above zero, so it has no shares.")
    attributed = [*((found.direct.sum(-1) * chosen).sum((1, 2)) for chosen in arms), found.mlps]
    rows = []
    for measure, parts in (("attributed share", attributed), ("share lost without its direct path", lost)):
        shares = [ratio(part, whole) for part in parts]
        for turn, (name, mask) in enumerate(members.items()):
            about = {"condition": f"heads: {name}", "size": int(mask.sum())}
            rows.append(figure(measure, len(items), shares[2 * turn], shares[2 * turn + 1], **about))
        rows.append(figure(measure, len(items), shares[-1], Estimate(), condition="MLPs"))
    left = ratio(whole - found.direct.sum((1, 2, 3)) - found.mlps, whole)
    rows.insert(
        len(members) + 1,
        figure("attributed share", len(items), left, Estimate(), condition="embedding and biases"),
    )
    by_source = zip([*items.groups, "rest"], found.direct.sum((1, 2)).T, strict=True)
    rows += [
        figure(
            "share by source", len(items), ratio(part, whole), Estimate(), condition=f"all heads, from {name}"
        )
        for name, part in by_source
    ]
    lab.note(
        "Without a direct path the final norm rescales what is left, so a loss need not equal its share."
    )
    return rows
