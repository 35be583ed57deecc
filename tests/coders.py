"""Small random dictionaries of each library, and the plain hooks that read and edit their features."""

import sae_lens
import sparsify
import torch
from sae_lens.saes.sae import SAEMetadata

WIDTH = 32


def randomised(coder):
    with torch.no_grad():
        for name, weight in coder.named_parameters():
            weight.copy_(
                torch.rand_like(weight) * 0.3 if name == "threshold" else torch.randn_like(weight) * 0.2
            )
    return coder


def lens(architecture, hook, out=None, features=40, about=None, width=WIDTH, **settings):
    torch.manual_seed(0)
    kind, config = sae_lens.registry.get_sae_class(architecture)
    settings |= {"d_out": width, "apply_b_dec_to_input": False} if out else {}
    metadata = SAEMetadata(hook_name=hook, hook_name_out=out, **about or {})
    return randomised(kind(config(d_in=width, d_sae=features, metadata=metadata, **settings)))


def sparse(features=40, **settings):
    torch.manual_seed(0)
    return randomised(
        sparsify.SparseCoder(WIDTH, sparsify.SparseCoderConfig(num_latents=features, k=8, **settings))
    )


def encode(coder, inputs):
    found = coder.encode(inputs)
    if isinstance(found, tuple):
        return torch.zeros_like(found.pre_acts).scatter(1, found.top_indices, found.top_acts)
    return found


def change(coder, inputs, edit):
    """What the library's own decoder writes after the edit, less what it wrote before."""
    if isinstance(coder, sparsify.SparseCoder):
        return (edit(encode(coder, inputs)) - encode(coder, inputs)) @ coder.W_dec
    return coder.decode(edit(coder.encode(inputs))) - coder.decode(coder.encode(inputs))


@torch.no_grad()
def plain_pass(model, ids, reads, writes, added):
    """The logits, and what was read. A point is "module:in" or "module:out"; `added(read, written)` joins the second."""
    seen, handles = [], []

    def on(point, hook):
        name, side = point.split(":")
        module = model.get_submodule(name)
        if side == "in":
            handles.append(
                module.register_forward_pre_hook(lambda _, args: (hook(args[0][0])[None], *args[1:]))
            )
        else:
            handles.append(module.register_forward_hook(lambda _, __, output: hook(output[0])[None]))

    on(reads, lambda values: seen.append(values) or values)
    on(writes, lambda values: values + added(seen[0], values))
    logits = model(torch.tensor([ids])).logits[0]
    for handle in handles:
        handle.remove()
    return logits, seen[0]
