"""What top neurons write: their weights on the answer tokens, and the tokens that they move most."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from neuroncat.ingest.arrow import lists, table
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.progress import QUIET, Progress
from neuroncat.ingest.prompts.tokens import token_texts

TOP_TOKENS = 10
MOST_WRONG_TOKENS = 64


@dataclass(frozen=True, eq=False)
class OutputWeights:
    wanted: Tensor  # [layers, neurons]; the rows below are in this order
    tokens: np.ndarray
    weights: Tensor  # [rows, tokens]
    rows: pa.Table  # for `neuron_outputs`

    @classmethod
    def of(cls, runner: Runner, wanted: Tensor, tokens: np.ndarray, progress: Progress = QUIET) -> Self:
        columns = torch.as_tensor(tokens, device=wanted.device).long()
        found = []
        with progress.step("Reading their outputs", int(wanted.sum())) as advance:
            for layer, own in enumerate(wanted):
                for neurons in own.nonzero()[:, 0].split(512) if own.any() else ():
                    weights = runner.readout.vocabulary_weights(layer, neurons)
                    k = min(TOP_TOKENS, weights.shape[1])
                    found.append((weights[:, columns], *weights.topk(k), *weights.topk(k, largest=False)))
                    advance(len(neurons))
        weights, up, promoted, down, suppressed = (torch.cat(column) for column in zip(*found, strict=True))

        def texts(ids: Tensor) -> pa.Array:
            distinct, inverse = np.unique(ids.cpu().numpy().reshape(-1), return_inverse=True)
            flat = pa.array(token_texts(runner.network.tokenizer, distinct)).take(inverse)
            return pa.FixedSizeListArray.from_arrays(flat, ids.shape[1])

        layer_of, neuron_of = wanted.nonzero().T
        rows = table(
            layer=layer_of,
            neuron=neuron_of,
            weights=lists(weights),
            promoted=texts(promoted),
            promoted_weights=lists(up),
            suppressed=texts(suppressed),
            suppressed_weights=lists(down),
        )
        # A model with no direct path has no weights to store.
        return cls(wanted, tokens, weights, rows.filter(weights.isfinite().all(1).cpu().numpy()))

    def on_answers(self, top: Tensor, answers: np.ndarray) -> tuple[Tensor, Tensor]:
        """The weights [tokens, top neurons], and which row of them each of these answers reads."""
        order = np.argsort(self.tokens)
        columns = order[np.searchsorted(self.tokens, answers, sorter=order)]
        return self.weights[top[self.wanted]].T.nan_to_num(0.0), torch.as_tensor(columns, device=top.device)


def weighted_tokens(answer_tokens: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The tokens on which weights are stored: every answer token, then the commonest other predictions."""
    others, counts = np.unique(
        predicted[(predicted >= 0) & ~np.isin(predicted, answer_tokens)], return_counts=True
    )
    return np.concatenate([answer_tokens, others[np.argsort(-counts, kind="stable")[:MOST_WRONG_TOKENS]]])
