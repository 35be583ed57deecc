"""Gradients of the logit difference, which estimate every patch at once: gradient * (new - old)."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from neuroncat.ingest.model.batches import Batch, Runner
from neuroncat.ingest.model.network import Hook, Site
from neuroncat.ingest.model.packing import Sequences
from neuroncat.ingest.prompts.scoring import not_finite
from neuroncat.ingest.studies.items import Items
from neuroncat.ingest.studies.trials import Activations


def gradients(
    runner: Runner,
    items: Items,
    at: np.ndarray,
    wanted: Sequence[Site],
    held: Mapping[Site, np.ndarray],
    towards: Activations | None = None,
) -> Activations:
    """At the spots, of each item's logit difference; or, with `towards`, of its product with those sites.

    `held` [parts] says which heads of a site an edit would hold fixed, so that no gradient passes them.
    """
    network, spots, reads = runner.network, np.nonzero(at), np.nonzero(items.weights)
    # From its first spot on, an item shares no token: a shared one would get the sum of their gradients.
    own = np.logical_or.accumulate(at, axis=1) * np.arange(1, len(items) + 1)[:, None]
    sequences = Sequences(items.sequences().tokens, int(min(spots[1].min(), reads[1].min())), own)
    tokens = np.stack([items.following[reads], items.rivals[reads]], axis=1)
    weights = items.weights[reads]

    def work(batch: Batch) -> tuple[np.ndarray, tuple[Tensor, ...]]:
        local = np.full(len(items), -1)
        local[batch.members] = np.arange(len(batch.members))
        here: np.ndarray = np.flatnonzero(local[spots[0]] >= 0)
        read = np.flatnonzero(local[reads[0]] >= 0)
        slots = batch.slots(local[spots[0][here]], spots[1][here])
        nudges: Activations = {}
        products = []

        def tap(site: Site) -> Hook:
            def hook(tensor: Tensor) -> Tensor:
                rows = slots.to(tensor.device)
                if towards and site in towards:
                    products.append((tensor[rows].to(towards[site]) * towards[site][here]).sum())
                if site in held:
                    parts = torch.as_tensor(held[site], device=tensor.device)
                    tensor = tensor.detach().where(
                        parts.repeat_interleave(tensor.shape[1] // len(parts)), tensor
                    )
                if site in wanted:
                    nudges[site] = tensor.new_zeros(len(rows), tensor.shape[1], requires_grad=True)
                    tensor = tensor.index_add(0, rows, nudges[site])
                return tensor

            return hook

        hooks = {site: tap(site) for site in (*wanted, *held, *(towards or ()))}
        with torch.enable_grad(), network.opened(hooks, items.tokens.shape[1]):
            output, _ = batch.run(batch.slots(local[reads[0][read]], reads[1][read]), None, hooks)
            answer, rival = output.logits.gather(1, batch.tensor(tokens[read]).long()).float().T
            total = torch.stack(products).sum() if towards else (answer - rival) @ batch.tensor(weights[read])
            return here, torch.autograd.grad(total, [nudges[site] for site in wanted], materialize_grads=True)

    found: Activations = {}
    for here, parts in runner.map(sequences, work, weight=4):
        for site, part in zip(wanted, parts, strict=True):
            if site not in found:
                found[site] = torch.zeros(len(spots[0]), part.shape[1], device=network.device)
            found[site][here] = part.to(found[site])
    if not all(part.isfinite().all() for part in found.values()):
        raise not_finite("gradients", network.dtype)
    return found
