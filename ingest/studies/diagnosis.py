"""The study `errors`: why the model fails. At each place with enough wrong tokens, it takes three steps.

1. Rules are fitted to "this token is wrong", just as they are to a neuron.
2. Inside those rules, the top neurons are ranked by the lead that their slips cost: see `catalog.misfires`.
3. The worst are set to what their labels predict, or silenced, on errors and on prompts that were right.

Rules and neurons are chosen on the fitting half, and every figure is of the held-out half.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from neuroncat.catalog.bags import Neuron
from neuroncat.catalog.bags.random_control import control_pool, same_layers
from neuroncat.catalog.heuristics.labels import Label
from neuroncat.catalog.store.rows import Row
from neuroncat.catalog.studies import misfires
from neuroncat.catalog.studies.error_steps import BROKEN, ERROR_RATE, LOST, REPAIRED, SHARE
from neuroncat.catalog.studies.misfires import Suspect
from neuroncat.catalog.tasks.task import Task
from neuroncat.ingest.interventions.edits import Treatment, neuron_edits
from neuroncat.ingest.labels import control
from neuroncat.ingest.labels.echoes import Written
from neuroncat.ingest.labels.fitting import Fitter, place_groups
from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.model.network import UnservedError
from neuroncat.ingest.prompts.tokens import Prompts
from neuroncat.ingest.studies.context import Context, Findings
from neuroncat.ingest.studies.estimates import arms_of, contrast, figure, mean

FEWEST = 10  # wrong tokens, and right ones, in each half
MOST_RANKING = 2000  # prompts of each kind, on which the neurons are ranked
NEURONS = 10


def errors(context: Context) -> Findings:
    rows = [row for place in range(context.subject.run.places) for row in Diagnosis(context, place).rows()]
    if not rows:
        raise UnservedError(
            "no place has enough wrong tokens, and enough right ones, to find what sets them apart"
        )
    return {"study_results": rows}


@dataclass
class Diagnosis:
    context: Context
    place: int

    def __post_init__(self) -> None:
        self.catalog, self.run = self.context.subject.catalog, self.context.subject.run
        self.name = self.context.place_name(self.place)
        self.problems, self.held_out = self.catalog.problems(self.run, self.place)
        self.wrong = misfires.wrong_tokens(self.catalog, self.run, self.place)
        self.order = self.context.random.permutation(len(self.problems))

    def rows(self) -> Iterator[Row]:
        counted = f"The {self.name} is wrong on {self.wrong.sum():,} of {len(self.wrong):,} prompts"
        everywhere = np.ones_like(self.wrong)
        if not self._comparable(everywhere):
            self.context.note(f"{counted}: too few wrong or right to compare.")
            return
        rules = self.rules()
        inside = np.any([rule.active(self.problems) for rule in rules], axis=0) if rules else everywhere
        yield from self.describe(rules, inside)
        if not rules or not self._comparable(inside):
            counted += "; " + ("its rules leave too few to compare" if rules else "no rule describes which")
            counted, inside = f"{counted}, so {self.run.unit}s are judged on all prompts", everywhere
        self.context.note(f"{counted}.")

        fitting = inside & ~self.held_out
        sides = (self._some(fitting & side, MOST_RANKING) for side in (self.wrong, ~self.wrong))
        if ranked := misfires.suspects(self.catalog, self.run, self.place, *sides):
            count = self.context.options.top or NEURONS
            yield from self.accuse(ranked[:count], inside)
            yield from self.repair(ranked, count, inside)
        else:
            self.context.note(
                f"At the {self.name}, no top {self.run.unit} strays further from its labels on the errors."
            )

    def rules(self) -> list[Label]:
        """The labels of a neuron that would fire on the errors. Each is active on its side with more of them."""
        book, written = Rulebook(self.problems), self.catalog.written(self.run, self.place)
        groups = place_groups(
            book, np.arange(len(self.wrong)), self.held_out, written, True, torch.device("cpu")
        )
        fitter = Fitter(book, Written(groups, ignored=True), fine=True)
        if not control.can_label(fitter):
            return []
        indicator = torch.as_tensor(self.wrong[:, None], dtype=torch.float32)
        control.calibrate(fitter, indicator, self.context.options.seed)
        found = fitter.fit(groups.sums(indicator))
        return [
            Label(book.rules[rule].heuristic, coefficient, active_inside=coefficient > 0, is_echo=False)
            for rule, coefficient in zip(found.rule[0].tolist(), found.coefficient[0].tolist(), strict=True)
            if rule >= 0
        ]

    def describe(self, rules: list[Label], inside: np.ndarray) -> Iterator[Row]:
        """For each rule and for all together: how many errors it holds, and how often the model errs there."""
        described = [
            (rule.active_when, _english(rule, self.problems.task), rule.active(self.problems))
            for rule in rules
        ]
        if len(rules) > 1:
            described.append((" OR ".join(f"({rule.active_when})" for rule in rules), "any of these", inside))
        wrong = self.wrong[self.held_out]
        for condition, words, mask in described:
            holds = mask[self.held_out]
            yield self._split(SHARE, holds, wrong, condition=condition, cases=words)
            yield self._split(ERROR_RATE, wrong, holds, condition=condition, cases=words)

    def accuse(self, worst: list[Suspect], inside: np.ndarray) -> Iterator[Row]:
        """For each neuron, on wrong and on right prompts: the lead that it loses, and how often it breaks its label."""
        judged = inside & self.held_out
        problems, wrong = self.problems.take(judged), self.wrong[judged]
        for suspect in worst:
            _, layer, neuron = suspect.neuron
            values = self.catalog.grids(self.place, self.run, [(layer, neuron)]).values[0, judged]
            label = suspect.label.describe(problems.task)
            about = {"condition": label, "cases": "wrong", "layer": layer, "neuron": neuron}
            yield self._split(LOST, suspect.lost(problems, values), wrong, **about)
            yield self._split(BROKEN, suspect.fit.broken(problems, values), wrong, **about)

    def repair(self, ranked: list[Suspect], count: int, inside: np.ndarray) -> Iterator[Row]:
        """Treats the worst neurons, and the worst of those that share the first one's label."""
        label = ranked[0].label
        teams = {"worst": ranked[:count]}
        if (alike := [each for each in ranked if each.label.side == label.side][:count]) != ranked[:count]:
            teams["worst labelled like the first"] = alike
        active = label.active(self.problems)
        cases = {
            f"{outcome}, should be {state}": which
            for outcome, kind in (("wrong", self.wrong & inside), ("right", ~self.wrong))
            for state, side in (("silent", ~active), ("active", active))
            if len(which := self._some(kind & side & self.held_out, self.context.options.sample))
        }
        problems = self.problems.take(np.concatenate(list(cases.values())))
        prompts = self.context.subject.prompts(problems).cut_after(self.place)
        arms, treatments = [], []
        for name, team in teams.items():
            neurons = [suspect.neuron for suspect in team]
            drawn = same_layers(
                neurons, set(neurons), control_pool(self.catalog, self.run), self.context.random
            )
            for action, silence in (("set to their labels", False), ("silenced", True)):
                arms.append({"condition": f"{name}, {action}", "size": len(team), "place": self.place})
                treatments += [self._setting(prompts, some, silence) for some in (neurons, drawn)]
        right = self.context.treat(
            prompts, treatments, len(treatments), f"Repairing the {self.name}"
        ).right_at(0)
        by_case = np.split(right, np.cumsum([len(which) for which in cases.values()])[:-1], axis=1)
        for turn, arm in enumerate(arms):
            for case, outcomes in zip(cases, by_case, strict=True):
                yield contrast(REPAIRED, arms_of(outcomes, turn), cases=case, **arm)

    def _setting(self, prompts: Prompts, neurons: list[Neuron], silence: bool) -> Treatment:
        """Of prompts that are cut after this place, so that it is their place 0."""
        at = np.array([neuron._replace(place=0) for neuron in neurons])
        if silence:
            return neuron_edits(prompts, at, np.zeros(len(neurons), np.float32))
        predicted = [fit.predict(prompts.problems) for fit in self.catalog.fits(self.run, neurons)]
        return neuron_edits(prompts, at, np.column_stack(predicted).astype(np.float32))

    def _split(self, measure: str, values: np.ndarray, side: np.ndarray, **columns: object) -> Row:
        """The mean on one side, with the other side's as its control."""
        found, beside = mean(values[side]), mean(values[~side])
        return figure(measure, int(side.sum()), found, beside, place=self.place, **columns)

    def _comparable(self, among: np.ndarray) -> bool:
        return np.bincount((2 * self.held_out + self.wrong)[among], minlength=4).min() >= FEWEST

    def _some(self, among: np.ndarray, most: int) -> np.ndarray:
        return self.order[among[self.order]][:most]


def _english(rule: Label, task: Task) -> str:
    return "all but where " * (not rule.active_inside) + rule.rule.describe(task)
