"""Blocking heads' attention to a token group, or forcing it there, where the answer is predicted."""

from dataclasses import replace

import numpy as np
import torch

from neuroncat.ingest.model.network import Network, UnservedError
from neuroncat.ingest.studies.estimates import contrast
from neuroncat.ingest.studies.head_knockouts import chosen_heads
from neuroncat.ingest.studies.items import Items
from neuroncat.ingest.studies.lab import Findings, Lab
from neuroncat.ingest.studies.trials import FALL, Treatment, sites, swap

HIDDEN = -1e4  # added to a score: softmax makes it nothing, and it still fits float16


def redirect(lab: Lab) -> Findings:
    items = lab.halves[1].items
    groups = {name: mask for at, name in enumerate(items.groups) if (mask := items.group == at).any()}
    if not groups:
        raise UnservedError("this study needs token groups: add a column that names a span of each prompt")
    heads = chosen_heads(lab)
    arms = lab.head_mask(heads), lab.random_ranks(len(items), apart_from=heads) < len(heads)
    trials = [(verb, name) for verb in ("block", "force") for name in groups]
    treatments = (
        hide(lab.network, items, groups[name] ^ (verb == "force"), chosen)
        for verb, name in trials
        for chosen in arms
    )
    scores = lab.treat(items, treatments, 2 * len(trials))
    rows = [
        contrast(
            measure,
            found[[0, 2 * turn + 1, 2 * turn + 2]][:, groups[name].any(1)],
            condition=f"{verb} {name}",
        )
        for measure, found in (("accuracy", scores.correct), (FALL, scores.falls))
        for turn, (verb, name) in enumerate(trials)
    ]
    return {"study_results": rows}


def hide(network: Network, items: Items, hidden: np.ndarray, chosen: np.ndarray) -> Treatment:
    """The chosen heads cannot see these positions, and share their attention among the others as before."""
    at = items.predicting
    bias = torch.as_tensor(hidden[np.nonzero(at)[0]], device=network.device).repeat(1, network.heads) * HIDDEN
    return [
        replace(edit, add=True) for edit in swap(dict.fromkeys(sites(network, "scores"), bias), at, chosen)
    ]
