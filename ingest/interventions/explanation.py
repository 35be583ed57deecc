"""Explaining one prompt by running the model, which covers any operands and every neuron and head."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroncat.catalog.explain import Contributions, Explanation, TokenExplanation, extremes, stored_or_live
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.tasks.asking import find_problem
from neuroncat.ingest.interventions.activations import sites
from neuroncat.ingest.interventions.edits import answers_under, intervene
from neuroncat.ingest.interventions.effects import Effects, Part
from neuroncat.ingest.interventions.run_means import has_means
from neuroncat.ingest.interventions.subject import Subject
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.direct import DirectPath, check_direct_path
from neuroncat.ingest.model.network import Kind, Site
from neuroncat.ingest.model.packing import Sequences
from neuroncat.ingest.prompts.tokens import Prompts, token_texts

MEASURED = 12  # of each sign and by each ranking, among the neurons and among the heads


def explain(
    catalog: Catalog,
    text: str,
    run: RunName = None,
    *,
    live: bool = False,
    subject: Subject | None = None,
    model: str | Path | None = None,
    device: str | None = None,
) -> Explanation:
    """From the stored grids where they can answer, unless `live`; else from the model."""
    from_model = partial(_from_model, catalog, text, run, subject, model, device)
    return stored_or_live(catalog, text, run, live, from_model)


def _from_model(
    catalog: Catalog, text: str, run: RunName, subject: Subject | None, model: Any, device: str | None
) -> Explanation:
    run, problem = find_problem(catalog, text, run)
    subject = Subject.of(catalog, run, subject, model, device)
    with subject.running() as runner:
        check_direct_path(runner.readout)
        prompts = subject.asked(problem)
        correct = bool(answers_under(runner, prompts).correct(runner.network.tokenizer)[0])
        said = problem.answers()[0] if correct else _free_answer(runner, prompts)
        return Explanation(run, problem, said, correct, list(_tokens(subject, runner, prompts)), live=True)


def _tokens(subject: Subject, runner: Runner, prompts: Prompts) -> Iterator[TokenExplanation]:
    """For the one prompt, in reading order. A right token's rival is the average answer token."""
    network, readout, at = runner.network, runner.readout, prompts.predicting
    first, positions = np.nonzero(at)
    [(_, output, seen)] = intervene(runner, prompts.sequences(), (), first, positions, network.sites())
    logits, said = output.logits.float(), output.logits.argmax(-1)
    right, usual = said.new_tensor(prompts.following[at]), said.new_tensor(prompts.answer_tokens())
    directions, is_right = readout.directions(said), said == right
    rivals = torch.where(is_right[:, None], readout.directions(usual).mean(0), readout.directions(right))
    direct = DirectPath(readout, seen)
    neurons = _parts(direct, "neuron", sites(network, "neurons"), directions, rivals)
    heads = _parts(direct, "head", sites(network, "heads"), directions, rivals)
    for read, place in enumerate(reversed(range(prompts.places))):
        logit = logits[read, said[read]]
        lead = logit - (logits[read, usual].mean() if is_right[read] else logits[read, right[read]])
        token, right_token = token_texts(network.tokenizer, np.array([int(said[read]), int(right[read])]))
        parts = [neurons[read], heads[read]]
        if has_means(subject, place):
            effects = Effects.of(subject, runner, prompts, place, everywhere=False).of_token(int(said[read]))
            rules = [effects, effects.plain()]
            parts = [_with_totals(rules, part) for part in parts]
        yield TokenExplanation(place, token, right_token, float(logit), float(lead), parts)


def _parts(
    direct: DirectPath, kind: str, where: list[Site], directions: Tensor, rivals: Tensor
) -> list[Contributions]:
    """For each read, what the neurons or the heads of these sites add to its token's logit and to its lead."""

    def joined(layers: list[Tensor]) -> np.ndarray:
        return torch.cat(layers, dim=1).float().cpu().numpy()

    logits = joined([direct.logits(site, directions) for site in where])
    leads = joined([direct.logits(site, directions - rivals) for site in where])
    activations = joined([direct.recorded[site] for site in where]) if kind == "neuron" else logits * np.nan
    width = logits.shape[1] // len(where)
    layer, index = np.repeat([site.layer for site in where], width), np.tile(np.arange(width), len(where))
    return [Contributions(kind, layer, index, *rows) for rows in zip(activations, logits, leads, strict=True)]


def _with_totals(rules: list[Effects], of: Contributions) -> Contributions:
    """With the total effects of those that lead in either direction: by their direct path, or by a gradient rule."""
    effects = rules[0]
    kind: Kind = "neurons" if of.kind == "neuron" else "heads"
    where = sites(effects.runner.network, kind)
    rankings = [of.lead, *(np.hstack([rule.estimates(site)[0, 0] for site in where]) for rule in rules)]
    chosen = np.unique(np.concatenate([extremes(ranking, MEASURED) for ranking in rankings]))
    parts = (Part(Site(kind, int(of.layer[at])), int(of.index[at])) for at in chosen)
    total = np.full(len(of.lead), np.nan)
    total[chosen] = effects.falls(effects.removing([part]) for part in parts)[:, 0]
    return replace(of, total=total)


def _free_answer(runner: Runner, prompts: Prompts) -> str:
    """What the model writes by itself, until it stops writing a number, or has as many tokens as the right words."""
    ids, said = prompts.tokens[0, : prompts.starts[0]].tolist(), ""
    for _ in range(prompts.places + prompts.checks_stop):
        [(_, output, _)] = intervene(runner, Sequences.of([ids]), (), np.array([0]), np.array([len(ids) - 1]))
        ids.append(int(output.logits.argmax()))
        [text] = token_texts(runner.network.tokenizer, np.array(ids[-1:]))
        if not prompts.problems.task.answers and not re.fullmatch(r" *-?\d*", said + text):
            return said.lstrip(" ") or text
        said += text
    return said.lstrip(" ") + "..." * prompts.checks_stop
