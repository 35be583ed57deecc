"""Finding, for every neuron, the rule of a block that correlates best with what is left to explain."""

from itertools import groupby

import torch
from torch import Tensor

from neuroncat.catalog.heuristics.conditions import number_columns
from neuroncat.catalog.heuristics.labels import MOSTLY_WRITTEN
from neuroncat.ingest.labels.echoes import Echoes, Written
from neuroncat.ingest.labels.rules import Block, Rulebook

LEAST_PROMPTS = 5  # on each side of a rule, in each half
PRICE_OF_COMPLEXITY = 0.01
PRICE_OF_ECHO = 0.1  # of two rules that differ only by written tokens, the one that says less of them wins
ROUNDING = 1e-3


class Screen:
    """A block's rules that have enough prompts at one place, and say more than the written tokens do."""

    def __init__(self, book: Rulebook, block: Block, written: Written) -> None:
        groups = written.groups
        device, total = groups.device, groups.prompts[:, None].float()
        self.span = groups.spans[block.grouping]
        masks, rules = (
            torch.as_tensor(block.masks, device=device).float(),
            torch.as_tensor(block.rules, device=device),
        )
        favour = (1 - PRICE_OF_COMPLEXITY) ** torch.as_tensor(book.complexity[block.rules], device=device)
        sizes = groups.counts[:, self.span] @ masks.T  # [halves, rules]
        enough = (torch.minimum(sizes, total - sizes) >= LEAST_PROMPTS).all(0)

        # Sums of squares on the fitting half: of the whole rule, and of what the written tokens leave of it.
        _, by_group = written.centred(written.shared_counts[:1, :, self.span].mT)
        effects = masks @ written.effects(by_group)
        whole = sizes[0] * (1 - sizes[0] / total[0])
        left = whole - (effects * (masks @ by_group[0])).sum(1)
        echoes = enough & (left <= ROUNDING * whole)
        self.echoes = Echoes(rules[echoes], effects[echoes], sizes[0, echoes] / total[0], favour[echoes])

        usable = (enough & (left > (1 - MOSTLY_WRITTEN) * whole)).cpu().numpy()
        self.rules, self.masks, self.squares = rules[usable], masks[usable], left[usable]
        self.favour = (favour * (left / whole) ** PRICE_OF_ECHO)[usable]
        weight = (self.favour / self.squares).sqrt()

        # Rules of one shape tell apart only a few cells (ten, for modulo 10), which makes their product small.
        self._shapes: list[tuple[int, Tensor, Tensor]] = []
        first, kept = 0, block.masks[usable]
        for _, run in groupby(block.shapes[usable].tolist()):
            own = slice(first, first + len(list(run)))
            cell = torch.as_tensor(number_columns(kept[own]), device=device)
            pooling = torch.nn.functional.one_hot(cell).float()  # [groups, cells]
            rows = self.masks[own][:, pooling.argmax(0)] * weight[own, None]
            self._shapes.append((first, pooling, rows.T.contiguous()))
            first = own.stop

    def strongest(self, residual: Tensor) -> Tensor:
        """From group sums [neurons, this grouping's groups], an index into `rules` for each neuron."""
        found = [_largest(residual @ pooling, rows) for _, pooling, rows in self._shapes]
        picks = torch.stack(
            [first + pick for (first, _, _), (_, pick) in zip(self._shapes, found, strict=True)], dim=1
        )
        best = torch.stack([value for value, _ in found], dim=1).argmax(1, keepdim=True)
        return picks.gather(1, best)[:, 0]


def _largest(sums: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The largest |sums @ rows| in each row, and where it is."""
    values, picks = [], []
    for part in sums.split(max(64, (2**18 if sums.is_cpu else 2**28) // rows.shape[1])):
        scores = (part @ rows).abs_()
        # On a CPU the piece is still in the cache, and numpy's argmax is vectorised where torch's is not.
        picks.append(torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1))
        values.append(scores.gather(1, picks[-1][:, None])[:, 0])
    return torch.cat(values), torch.cat(picks)
