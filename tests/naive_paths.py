"""Removing parts of a tiny Llama and patching its paths, slowly: a prompt a pass, with plain hooks."""

import re
from functools import cache

import naive
import torch


def sites(made, ids, edit=None):
    """`naive.run`, with the embedding as one more site."""
    seen = {}

    def tap(_, __, output):
        output = output.clone()
        if edit:
            edit("embedding", 0, output[0])
        seen["embedding", 0] = output[0]
        return output

    with made.model.embed_tokens.register_forward_hook(tap):
        logits, others = naive.run(made, ids, edit)
    return logits, seen | others


def fitting_means(made, catalog, place):
    """Gives means(site, position, length of prompt and answer), for a run whose prompts all have one length.

    A token of the prompt is averaged by its position, and one that predicts a place by that place.
    """
    rows = catalog.sql("FROM prompts WHERE NOT held_out AND len(answer_ids) > $place", place=place)
    seen = [(row, sites(made, row["token_ids"] + row["answer_ids"])[1]) for row in rows]

    @cache
    def means(site, position, length):
        if position < len(rows[0]["token_ids"]) - 1:
            return torch.stack([found[site][position] for _, found in seen]).mean(0)
        predicted = length - 2 - position
        having = [found for row, found in seen if len(row["answer_ids"]) > predicted]
        return torch.stack([found[site][-2 - predicted] for found in having]).mean(0)

    return means


class Patched:
    """One prompt, cut before one token of its answer. Nodes go by their names: T3, H1.2, N0:5@3."""

    def __init__(self, made, ids, place, means):
        self.made, self.ids, self.right = made, ids[: len(ids) - 1 - place], ids[-1 - place]
        self.means = lambda site, position: means(site, position, len(ids))
        logits, self.intact = sites(made, self.ids)
        self.said = int(logits[-1].argmax())
        self.lead = self.lead_of(logits)

    def lead_of(self, logits):
        rival = logits[-1, naive.DIGITS].mean() if self.said == self.right else logits[-1, self.right]
        return float(logits[-1, self.said] - rival)

    def where(self, node):
        """(site, position, columns)"""
        if node[0] == "T":
            return ("embedding", 0), int(node[1:]), slice(None)
        layer, number, *position = map(int, re.findall(r"\d+", node))
        columns = naive.columns(number) if node[0] == "H" else slice(number, number + 1)
        site = ("heads" if node[0] == "H" else "neurons", layer)
        return site, position[0] if position else len(self.ids) - 1, columns

    def removing(self, nodes):
        def edit(kind, layer, tensor):
            for site, position, columns in map(self.where, nodes):
                if site == (kind, layer):
                    tensor[position, columns] = self.means(site, position)[columns]

        return edit

    def under(self, edit):
        return self.lead_of(sites(self.made, self.ids, edit)[0])

    def without(self, nodes):
        return self.under(self.removing(nodes))

    def with_only(self, nodes, first):
        def edit(kind, layer, tensor):
            computed = tensor.clone()
            for position in range(first, len(self.ids)) if kind in ("heads", "neurons") else ():
                tensor[position] = self.means((kind, layer), position)
            for site, position, columns in map(self.where, nodes):
                if site == (kind, layer):
                    tensor[position, columns] = computed[position, columns]

        return self.under(edit)

    def edge(self, source, target, scale=1.0):
        """Path patching. With a small `scale`, the target gets only that much of its change: a first-order edge."""
        arriving = {}

        def hold(kind, layer, tensor):
            if kind in ("heads", "neurons"):
                arriving[kind, layer] = tensor.clone()
                tensor[:] = self.intact[kind, layer]
            self.removing([source])(kind, layer, tensor)

        direct = self.under(hold)
        if target == "logit":
            return self.lead - direct
        site, position, columns = self.where(target)

        def put(kind, layer, tensor):
            if site == (kind, layer):
                tensor[position, columns] += scale * (arriving[site] - self.intact[site])[position, columns]

        return (self.lead - self.under(put)) / scale
