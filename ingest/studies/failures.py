"""Right against wrong answers: how many labelled neurons match, and what they add to the right token's logit."""

from collections import defaultdict

import numpy as np
import torch

from neuroncat.catalog.tasks.task import Problems
from neuroncat.ingest.interventions.activations import read_activations
from neuroncat.ingest.model.direct import DirectPath, check_direct_path
from neuroncat.ingest.model.network import Site, UnservedError
from neuroncat.ingest.studies.context import Context, Findings
from neuroncat.ingest.studies.estimates import figure, mean
from neuroncat.ingest.studies.labelled import Labelled

FEWEST = 5


def failures(context: Context) -> Findings:
    check_direct_path(context.runner.readout)
    labelled, rows = Labelled.of(context), []
    for place in np.unique(labelled.neurons[:, 0]).tolist():
        problems = _matched(context, place)
        if len(problems) < 2 * FEWEST:
            context.note(
                f"The {context.place_name(place)} has too few wrong answers, or too few right ones, to compare."
            )
            continue
        at_place = labelled.neurons[:, 0] == place
        matching = labelled.matching(problems)[:, at_place]
        added = (_contributions(context, problems, place, labelled.neurons[at_place]) * matching).sum(1)
        for measure, found in (("matching neurons", matching.sum(1)), ("their direct logit", added)):
            wrong, right = found[0::2], found[1::2]
            rows.append(figure(measure, len(wrong), mean(wrong), mean(right), cases="wrong", place=place))
    if not rows:
        raise UnservedError("no place has enough wrong answers and enough right ones to compare")
    return {"study_results": rows}


def _matched(context: Context, place: int) -> Problems:
    """Held-out problems, wrong and right at this place by turns. Each two have the same right token, since
    some tokens are both harder and less promoted than others."""
    run = context.subject.run
    found = context.subject.catalog.arrays(
        "SELECT a, b, answer_id, predicted_id = answer_id AS right FROM predictions JOIN prompts USING (run, a, b)"
        " WHERE run = $run AND place = $place AND held_out ORDER BY a, b",
        run=run.run,
        place=place,
    )
    by_token: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for index in context.random.permutation(len(found["a"])).tolist():
        by_token[found["answer_id"][index]][int(found["right"][index])].append(index)
    twins = np.array([pair for sides in by_token.values() for pair in zip(*sides, strict=False)], dtype=int)
    chosen = context.random.permutation(twins)[: 2 * context.options.sample].ravel()
    return Problems(context.subject.catalog.task(run), found["a"][chosen], found["b"][chosen])


def _contributions(context: Context, problems: Problems, place: int, neurons: np.ndarray) -> np.ndarray:
    """[problems, neurons]: to the right token's logit less the mean logit of the run's answer tokens."""
    prompts, readout = context.subject.prompts(problems), context.runner.readout
    at = prompts.at_place(place)
    wanted = [Site("neurons", layer) for layer in np.unique(neurons[:, 1]).tolist()]
    direct = DirectPath(readout, read_activations(context.runner, prompts, at, wanted + readout.sites()))
    right, usual = (
        readout.directions(torch.as_tensor(tokens, dtype=torch.long, device=context.network.device))
        for tokens in (prompts.following[at], prompts.answer_tokens())
    )
    found = np.zeros((len(problems), len(neurons)))
    for site in wanted:
        in_layer = neurons[:, 1] == site.layer
        found[:, in_layer] = direct.logits(site, right - usual.mean(0)).cpu().numpy()[:, neurons[in_layer, 2]]
    return found
