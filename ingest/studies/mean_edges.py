"""The study `edges`: the mean direct effect of each leading head and neuron on the others, and on the lead.

All lie at the position that predicts the place. An edge to the lead is exact. Any other is the exact change in
its target times the target's plain gradient, and the strongest of those are patched exactly as well.
"""

from collections.abc import Iterator

import numpy as np

from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.traces import LOGIT, node_name
from neuroncat.ingest.interventions.direct_edges import DirectEdges
from neuroncat.ingest.interventions.effects import KINDS, Effects, Part
from neuroncat.ingest.model.network import Kind, Site, UnservedError
from neuroncat.ingest.studies.context import Context, Findings
from neuroncat.ingest.studies.estimates import figure, mean

LEADING = 48  # heads and neurons, of which a quarter are heads
PATCHED = 8  # edges at each place


def edges(context: Context) -> Findings:
    found: Findings = {"study_results": [], "mean_edges": []}
    sample = context.options.sample
    for place in range(context.subject.run.places):
        # Only a ranking is taken from the fitting prompts, so fewer will do.
        fitting = _effects(context, place, False, -(-sample // 4))
        held_out = _effects(context, place, True, sample)
        if not (fitting and held_out):
            context.note(
                f"The {context.place_name(place)} is left out: too few of its prompts differ in their token."
            )
            continue
        parts = _leading(context, place)
        with context.progress.step(
            f"Edges, {context.place_name(place)}", (1 + len(parts)) * len(held_out.prompts)
        ) as advance:
            among = DirectEdges.among(held_out, parts, parts, advance)
        found["mean_edges"] += (row | {"place": place} for row in _rows(among))
        found["study_results"] += (row | {"place": place} for row in _patched(context, fitting, among))
    if not found["mean_edges"]:
        raise UnservedError("at no place do the answers differ, so there is no choice to trace")
    return found


def _effects(context: Context, place: int, held_out: bool, count: int) -> Effects | None:
    subject, problems = context.subject, context.problems(held_out)
    having = subject.catalog.problems(subject.run, place)[0]
    problems = problems.take(problems.among(having.pairs))
    if not len(problems):
        return None
    prompts = subject.prompts(problems.take(slice(count)))
    if held_out and not np.ptp(prompts.answer(np.arange(len(prompts)), place)):
        return None
    return Effects.of(subject, context.runner, prompts, place, everywhere=False).plain()


def _leading(context: Context, place: int) -> list[Part]:
    """By the effects that the ingest measured on fitting prompts."""
    catalog, run, count = context.subject.catalog, context.subject.run, context.options.top or LEADING

    def best(kind: Kind, column: str, table: str, limit: int) -> list[Part]:
        query = f"FROM {table} WHERE run = $run AND place = $place ORDER BY effect DESC, layer, {column} LIMIT $limit"
        rows = catalog.sql(query, run=run.run, place=place, limit=limit)
        return [Part(Site(kind, row["layer"]), row[column]) for row in rows]

    heads = best("heads", "head", "heads", count // 4)
    return heads + best("neurons", "neuron", "stored_neurons", count - len(heads))


def _rows(among: DirectEdges) -> Iterator[Row]:
    def end(side: str, part: Part) -> Row:
        about = {"kind": KINDS[part.site.kind], "layer": part.site.layer, "number": part.number}
        return {side: _name(part)} | {f"{side}_{key}": value for key, value in about.items()}

    estimates = among.estimates()
    for source, target in np.argwhere(among.possible):
        ends = end("source", among.sources[source]) | end("target", among.targets[target])
        yield ends | mean(estimates[source, target]).columns("weight")
    for part, falls in zip(among.sources, among.to_lead, strict=True):
        yield end("source", part) | {"target": LOGIT, "target_kind": LOGIT} | mean(falls).columns("weight")


def _patched(context: Context, fitting: Effects, among: DirectEdges) -> Iterator[Row]:
    """The edges that are strongest on fitting prompts, each beside one into its target from a random source."""
    parts, held_out = among.sources, among.effects
    estimates = DirectEdges.among(fitting, parts, parts).estimates()
    # Less a standard error, or an edge that is large on one prompt in the few would come first.
    sizes = np.abs(estimates.mean(-1)) - estimates.std(-1) / np.sqrt(len(fitting.prompts))
    pairs = sorted(np.argwhere(among.possible).tolist(), key=lambda pair: -sizes[*pair])[:PATCHED]
    if not pairs:
        return
    drawn = dict(zip(parts, held_out.random_like(parts, context.random), strict=True))
    controls = DirectEdges.among(held_out, [drawn[parts[source]] for source, _ in pairs], parts)
    patches = [among.patch(*pair) for pair in pairs]
    patches += (controls.patch(turn, target) for turn, (_, target) in enumerate(pairs))
    with context.progress.step(
        "Patching the strongest", (1 + len(patches)) * len(held_out.prompts)
    ) as advance:
        falls, beside = np.split(held_out.falls(patches, advance), 2)
    for (source, target), fall, control in zip(pairs, falls, beside, strict=True):
        condition = f"{_name(parts[source])} to {_name(parts[target])}"
        yield figure("fall in the lead", len(fall), mean(fall), mean(control), condition=condition)


def _name(part: Part) -> str:
    return node_name(KINDS[part.site.kind], part.site.layer, part.number)
