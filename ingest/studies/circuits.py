"""Faithfulness: how much of the model is left when all outside a circuit is set to its mean.

    faithfulness = (NL(circuit) - NL(nothing)) / (NL(everything) - NL(nothing))

NL is the right token's logit over the largest. Both are taken from the mean logit: softmax ignores a shift,
and a ratio would not.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from neuroncat.catalog.store.rows import Row
from neuroncat.ingest.interventions.edits import neuron_edits
from neuroncat.ingest.studies.estimates import contrast, figure, ratio
from neuroncat.ingest.studies.items import Items
from neuroncat.ingest.studies.lab import Findings, Lab, head_names
from neuroncat.ingest.studies.labelled import first_layer, neuron_column
from neuroncat.ingest.studies.patching import ranked_heads
from neuroncat.ingest.studies.trials import Scores, Treatment, means, sites, swap

NEURON_SIZES = (5, 10, 25, 50, 100, 200, 400, 800)
NAMED_HEADS = 16


def head_circuit(lab: Lab) -> Findings:
    """All MLPs and the best heads by activation patching, at every position."""
    ranked = ranked_heads(lab)
    sizes = [0, *(2**power for power in range(1, 10) if 2**power < len(ranked))]
    fitting, items = (half.items for half in lab.aligned_halves)
    # Before the first token that varies, an activation is its own mean.
    width = min(fitting.starts.min(), items.starts.min()) - 1
    both = np.concatenate([fitting.tokens[:, :width], items.tokens[:, :width]])
    first = np.append((both == both[0]).all(0), False).argmin()
    fitted_at, at = (some.fed & (some.depth >= first) for some in (fitting, items))
    heads, mlps = sites(lab.network, "heads"), sites(lab.network, "mlp")
    usual = means(lab.runner, fitting, fitted_at, items, at, heads + mlps)
    of_heads, ranks = {site: usual[site] for site in heads}, lab.random_ranks(len(items))
    kept = (circuit for size in sizes for circuit in (lab.head_mask(ranked[:size]), ranks < size))
    treatments = [swap(usual, at), *(swap(of_heads, at, ~circuit) for circuit in kept)]
    lab.note(f"Heads join in this order: {head_names(ranked[:NAMED_HEADS])}.")
    return {"study_results": list(_curve(lab, lab.treat(items, treatments, len(treatments)), sizes))}


def neuron_circuit(lab: Lab) -> Findings:
    """The top neurons of each later layer, at the positions that predict the answer. All else stays intact."""
    prompts = lab.subject.prompts(lab.problems(held_out=True).take(slice(lab.options.sample)))
    rank, usual = neuron_column(lab, "rank"), neuron_column(lab, "fitting_mean")
    later = np.arange(lab.network.layers)[:, None] >= first_layer(lab)
    shuffled = lab.random.permuted(rank, axis=-1)
    sizes = [size for size in NEURON_SIZES if size < lab.network.width]

    def without(dropped: np.ndarray) -> Treatment:
        dropped = dropped & later
        return neuron_edits(
            prompts, np.arange(len(prompts)), np.argwhere(dropped), torch.as_tensor(usual[dropped])
        )

    treatments = [without(rank > 0), *(without(order > size) for size in sizes for order in (rank, shuffled))]
    scores = lab.treat(Items.of(lab.tokenizer, prompts), treatments, len(treatments))
    return {"study_results": list(_curve(lab, scores, sizes))}


def _curve(lab: Lab, scores: Scores, sizes: Sequence[int]) -> Iterator[Row]:
    """The treatments were: nothing kept; then the circuit and its control, for each size."""
    gained = scores.normalised - scores.normalised[1]
    if ratio(gained[0], gained[0]).value is None:
        lab.note(
            "The intact model is not clearly better than the empty circuit, so faithfulness is undefined."
        )
    turns = list(zip(sizes, range(2, 2 + 2 * len(sizes), 2), strict=True))
    for size, turn in turns:
        found, control = (ratio(gained[at], gained[0]) for at in (turn, turn + 1))
        yield figure("faithfulness", gained.shape[1], found, control, size=size, intact=1.0)
    for size, turn in turns:
        yield contrast("accuracy", scores.correct[[0, turn, turn + 1]], size=size)
