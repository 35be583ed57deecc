"""`trace`: the small graph that leads from one prompt's operands to one token of its answer.

1. One backward pass estimates the total effect of every head and neuron, at every position from the first
   operand on. The strongest become the nodes, with the tokens that vary from prompt to prompt.
2. One treatment for each node gives what it passes directly to every later node, and to the lead.
3. The rest is measured: the strongest edges, each node's and each fold's effect, and the checks.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.rescue import save_result
from neuroncat.catalog.store.file import check_can_store
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.store.runs import now
from neuroncat.catalog.traces import CHECKS, LOGIT, Node, Trace, node_name
from neuroncat.catalog.traces.node_labels import labelled_and_folded
from neuroncat.catalog.traces.requests import NODES, TraceRequest
from neuroncat.catalog.writer import Tables, numbered
from neuroncat.ingest.interventions.direct_edges import DirectEdges
from neuroncat.ingest.interventions.edits import Treatment, intervene
from neuroncat.ingest.interventions.effects import KINDS, Effects, Part
from neuroncat.ingest.interventions.run_means import EMBEDDING, varying
from neuroncat.ingest.interventions.subject import Subject
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Site
from neuroncat.ingest.prompts.spans import with_groups
from neuroncat.ingest.prompts.tokens import Prompts, token_texts

DRAWS = 3  # of random nodes, for each check
EDGES_PER_NODE = 2  # measured, beside each node's strongest way in and way out, and every edge to the lead


def trace(
    catalog: Catalog,
    text: str,
    run: RunName = None,
    *,
    place: int | None = None,
    nodes: int = NODES,
    seed: int = 0,
    overwrite: bool = False,
    subject: Subject | None = None,
    model: str | Path | None = None,
    device: str | None = None,
) -> Trace:
    """Trace one token of the answer through so many heads and neurons, and store it. A stored one is only read.

    With no place, it is the first token that the model gets wrong, or else the last.
    """
    request = TraceRequest.of(catalog, text, run, place, nodes, seed)
    if not overwrite and (stored := request.stored(catalog)):
        return stored
    check_can_store(catalog.path)
    subject = Subject.of(catalog, request.run, subject, model, device)
    with subject.running() as runner:
        prompts = subject.asked(request.problem)
        said = _predicted(runner, prompts)
        request = request.settled((said == prompts.following[prompts.predicting][::-1]).tolist())
        tables = _measured(subject, runner, request, prompts, int(said[request.place]))
    return Trace.load(
        catalog, save_result(catalog, request.experiment, tables, request.run, overwrite=overwrite)
    )


def _predicted(runner: Runner, prompts: Prompts) -> np.ndarray:
    """[places]. It runs from the first operand, so that this pass and the later ones share a cached prefix."""
    sequences = prompts.sequences(varying(with_groups(runner.network.tokenizer, prompts), 0))
    prompt, positions = np.nonzero(prompts.predicting)
    [(_, output, _)] = intervene(runner, sequences, (), prompt, positions)
    return output.logits.argmax(-1).cpu().numpy()[::-1]


def _measured(subject: Subject, runner: Runner, request: TraceRequest, prompts: Prompts, said: int) -> Tables:
    assert request.place is not None
    effects = Effects.of(subject, runner, prompts, request.place, everywhere=True).of_token(said)
    if not (chosen := effects.strongest(request.size)):
        raise NeuroncatError(
            f"no head or {subject.run.unit} raises this token's lead, so there is nothing to trace"
        )
    parts = [*_varying_tokens(effects), *chosen]
    places = range(request.place, min(prompts.places, subject.run.places))
    described = [_node(effects, part, places) for part in parts]
    nodes = labelled_and_folded(subject.catalog, subject.run, request.problem, described)
    folds: dict[str, list[Part]] = {}
    for node, part in zip(nodes, parts, strict=True):
        folds.setdefault(node.fold, []).append(part)

    edges = DirectEdges.among(effects.plain(), parts, chosen)
    pairs = _strongest_pairs(edges, EDGES_PER_NODE * len(chosen))
    random = np.random.default_rng([request.seed, 8])
    kept = [chosen, [], *(effects.random_like(chosen, random) for _ in range(DRAWS))]
    removed = list(dict.fromkeys([*((part,) for part in parts), *map(tuple, folds.values())]))
    lead, (without, patched, *checked) = _leads(
        effects,
        [effects.removing(some) for some in removed],
        [edges.patch(*pair) for pair in pairs],
        *([_check(effects, arm, some) for some in kept] for arm in CHECKS),
    )

    fall = {some: lead - left for some, left in zip(removed, without, strict=True)}
    nodes = [
        replace(node, effect=fall[part,], fold_effect=fall[tuple(folds[node.fold])])
        for node, part in zip(nodes, parts, strict=True)
    ]
    names = {part: node.node for node, part in zip(nodes, parts, strict=True)}
    links = [
        (names[parts[source]], names[chosen[target]], lead - left)
        for (source, target), left in zip(pairs, patched, strict=True)
    ]
    to_lead = zip(parts, edges.to_lead[:, 0].tolist(), strict=True)
    links += [(names[part], LOGIT, weight) for part, weight in to_lead if not part.back]
    fed = effects.prompts.tokens[0, : effects.prompts.lengths[0]]
    *tokens, right_token, token = token_texts(runner.network.tokenizer, np.append(fed, said))
    about = {"prompt": request.problem.questions()[0], **request.problem.operands, "place": request.place}
    about |= {"tokens": tokens, "token": token, "right_token": right_token, "lead": lead}
    return {
        "traces": [about | {"size": request.size, "seed": request.seed, "created": now()}],
        **_graph_tables(nodes, links),
        "trace_checks": numbered(
            {"arm": arm, "lead": ours, "empty_lead": empty, "random_leads": drawn}
            for arm, (ours, empty, *drawn) in zip(CHECKS, checked, strict=True)
        ),
    }


def _varying_tokens(effects: Effects) -> list[Part]:
    """A token of the template is its own mean, but for rounding."""
    swings = effects.swings(EMBEDDING)[0, :, 0].norm(dim=-1)
    sizes = effects.by_part(EMBEDDING, effects.means[EMBEDDING])[0, :, 0].norm(dim=-1)
    return [Part(EMBEDDING, 0, back) for back in np.flatnonzero((swings > 1e-3 * sizes).cpu())[::-1].tolist()]


def _node(effects: Effects, part: Part, places: range) -> Node:
    """Before its effect is measured. `places` are those that the last positions predict, from the last one back."""
    position = int(effects.prompts.position(slice(None), part.back)[0])
    place = places[part.back] if part.back < len(places) else None
    if part.site == EMBEDDING:
        return Node(f"T{position}", "token", None, None, position, place, fold=f"T{position}")
    kind = KINDS[part.site.kind]
    name = node_name(kind, part.site.layer, part.number) + (f"@{position}" if part.back else "")
    node = Node(name, kind, part.site.layer, part.number, position, place, fold=name)
    if kind == "unit":
        activation, mean = (float(effects.pick(values, part)) for values in (effects.intact, effects.means))
        return replace(node, activation=activation, mean_activation=mean)
    pattern = effects.intact[Site("pattern", part.site.layer)][-1 - part.back, part.number, : position + 1]
    attention, first = pattern.cpu().numpy(), int(effects.at[0].argmax())
    # What comes before the first operand is the same in every prompt, so a head learns nothing there.
    return replace(node, attention=attention.tolist(), reads=first + int(attention[first:].argmax()))


def _strongest_pairs(edges: DirectEdges, count: int) -> list[tuple[int, int]]:
    """(source, target), by their estimates: so many, and the strongest into and out of each node."""
    sizes = np.abs(edges.estimates()[..., 0])
    wanted = (sizes == sizes.max(0)) | (sizes == sizes.max(1, keepdims=True))
    wanted.flat[np.argsort(-sizes, axis=None, kind="stable")[:count]] = True
    return [(source, target) for source, target in np.argwhere(wanted & (sizes > 0)).tolist()]


def _check(effects: Effects, arm: str, parts: Sequence[Part]) -> Treatment:
    if arm == "removed":
        return effects.removing(parts)
    return effects.keeping(parts, span=1 if arm == "kept_last" else None)


def _leads(effects: Effects, *groups: list[Treatment]) -> tuple[float, list[list[float]]]:
    """The intact lead, and the leads under each group of treatments. They share one pass through the weights."""
    leads = iter(effects.under(chain(*groups))[0][:, 0].tolist())
    return next(leads), [list(islice(leads, len(group))) for group in groups]


def _graph_tables(nodes: list[Node], links: list[tuple[str, str, float]]) -> dict[str, list[Row]]:
    ordered = sorted(nodes, key=lambda node: -np.inf if node.kind == "token" else -node.effect)
    return {
        "trace_nodes": numbered(
            {name: value for name, value in asdict(node).items() if name != "description"} for node in ordered
        ),
        "trace_edges": numbered(
            {"source": source, "target": target, "weight": weight}
            for source, target, weight in sorted(links, key=lambda link: -abs(link[2]))
        ),
    }
