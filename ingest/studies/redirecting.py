"""Blocking heads' attention to a token group, or forcing it there, where the answer is predicted."""

import numpy as np
import torch

from neuroncat.ingest.interventions.activations import sites
from neuroncat.ingest.interventions.edits import Treatment, swap
from neuroncat.ingest.model.network import Network, UnservedError
from neuroncat.ingest.prompts.tokens import Prompts
from neuroncat.ingest.studies.context import NO_GROUPS, Context, Findings
from neuroncat.ingest.studies.estimates import FALL, arms_of, contrast
from neuroncat.ingest.studies.head_knockouts import chosen_heads

HIDDEN = -1e4  # added to a score: softmax makes it nothing, and it still fits float16


def redirect(context: Context) -> Findings:
    prompts = context.halves[1].prompts
    groups = {name: mask for at, name in enumerate(prompts.groups) if (mask := prompts.group == at).any()}
    if not groups:
        raise UnservedError(NO_GROUPS)
    heads = chosen_heads(context)
    arms = context.head_mask(heads), context.random_ranks(len(prompts), apart_from=heads) < len(heads)
    trials = [(verb, name) for verb in ("block", "force") for name in groups]
    treatments = (
        hide(context.network, prompts, groups[name] ^ (verb == "force"), chosen)
        for verb, name in trials
        for chosen in arms
    )
    answers = context.treat(prompts, treatments, 2 * len(trials))
    rows = [
        contrast(measure, arms_of(found, turn)[:, groups[name].any(1)], condition=f"{verb} {name}")
        for measure, found in (("accuracy", answers.correct(context.tokenizer)), (FALL, answers.falls))
        for turn, (verb, name) in enumerate(trials)
    ]
    return {"study_results": rows}


def hide(network: Network, prompts: Prompts, hidden: np.ndarray, chosen: np.ndarray) -> Treatment:
    """The chosen heads cannot see these positions, and share their attention among the others as before."""
    at = prompts.predicting
    bias = torch.as_tensor(hidden[np.nonzero(at)[0]], device=network.device).repeat(1, network.heads) * HIDDEN
    return swap(dict.fromkeys(sites(network, "scores"), bias), at, chosen, operation="add")
