"""Faithfulness: how much of the model is left when all outside a circuit is set to its mean.

    faithfulness = (NL(circuit) - NL(nothing)) / (NL(everything) - NL(nothing))

NL is the right token's logit over the largest. Both are taken from the mean logit: softmax ignores a shift,
and a ratio would not.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from neuroncat.catalog.store.rows import Row
from neuroncat.ingest.interventions.activations import mean_activations, sites
from neuroncat.ingest.interventions.edits import knockout, swap
from neuroncat.ingest.prompts.scoring import Answers
from neuroncat.ingest.studies.context import Context, Findings, head_names
from neuroncat.ingest.studies.estimates import contrast, figure, ratio
from neuroncat.ingest.studies.labelled import first_layer, neuron_column
from neuroncat.ingest.studies.patching import ranked_heads

NEURON_SIZES = (5, 10, 25, 50, 100, 200, 400, 800)
NAMED_HEADS = 16


def head_circuit(context: Context) -> Findings:
    """All MLPs and the best heads by activation patching, at every position."""
    ranked = ranked_heads(context)
    sizes = [0, *(2**power for power in range(1, 10) if 2**power < len(ranked))]
    fitting, prompts = (half.prompts for half in context.aligned_halves)
    # Before the first token that varies, an activation is its own mean.
    width = min(fitting.starts.min(), prompts.starts.min()) - 1
    both = np.concatenate([fitting.tokens[:, :width], prompts.tokens[:, :width]])
    first = np.append((both == both[0]).all(0), False).argmin()
    fitted_at, at = (some.fed & (some.depth >= first) for some in (fitting, prompts))
    heads, mlps = sites(context.network, "heads"), sites(context.network, "mlp")
    usual = mean_activations(context.runner, fitting, fitted_at, prompts, at, heads + mlps)
    of_heads, ranks = {site: usual[site] for site in heads}, context.random_ranks(len(prompts))
    kept = (circuit for size in sizes for circuit in (context.head_mask(ranked[:size]), ranks < size))
    treatments = [swap(usual, at), *(swap(of_heads, at, ~circuit) for circuit in kept)]
    context.note(f"Heads join in this order: {head_names(ranked[:NAMED_HEADS])}.")
    answers = context.treat(prompts, treatments, len(treatments))
    return {"study_results": list(_curve(context, answers, sizes))}


def neuron_circuit(context: Context) -> Findings:
    """The top neurons of each later layer, at the positions that predict the answer. All else stays intact."""
    prompts = context.held_out_prompts(context.options.sample)
    rank, usual = neuron_column(context, "rank"), neuron_column(context, "fitting_mean")
    later = np.arange(context.network.layers)[:, None] >= first_layer(context)
    # A feature that never fires has rank 0, and stays out of both the circuit and its control.
    drawn = context.random.permuted(rank.argsort().argsort(), axis=-1)
    shuffled = (np.where(rank > 0, drawn, np.inf).argsort().argsort() + 1) * (rank > 0)
    sizes = [size for size in NEURON_SIZES if size < rank.max()]
    dropped = [rank > 0, *(order > size for size in sizes for order in (rank, shuffled))]
    treatments = (knockout(prompts, np.argwhere(mask & later), usual) for mask in dropped)
    answers = context.treat(prompts, treatments, len(dropped))
    return {"study_results": list(_curve(context, answers, sizes))}


def _curve(context: Context, answers: Answers, sizes: Sequence[int]) -> Iterator[Row]:
    """The treatments were: nothing kept; then the circuit and its control, for each size."""
    gained, correct = answers.normalised - answers.normalised[1], answers.correct(context.tokenizer)
    if ratio(gained[0], gained[0]).value is None:
        context.note(
            "The intact model is not clearly better than the empty circuit, so faithfulness is undefined."
        )
    turns = list(zip(sizes, range(2, 2 + 2 * len(sizes), 2), strict=True))
    for size, turn in turns:
        found, control = (ratio(gained[at], gained[0]) for at in (turn, turn + 1))
        yield figure("faithfulness", gained.shape[1], found, control, size=size, intact=1.0)
    for size, turn in turns:
        yield contrast("accuracy", correct[[0, turn, turn + 1]], size=size)
