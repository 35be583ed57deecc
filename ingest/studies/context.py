"""What a study is given: the model, its options, and prompts to choose on and to judge on."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.places import place_names
from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.studies.plans import Head, Options, Plan
from neuroncat.catalog.tasks.pairs import PairsFile, TextPair
from neuroncat.catalog.tasks.task import Problems
from neuroncat.ingest.interventions.edits import Treatment, treat
from neuroncat.ingest.interventions.subject import Subject
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.network import Network, UnservedError
from neuroncat.ingest.progress import Progress
from neuroncat.ingest.prompts.counterfactuals import Pairs
from neuroncat.ingest.prompts.scoring import Answers
from neuroncat.ingest.prompts.spans import with_groups
from neuroncat.ingest.prompts.tokens import Prompts

Findings = dict[str, list[Row]]  # a study's rows, by table
NO_DIFFERENCE = "one answer's tokens begin the other's, so no logit tells them apart"
NO_GROUPS = "this study needs token groups: add a column that names a span of each prompt"
FEWEST_RIGHT = 20  # with fewer right answers in a half, a study uses wrong ones too


class Context:
    def __init__(
        self,
        runner: Runner,
        plan: Plan,
        subject: Subject | None,
        pairs_file: PairsFile | None,
        progress: Progress,
        memo: dict[Hashable, Any],
    ) -> None:
        self.runner, self.network, self.tokenizer = runner, runner.network, runner.network.tokenizer
        self.plan, self.options, self.pairs_file, self.progress = plan, plan.options, pairs_file, progress
        self._subject = subject
        self.memo = memo  # shared by the studies of one call, which have one seed and one source of prompts
        self.random = np.random.default_rng([plan.options.seed, 6])
        self.notes: list[str] = []

    def note(self, text: str) -> None:
        """Something to know before quoting the result. It is stored and shown with it."""
        if text not in self.notes:
            self.notes.append(text)

    def treat(
        self, prompts: Prompts, treatments: Iterable[Treatment], count: int, label: str = ""
    ) -> Answers:
        """`edits.treat`, with a progress bar for so many treatments."""
        with self.progress.step(label or self.plan.study.name, (1 + count) * len(prompts)) as advance:
            return treat(self.runner, prompts, treatments, advance)

    @property
    def subject(self) -> Subject:
        assert self._subject, "only studies that need a run may ask for it"
        return self._subject

    def place_name(self, place: int) -> str:
        return place_names(self.subject.catalog, self.subject.run)[place]

    @cached_property
    def halves(self) -> tuple[Pairs, Pairs]:
        """Fitting and held-out pairs."""
        if self._subject:
            return self._run_pairs(False), self._run_pairs(True)
        return self.file_halves

    @cached_property
    def aligned_halves(self) -> tuple[Pairs, Pairs]:
        """Those of them that can be patched position by position."""
        fitting, held_out = (half.take(half.aligned) for half in self.halves)
        if not len(fitting) or not len(held_out):
            raise UnservedError("this study needs pairs whose two prompts have the same number of tokens")
        if lost := sum(map(len, self.halves)) - len(fitting) - len(held_out):
            self.note(f"{lost} pairs are left out: their two prompts differ in their number of tokens.")
        return fitting, held_out

    @cached_property
    def file_halves(self) -> tuple[Pairs, Pairs]:
        file = self.pairs_file
        assert file
        fitting, held_out = halves_of(file, self.tokenizer, self.options)
        taken = sum(min(len(half), self.options.sample) for half in file.halves(self.options.seed))
        if taken < len(file.pairs):
            self.note(f"{taken} of the file's {len(file.pairs)} pairs are taken: a larger sample takes more.")
        if lost := taken - len(fitting) - len(held_out):
            self.note(f"{lost} pairs are left out: {NO_DIFFERENCE}.")
        if file.ignored:
            self.note(f"These columns name no token group, so are unused: {', '.join(file.ignored)}.")
        if any("\\n" in pair.prompt for pair in file.pairs):
            self.note("A typed \\n is a backslash and an n here: for a line break, put one in the cell.")
        if glued := next(filter(_glued, file.pairs), None):
            self.note(f"Check the spaces: the model is asked for {glued.prompt[-20:] + glued.answer!r}.")
        return fitting, held_out

    def problems(self, held_out: bool, right: bool = True) -> Problems:
        """A half of the run's problems, shuffled; with `right`, those that the model gets right."""
        catalog, run = self.subject.catalog, self.subject.run
        if "problems" not in self.memo:
            with catalog.session():
                self.memo["problems"] = *catalog.problems(run), catalog.matching("correct", run)
        problems, half, correct = self.memo["problems"]
        usable = half == held_out
        if right:
            if min((correct & half).sum(), (correct & ~half).sum()) >= FEWEST_RIGHT:
                usable &= correct
            else:
                self.note(
                    "The model gets too few prompts right, so wrong ones are used too: this is no circuit for the task."
                )
        order = np.random.default_rng(self.options.seed).permutation(len(problems))
        return problems.take(order[usable[order]])

    def held_out_prompts(self, count: int) -> Prompts:
        """The first so many of `problems`."""
        return self.subject.prompts(self.problems(held_out=True).take(slice(count)))

    def _run_pairs(self, held_out: bool) -> Pairs:
        """Each prompt gets a counterfactual with another result, and with its tokens in the same places."""
        problems = self.problems(held_out).take(slice(8 * self.options.sample + 100))
        prompts = with_groups(self.tokenizer, self.subject.prompts(problems))
        waiting: dict[Hashable, int] = {}
        found = []
        shapes = zip(prompts.lengths, prompts.starts, map(bytes, prompts.group), strict=True)
        for index, shape in enumerate(shapes):
            partner = waiting.setdefault(shape, index)
            if problems.result[partner] != problems.result[index]:
                found.append((waiting.pop(shape), index))
        if not found:
            raise UnservedError(f"run {self.subject.run.run} has too few prompts to pair up")
        first, second = np.array(found[: self.options.sample]).T
        return Pairs.of(prompts.take(first), prompts.take(second))

    def head_mask(self, heads: Sequence[Head]) -> np.ndarray:
        """[layers, heads]"""
        mask = np.zeros((self.network.layers, self.network.heads), dtype=bool)
        for layer, head in heads:
            if layer not in self.network.attention_layers:
                raise NeuroncatError(f"layer {layer} has no attention heads")
            mask[layer, head] = True
        return mask

    def random_ranks(self, count: int, apart_from: Sequence[Head] = ()) -> np.ndarray:
        """[count, layers, heads]: `ranks < n` is n random heads. Each prompt gets a draw of its own, so
        that a control's interval covers the luck of the draw too."""
        allowed = self.head_mask(every_head(self.network)) & ~self.head_mask(apart_from)
        keys = np.where(allowed.ravel(), self.random.random((count, allowed.size)), 2)
        return np.where(allowed, keys.argsort(1).argsort(1).reshape(count, *allowed.shape), allowed.size)


def every_head(network: Network) -> list[Head]:
    return [(layer, head) for layer in network.attention_layers for head in range(network.heads)]


def head_names(heads: Iterable[Head]) -> str:
    return ", ".join(f"{layer}.{head}" for layer, head in heads)


def halves_of(pairs_file: PairsFile, tokenizer: Any, options: Options) -> tuple[Pairs, Pairs]:
    """A file's fitting and held-out pairs. It needs no weights, so a bad row is found before they load."""
    halves = []
    for half in pairs_file.halves(options.seed):
        # Intervals count prompts as independent trials, so each is used once.
        once = list({pair.prompt: pair for pair in half}.values())
        pairs = Pairs.from_text(tokenizer, once[: options.sample], pairs_file.groups)
        if not (differs := pairs.prompts.weights.sum(1) > 0).any():
            raise NeuroncatError(f"{half[0].where}: {NO_DIFFERENCE}")
        halves.append(pairs.take(differs))
    return halves[0], halves[1]


def _glued(pair: TextPair) -> bool:
    joint = pair.prompt[-1] + pair.answer[0]
    return joint.isascii() and joint.isalpha()
