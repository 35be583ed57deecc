"""A tiny model whose last layer's first neurons are set by hand, as functions of the sum and the answer so far."""

import re

import tiny
import torch

LAYER = 1


def model(neurons, writes=None):
    """Each of `neurons` is a function of (a, b, written), where `written` is the answer's text so far.

    `writes` gives some of them, by index, the digit that they raise; with None, a neuron writes nothing.
    """
    made, pieces = tiny.model(), tiny.tokenizer().convert_ids_to_tokens(range(len(tiny.tokenizer())))
    fed = []

    def values(text):
        asked = re.fullmatch(r"<s>(\d+)\+(\d+)=(\d*)", text)
        return [float(neuron(int(asked[1]), int(asked[2]), asked[3])) if asked else 0.0 for neuron in neurons]

    def activation(_, __, output):
        rows = [[pieces[token] for token in row] for row in fed.pop()]
        wanted = [[values("".join(row[: end + 1])) for end in range(len(row))] for row in rows]
        return torch.cat([output.new_tensor(wanted), output[..., len(neurons) :]], dim=-1)

    def refuse_packing(_, __, keywords):
        if keywords.get("position_ids") is not None:
            raise ValueError("the planted neurons read each row as one prompt")

    mlp = made.model.layers[LAYER].mlp
    for index, digit in (writes or {}).items():
        unembed = (made.lm_head.weight * made.model.norm.weight).detach()[
            tiny.tokenizer().encode("0123456789")
        ]
        mlp.down_proj.weight.data[:, index] = 0 if digit is None else torch.linalg.pinv(unembed)[:, digit]
    made.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].tolist()))
    made.model.register_forward_pre_hook(refuse_packing, with_kwargs=True)
    mlp.act_fn.register_forward_hook(activation)
    mlp.up_proj.register_forward_hook(
        lambda _, __, output: output.index_fill(-1, torch.arange(len(neurons)), 1)
    )
    return made
