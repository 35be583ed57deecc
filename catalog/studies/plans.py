"""The studies and their options. A request is checked here, before any model is loaded."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from neuroncat.catalog.errors import NeuroncatError, check_choice, check_count, check_seed, option

Head = tuple[int, int]
SAMPLE = 64
MAX_SAMPLE = 500  # a study holds the activations of its whole sample
HEAD_SHARE = 0.02  # of all heads: how many count as a task's own
TARGETS = ("logits", "queries", "keys", "values")


@dataclass(frozen=True)
class Study:
    name: str
    question: str
    control: str
    options: tuple[str, ...] = ()  # that it reads, besides sample and seed
    needs_run: bool = False
    takes_pairs: bool = True


def _of_neurons(name: str, question: str, control: str, *options: str) -> Study:
    return Study(name, question, control, options, needs_run=True, takes_pairs=False)


STUDIES = {
    study.name: study
    for study in (
        Study(
            "patching",
            "Which heads and MLPs carry the answer, and at which tokens?",
            "components drawn at random",
            ("top",),
        ),
        Study("circuit", "How many heads does the task need beside the MLPs?", "as many random heads"),
        _of_neurons(
            "neuron-circuit", "How many neurons a layer does it need?", "as many random neurons", "from_layer"
        ),
        _of_neurons(
            "probes", "Where can a linear probe read the answer?", "a probe fitted to shuffled labels"
        ),
        _of_neurons(
            "heuristic-knockout",
            "Does removing a heuristic's neurons hurt the prompts that it covers?",
            "as many random neurons of the same layers",
            "top",
            "mode",
            "from_layer",
        ),
        _of_neurons(
            "prompt-knockout",
            "Does a prompt depend on the neurons whose labels match it?",
            "as many labelled neurons that do not match",
            "mode",
            "from_layer",
        ),
        _of_neurons(
            "failures",
            "Do wrong answers have fewer matching neurons, or weaker ones?",
            "right answers with the same token",
            "from_layer",
        ),
        _of_neurons(
            "errors",
            "Which prompts go wrong, which neurons misfire there, and does mending them help?",
            "the other prompts, and as many random neurons of the same layers",
            "top",
        ),
        Study(
            "path-patching",
            "What reaches the logits, or chosen heads, with no other head in between?",
            "components drawn at random",
            ("top", "to", "heads", "senders"),
        ),
        Study(
            "head-knockout",
            "What is lost as the key heads go, one by one?",
            "as many random heads",
            ("top", "heads"),
        ),
        Study(
            "transfer",
            "Do other tasks need the same key heads?",
            "as many random heads",
            ("top", "heads"),
            needs_run=True,
        ),
        Study("sources", "Which tokens does each head's direct effect come from?", "as many random heads"),
        Study(
            "attention",
            "What if the key heads cannot look at a token group, or can look nowhere else?",
            "as many random heads",
            ("top", "heads"),
        ),
        _of_neurons(
            "edges",
            "Which of the leading heads and neurons feed which?",
            "the same target, from a random source of the same layer",
            "top",
        ),
    )
}


@dataclass(frozen=True)
class Options:
    sample: int = SAMPLE  # pairs or prompts in each half
    seed: int = 0
    top: int | None = None  # components to patch exactly, key heads, heuristics, or neurons
    heads: tuple[Head, ...] | None = None  # in place of the key heads
    to: str = "logits"
    senders: str = "heads"
    mode: str = "mean"
    from_layer: int | None = None  # None: the later half of the layers

    def __post_init__(self) -> None:
        check_count(self.sample, option("sample"), MAX_SAMPLE)
        check_seed(self.seed)
        if self.top is not None:
            check_count(self.top, option("top"))
        for name, choices in (("to", TARGETS), ("senders", ("heads", "mlps")), ("mode", ("zero", "mean"))):
            check_choice(getattr(self, name), choices, option(name))


@dataclass(frozen=True)
class Plan:
    study: Study
    options: Options

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self.options, name) for name in ("sample", "seed", *self.study.options)}

    def check_fits(self, layers: int, heads: int) -> None:
        options = self.options
        for layer, head in options.heads or ():
            if not (0 <= layer < layers and 0 <= head < heads):
                raise NeuroncatError(
                    f"there is no head {layer}.{head}: the model has layers 0-{layers - 1} and heads 0-{heads - 1}"
                )
        if not 0 <= (options.from_layer or 0) < layers:
            raise NeuroncatError(
                f"{option('from_layer')} must be from 0 to {layers - 1}, not {options.from_layer}"
            )
        if self.study.name == "path-patching":
            if options.heads and not max(options.heads)[0]:
                raise NeuroncatError("nothing comes before the heads of layer 0: choose later ones")
        elif (
            "heads" in self.study.options
            and 2 * (len(options.heads or ()) or options.top or 0) > layers * heads
        ):
            raise NeuroncatError(
                f"choose at most {layers * heads // 2} heads: the control needs as many others"
            )


def make_plans(name: str, with_pairs: bool = False, **given: Any) -> list[Plan]:
    """One study, or "all". An option that the study would ignore is refused."""
    given = {key: value for key, value in given.items() if value is not None}
    if name != "all" and name not in STUDIES:
        raise NeuroncatError(f"unknown study {name!r}: choose from all, {', '.join(STUDIES)}")
    read = ("sample", "seed", *(STUDIES[name].options if name != "all" else ()))
    if ignored := [key for key in given if key not in read]:
        raise NeuroncatError(f"study {name} takes no {option(ignored[0])}")
    if "heads" in given:
        given["heads"] = parse_heads(given["heads"])
    options = Options(**given)
    if name == "all":
        return _everything(options, with_pairs)
    if with_pairs and not STUDIES[name].takes_pairs:
        raise NeuroncatError(
            f"study {name} needs a run's labelled neurons and grid, so it takes no {option('pairs')}"
        )
    if name == "path-patching" and options.heads and options.to == "logits":
        raise NeuroncatError(
            f"{option('heads')} names the receivers: add {option('to')} queries, keys or values"
        )
    if name != "path-patching" and options.heads and options.top:
        raise NeuroncatError(f"give {option('heads')} or {option('top')}, not both")
    return [Plan(STUDIES[name], options)]


def parse_heads(heads: str | Sequence[Head]) -> tuple[Head, ...]:
    """Heads as people write them: "9.9, 9.6", "9:9 10:0" or "L9H9"."""
    if isinstance(heads, str):
        found = [
            re.fullmatch(r"L?(\d{1,4})[.:H](\d{1,4})", word)
            for word in re.findall(r"[^\s,;]+", heads.upper())
        ]
        if not found or not all(found):
            raise NeuroncatError(
                f"{option('heads')} takes layer.head with commas between, such as 9.9,10.0, not {heads!r}"
            )
        heads = [(int(match[1]), int(match[2])) for match in found if match]
    return tuple(dict.fromkeys((int(layer), int(head)) for layer, head in heads))


def _everything(options: Options, with_pairs: bool) -> list[Plan]:
    plans = []
    for study in STUDIES.values():
        if not (with_pairs and study.needs_run):
            plans.append(Plan(study, options))
        if study.name == "path-patching":
            plans.append(Plan(study, replace(options, senders="mlps")))
            # Each patch on a path to heads runs the whole prompt twice, so it gets half the pairs.
            plans.append(Plan(study, replace(options, to="values", sample=-(-options.sample // 2))))
    return plans
