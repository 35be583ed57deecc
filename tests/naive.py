"""A tiny Llama that has half learnt to add, and interventions on it done slowly: a prompt a pass, plain hooks."""

from collections import defaultdict

import numpy as np
import tiny
import torch

HEADS, D_HEAD = 4, 8
DIGITS = tiny.tokenizer().encode("0123456789")
MODULES = {
    "queries": "self_attn.q_proj",
    "keys": "self_attn.k_proj",
    "values": "self_attn.v_proj",
    "heads": "self_attn.o_proj",
    "neurons": "mlp.down_proj",
    "mlp": "mlp.down_proj",
}
# The labelled neurons that the studies take, and whether any of each one's labels calls it active on a prompt.
MATCHING = """
    SELECT place, layer, neuron, bool_or(active_inside = (heuristic IN (
        SELECT heuristic FROM prompt_heuristics WHERE a = $a AND b = $b))) AS matches
    FROM neuron_labels WHERE layer >= 1 AND rank <= 24 AND NOT is_echo
    GROUP BY place, layer, neuron, effect ORDER BY effect DESC
"""


def trained(steps=200, seed=0):
    """Right on about half of 0-19, so that there are right and wrong prompts to tell apart."""
    made, words = tiny.model(num_hidden_layers=3, num_key_value_heads=HEADS, seed=seed), tiny.tokenizer()
    texts = [f"{a} + {b} = {a + b}\n" for a in range(20) for b in range(20)]
    ids = torch.tensor([[0, *words.encode(text.ljust(13, "?"))] for text in texts])
    in_prompt = (ids == words.convert_tokens_to_ids("=")).cumsum(1) == 0
    labels = ids.masked_fill(in_prompt | (ids == words.convert_tokens_to_ids("?")), -100)
    optimiser = torch.optim.Adam(made.parameters(), 1e-2)
    for _ in range(steps):
        batch = torch.randint(len(ids), (64,))
        optimiser.zero_grad()
        made(ids[batch], labels=labels[batch]).loss.backward()
        optimiser.step()
    return made.eval()


def run(made, ids, edit=None, hidden=None):
    """Logits and every site [positions, width]. `edit(kind, layer, tensor)` may change a site in place.

    `hidden(layer)` is [heads, queries, keys]: what attention must not see.
    """
    seen, handles = {}, []

    def tap(kind, layer, tensor):
        tensor = tensor.clone()
        if edit:
            edit(kind, layer, tensor[0])
        seen[kind, layer] = tensor[0]
        return tensor

    def mask(layer, args, kwargs):
        blocked = hidden(layer) | torch.ones(len(ids), len(ids), dtype=torch.bool).triu(1)
        return args, kwargs | {"attention_mask": (blocked * -1e30)[None]}

    for layer, block in enumerate(made.model.layers):
        for kind, path in MODULES.items():
            module, at = block.get_submodule(path), (kind, layer)
            if kind in ("heads", "neurons"):
                handles.append(module.register_forward_pre_hook(lambda _, x, at=at: tap(*at, x[0])))
            else:
                handles.append(module.register_forward_hook(lambda _, __, y, at=at: tap(*at, y)))
        if hidden:
            hook = lambda _, args, kwargs, layer=layer: mask(layer, args, kwargs)  # noqa: E731
            handles.append(block.self_attn.register_forward_pre_hook(hook, with_kwargs=True))
    with torch.no_grad():
        logits = made(torch.tensor([ids])).logits[0]
    for handle in handles:
        handle.remove()
    return logits, seen


def columns(head):
    return slice(None) if head is None else slice(head * D_HEAD, (head + 1) * D_HEAD)


class Example:
    """One of a study's prompts, with its counterfactual if it has one."""

    def __init__(self, prompts, index, counterfactuals=None):
        self.ids, self.start = [int(x) for x in prompts.tokens[index] if x >= 0], int(prompts.starts[index])
        self.answer, self.group = self.ids[self.start :], prompts.group[index, : len(self.ids)]
        self.predicting = list(range(self.start - 1, len(self.ids) - 1))
        self.other = counterfactuals and Example(counterfactuals, index)

    def difference(self, logits):
        triples = zip(self.predicting, self.answer, self.other.answer, strict=False)
        return np.mean(
            [float(logits[at, right] - logits[at, rival]) for at, right, rival in triples if right != rival]
        )

    def correct(self, logits):
        said = logits.argmax(-1).tolist()
        return said[self.start - 1 : -1] == self.answer and said[-1] not in DIGITS

    def normalised(self, logits):
        centred = (logits - logits.mean(-1, keepdim=True))[self.predicting]
        return float((centred[range(len(self.answer)), self.answer] / centred.amax(-1)).mean())


def fall(made, example, logits):
    return example.difference(run(made, example.ids)[0]) - example.difference(logits)


def examples(pairs):
    return [Example(pairs.prompts, index, pairs.counterfactuals) for index in range(len(pairs))]


def unpaired(prompts):
    return [Example(prompts, index) for index in range(len(prompts))]


def by(rows, *keys):
    return {tuple(row.get(key) for key in keys): row for row in rows}


def role(example, position):
    """Answer positions by their step. The others by their group, or the group before, and their distance to its end."""
    if position >= example.start - 1:
        return position - example.start
    group = example.group[: example.start - 1].tolist()
    latest = [max(group[: at + 1]) for at in range(len(group))]
    stretch = list(zip(group, latest, strict=True))
    return stretch[position], stretch[position:].count(stretch[position])


def mean_ablation(made, fitting, positions):
    """Gives logits(example, dropped), where dropped is [(kind, layer, head)]."""
    seen = defaultdict(list)
    for example in fitting:
        found = run(made, example.ids)[1]
        for position in positions(example):
            for site, values in found.items():
                seen[site, role(example, position)].append(values[position])
                seen[site, None].append(values[position])
    means = {key: torch.stack(values).mean(0) for key, values in seen.items()}

    def logits(example, dropped):
        def edit(kind, layer, tensor):
            for head in (head for *site, head in dropped if site == [kind, layer]):
                for position in positions(example):
                    usual = means.get(((kind, layer), role(example, position)), means[(kind, layer), None])
                    tensor[position, columns(head)] = usual[columns(head)]

        return run(made, example.ids, edit)[0]

    return logits


def as_heads(heads):
    return [("heads", int(layer), int(head)) for layer, head in heads]


def examples_of(context, problems):
    return unpaired(context.subject.prompts(problems))


def without(made, example, neurons):
    """`neurons` are rows with a place, layer and neuron, and the value to set if it is not zero."""

    def edit(kind, layer, tensor):
        for row in neurons if kind == "neurons" else ():
            if row["layer"] == layer and row["place"] < len(example.answer):
                tensor[len(example.ids) - 2 - row["place"], row["neuron"]] = row.get("value", 0)

    return run(made, example.ids, edit)[0]


def answer_logits(model, prompt, changes):
    """Logits from the end of the prompt on. `changes` maps (place, layer, neuron) to a function of the activation."""

    def edit(layer, neurons):
        for (place, of_layer, neuron), change in changes.items():
            if of_layer == layer and place < len(prompt["answer_ids"]):
                neurons[-2 - place, neuron] = change(neurons[-2 - place, neuron])

    return tiny.plain_pass(model, prompt["token_ids"] + prompt["answer_ids"], edit)[0][
        len(prompt["token_ids"]) - 1 :
    ]
