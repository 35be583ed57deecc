"""The GPU case's arithmetic and transfers, counted from its real packing, against the least that they could be.

It needs no GPU and builds no weights.
"""

import numpy as np
from shapes import SHAPES, random_llama

from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.model.batches import ROW_WIDTH
from neuroncat.ingest.model.packing import pack
from neuroncat.ingest.prompts.tokens import tokenize

TOP = 200


def main() -> None:
    layers, d_model, width, heads, key_heads, vocabulary = SHAPES["llama-8b"]
    add = make_task("add")
    prompts = tokenize(
        random_llama("toy")[1], Template.find("bare", add), make_task("add", operands=(0, 299)).problems()
    )
    sequences, count = prompts.sequences(), len(prompts)
    packing, length = pack(sequences, ROW_WIDTH), int(sequences.lengths.max())
    distinct = sum(len(np.unique(sequences.tokens[:, : end + 1], axis=0)) for end in range(length))
    per_token = 2 * layers * d_model * (3 * width + 2 * d_model + 2 * d_model * key_heads / heads)

    def teraflops(tokens: int, keys: float) -> float:
        return (tokens * (per_token + 4 * layers * d_model * keys) + count * 2 * d_model * vocabulary) / 1e12

    ways = {
        "plain batches": (count * length, length),
        "packed": (packing.tokens.size + len(packing.prefix), packing.tokens.shape[1] + len(packing.prefix)),
        "floor: each distinct prefix once": (distinct, length),
    }
    print(
        Rows(
            {"way": way, "tokens": tokens, "TFLOP": teraflops(tokens, keys)}
            for way, (tokens, keys) in ways.items()
        ).to_table()
    )

    groupings = Rulebook(prompts.problems).coarse + 1
    print(f"Group sums read {count * layers * width * groupings * 4 / 1e9:,.0f} GB on the device.")
    inputs = 3 * 8 * packing.tokens.size + count * (
        groupings * 3 * 8 + 80
    )  # ids, positions, ends; bags; indices
    print(
        f"The sweep sends at most {inputs / 1e6:.0f} MB to the device, and gets back {count * 24 / 1e6:.0f} MB."
    )
    print(
        f"The grids then take {layers * TOP * count / 1e6:.0f} MB;"
        f" every activation would take {count * layers * width * 2 / 1e9:.0f} GB."
    )


if __name__ == "__main__":
    main()
