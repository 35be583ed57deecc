"""Explaining one prompt by running the model, which covers any operands and every neuron and head."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from neuroncat.catalog import explain as stored
from neuroncat.catalog.errors import NeedsModelError, NeuroncatError
from neuroncat.catalog.explain import Contributions, Explanation, TokenExplanation
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.tasks.arithmetic import parse_problem
from neuroncat.ingest.interventions.edits import answers_under, intervene
from neuroncat.ingest.interventions.subject import Subject
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Site
from neuroncat.ingest.model.packing import Sequences
from neuroncat.ingest.model.readout import Writer
from neuroncat.ingest.prompts.tokens import Prompts, token_texts, tokenize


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
    if not live:
        try:
            return stored.explain(catalog, text, run)
        except NeedsModelError:
            pass
    problem = parse_problem(text)
    run = catalog.run(run, problem.operator.name)
    subject = Subject.of(catalog, run, subject, model, device)
    answer_tokens = catalog.arrays("FROM tokens WHERE run = $run AND is_answer", run=run.run)["token_id"]
    with subject.running() as runner:
        if np.isnan(runner.readout.multiplier):
            raise NeuroncatError(f"the neurons of run {run.run} have no direct path to the logits")
        tokenizer = runner.network.tokenizer
        prompts = tokenize(tokenizer, subject.template, problem)
        prompts = replace(prompts, checks_stop=prompts.checks_stop or run.checks_stop)
        correct = bool(answers_under(runner, prompts).correct(tokenizer)[0])
        said = str(problem.result[0]) if correct else _free_answer(runner, prompts)
        return Explanation(
            run, problem, said, correct, _tokens(runner, prompts, answer_tokens.tolist()), live=True
        )


def _tokens(runner: Runner, prompts: Prompts, answer_tokens: list[int]) -> list[TokenExplanation]:
    network, readout = runner.network, runner.readout
    places = np.arange(prompts.places)[::-1]
    first = np.zeros_like(places)
    [(_, output, seen)] = intervene(
        runner, prompts.sequences(), (), first, prompts.position(first, places), network.sites()
    )
    logits, said = output.logits.float(), output.logits.argmax(-1)
    right = torch.as_tensor(prompts.answer(first, places), device=said.device).long()
    own, is_right = readout.directions(said), said == right
    average = readout.directions(said.new_tensor(answer_tokens)).mean(0)
    directions = torch.cat([own, own - torch.where(is_right[:, None], average, readout.directions(right))])
    scale = readout.scale(seen)

    def contributions(kind: Writer, layers: list[int]) -> Tensor:
        """[(direct logit, lead), places, layers, width]"""
        scaled = (
            seen[Site(kind, at)] / (scale * readout.own_scale(seen, kind, at))[:, None] for at in layers
        )
        weights = (readout.weights(kind, at, directions).unflatten(0, (2, -1)) for at in layers)
        return torch.stack([x * w for x, w in zip(scaled, weights, strict=True)], dim=2)

    def part(kind: str, layers: list[int], activations: Tensor, both: Tensor) -> Contributions:
        layer, index = np.meshgrid(layers, np.arange(both.shape[-1]), indexing="ij")
        return Contributions(
            kind,
            layer.ravel(),
            index.ravel(),
            *(x.float().flatten().cpu().numpy() for x in (activations, *both)),
        )

    every = list(range(network.layers))
    activations = torch.stack([seen[Site("neurons", at)] for at in every], dim=1)
    neurons = contributions("neurons", every)
    heads = contributions("heads", network.attention_layers).unflatten(-1, (network.heads, -1)).sum(-1)
    explained = []
    for at, place in enumerate(places.tolist()):
        logit = logits[at, said[at]]
        rival = logits[at, answer_tokens].mean() if is_right[at] else logits[at, right[at]]
        parts = [
            part("neuron", every, activations[at], neurons[:, at]),
            part("head", network.attention_layers, heads[0, at] * torch.nan, heads[:, at]),
        ]
        token, right_token = token_texts(network.tokenizer, np.array([int(said[at]), int(right[at])]))
        explained.append(
            TokenExplanation(place, token, right_token, float(logit), float(logit - rival), parts)
        )
    return explained


def _free_answer(runner: Runner, prompts: Prompts) -> str:
    """What the model writes by itself, until it stops writing digits."""
    ids, said = prompts.tokens[0, : prompts.lengths[0] - prompts.places].tolist(), ""
    for _ in range(prompts.places + prompts.checks_stop):
        [(_, output, _)] = intervene(runner, Sequences.of([ids]), (), np.array([0]), np.array([len(ids) - 1]))
        ids.append(int(output.logits.argmax()))
        [text] = token_texts(runner.network.tokenizer, np.array(ids[-1:]))
        if not (text if said else text.lstrip(" ")).isdecimal():
            return said or text
        said += text.lstrip(" ")
    return said + "..." * prompts.checks_stop
