"""Linear probes: after which layer, and at which token, can each token of the answer be read?"""

from collections.abc import Iterator

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.studies.results import OWN_POSITION
from neuroncat.ingest.interventions.activations import read_activations
from neuroncat.ingest.model.network import Site, UnservedError
from neuroncat.ingest.prompts.spans import with_groups
from neuroncat.ingest.prompts.tokens import Prompts
from neuroncat.ingest.studies.context import Context, Findings
from neuroncat.ingest.studies.estimates import figure, mean

PER_SAMPLE = 8  # a probe needs many more prompts than a patch, and each costs far less
FEWEST = 20
PENALTY = 0.1  # for each standardised feature


def probes(context: Context) -> Findings:
    fitting, held_out = (
        context.problems(half, right=False).take(slice(PER_SAMPLE * context.options.sample))
        for half in (False, True)
    )
    problems = type(fitting)(fitting.task, np.append(fitting.a, held_out.a), np.append(fitting.b, held_out.b))
    prompts = with_groups(context.tokenizer, context.subject.prompts(problems))
    fits = np.arange(len(prompts)) < len(fitting)
    positions = {
        f"end of {name}": (prompts.depth * (prompts.group == index)).argmax(1)
        for index, name in enumerate(prompts.groups)
        if (prompts.group == index).any(1).all()
    } | {"end of prompt": prompts.starts - 1}
    ends = [prompts.depth == where[:, None] for where in positions.values()]
    at = np.any([prompts.predicting, *ends], axis=0)
    after = [*(Site("residual", layer) for layer in range(1, context.network.layers)), Site("final")]
    context.progress.say(f"Reading the residual stream of {len(prompts)} prompts.")
    seen = read_activations(context.runner, prompts, at, after)
    streams = [seen.pop(site).float().cpu().numpy() for site in after]
    spot = at.cumsum().reshape(at.shape) - 1

    rows: list[Row] = []
    places = list(_places(prompts, fits))
    with context.progress.step("probes", len(places) * (len(positions) + 1) * len(streams)) as advance:
        for place, having in places:
            tokens, predicting = prompts.answer(having, place), prompts.position(slice(None), place)
            shuffled = context.random.permutation(tokens[fits[having]])
            for name, where in (positions | {OWN_POSITION: predicting}).items():
                for layer, stream in enumerate(streams):
                    found, control = probe(
                        stream[spot[having, where[having]]], tokens, shuffled, fits[having]
                    )
                    about = {"condition": name, "place": place, "layer": layer}
                    rows.append(figure("accuracy", len(found), mean(found), mean(control), **about))
                    advance(1)
    if not rows:
        raise UnservedError("the run has too few prompts to fit a probe")
    return {"study_results": rows}


def probe(
    features: np.ndarray, tokens: np.ndarray, shuffled: np.ndarray, fits: np.ndarray
) -> list[np.ndarray]:
    """Which held-out tokens are read rightly: by a probe fitted to the true ones, and to the shuffled."""
    features = StandardScaler().fit(features[fits]).transform(features)
    # A ridge classifier regresses on one-hot labels, so both probes can share one factorisation.
    classes = np.unique(shuffled)
    targets = np.hstack([labels[:, None] == classes for labels in (tokens[fits], shuffled)]).astype(
        np.float32
    )
    scores = Ridge(alpha=PENALTY * features.shape[1]).fit(features[fits], targets).predict(features[~fits])
    return [classes[half.argmax(1)] == tokens[~fits] for half in np.hsplit(scores, 2)]


def _places(prompts: Prompts, fits: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """The places that have enough prompts and more than one token, with their prompts."""
    for place in range(prompts.places):
        having = prompts.having(place)
        enough = min(fits[having].sum(), (~fits[having]).sum()) >= FEWEST
        if enough and len(np.unique(prompts.answer(having[fits[having]], place))) > 1:
            yield place, having
