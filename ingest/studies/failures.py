"""Right against wrong answers: how many labelled neurons match, and what they add to the right token's logit."""

from collections import defaultdict

import numpy as np
import torch

from neuroncat.catalog.tasks.arithmetic import Problems, find_operator
from neuroncat.ingest.model.network import Site, UnservedError
from neuroncat.ingest.studies.estimates import figure, mean
from neuroncat.ingest.studies.items import Items
from neuroncat.ingest.studies.lab import Findings, Lab
from neuroncat.ingest.studies.labelled import Labelled
from neuroncat.ingest.studies.trials import check_direct_path, record

FEWEST = 5


def failures(lab: Lab) -> Findings:
    check_direct_path(lab.runner)
    labelled, rows = Labelled.of(lab), []
    for place in np.unique(labelled.neurons[:, 0]).tolist():
        problems = _matched(lab, place)
        if len(problems) < 2 * FEWEST:
            lab.note(f"Place {place} has too few wrong answers, or too few right ones, to compare.")
            continue
        own = labelled.neurons[:, 0] == place
        matching = labelled.matching(problems)[:, own]
        added = (_contributions(lab, problems, place, labelled.neurons[own]) * matching).sum(1)
        for measure, found in (("matching neurons", matching.sum(1)), ("their direct logit", added)):
            wrong, right = found[0::2], found[1::2]
            rows.append(figure(measure, len(wrong), mean(wrong), mean(right), cases="wrong", place=place))
    if not rows:
        raise UnservedError("no place has enough wrong answers and enough right ones to compare")
    return {"study_results": rows}


def _matched(lab: Lab, place: int) -> Problems:
    """Held-out problems, wrong and right at this place by turns. Each two have the same right token, since
    some tokens are both harder and less promoted than others."""
    run = lab.subject.run
    found = lab.subject.catalog.arrays(
        "SELECT a, b, answer_id, predicted_id = answer_id AS right FROM predictions JOIN prompts USING (run, a, b)"
        " WHERE run = $run AND place = $place AND held_out ORDER BY a, b",
        run=run.run,
        place=place,
    )
    by_token: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for index in lab.random.permutation(len(found["a"])).tolist():
        by_token[found["answer_id"][index]][int(found["right"][index])].append(index)
    twins = np.array([pair for sides in by_token.values() for pair in zip(*sides, strict=False)], dtype=int)
    chosen = lab.random.permutation(twins)[: 2 * lab.options.sample].ravel()
    return Problems(find_operator(run.operator), found["a"][chosen], found["b"][chosen])


def _contributions(lab: Lab, problems: Problems, place: int, neurons: np.ndarray) -> np.ndarray:
    """[problems, neurons]: to the right token's logit less the mean logit of the run's answer tokens."""
    prompts, readout, every = lab.subject.prompts(problems), lab.runner.readout, np.arange(len(problems))
    items = Items.of(lab.tokenizer, prompts).unjudged()
    layers = np.unique(neurons[:, 1]).tolist()
    at = items.depth == prompts.position(every, place)[:, None]
    seen = record(lab.runner, items, at, [*(Site("neurons", layer) for layer in layers), *readout.sites()])
    answers = lab.subject.catalog.arrays(
        "FROM tokens WHERE run = $run AND is_answer", run=lab.subject.run.run
    )
    right, usual = (
        readout.directions(torch.as_tensor(tokens, dtype=torch.long, device=lab.network.device))
        for tokens in (prompts.answer(every, place), answers["token_id"])
    )
    found = np.zeros((len(problems), len(neurons)))
    for layer in layers:
        scale = readout.scale(seen) * readout.own_scale(seen, "neurons", layer)
        added = seen[Site("neurons", layer)] * readout.weights("neurons", layer, right - usual.mean(0))
        own = neurons[:, 1] == layer
        found[:, own] = (added / scale[:, None]).cpu().numpy()[:, neurons[own, 2]]
    return found
