"""Replay: are the labels enough? Every neuron is replaced by what some labels predict, or else by its mean.

Each place is replayed by itself, at the position that predicts it, with the right tokens before it. The model is
right if the right token then beats every other answer token. The arms are:

    intact          nothing is replaced
    means           every neuron is at its mean
    labels          all labels, or the best so many by contribution; never an echo
    operand_labels  the same, of the labels that name neither the result nor a sum or a difference
    other_prompt    all labels, as they predict for another prompt; the model is right if it gives that one's token

A label on the result hands the model its answer. So read `labels` beside `operand_labels`, which do not.
A place where every answer has the same token is left intact, since the neurons' means alone would give that token.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from neuroncat.catalog import dictionaries, usage
from neuroncat.catalog.bags import Bag, Neuron, saved_bag
from neuroncat.catalog.errors import NeuroncatError, check_count, check_seed, option
from neuroncat.catalog.heuristics import Heuristic
from neuroncat.catalog.intervals import wilson
from neuroncat.catalog.places import place_names
from neuroncat.catalog.rescue import save_result
from neuroncat.catalog.store.file import check_can_store
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.runs import Run, identity_of, now
from neuroncat.catalog.writer import numbered
from neuroncat.ingest.interventions.edits import Treatment, answer_logits, swap
from neuroncat.ingest.interventions.subject import Subject
from neuroncat.ingest.interventions.swings import LabelList
from neuroncat.ingest.labels.groups import Grouping
from neuroncat.ingest.model.network import Site
from neuroncat.ingest.progress import CONSOLE, Progress
from neuroncat.ingest.prompts.tokens import Prompts

SAMPLE, MOST_SAMPLE = 200, 5000
SIZES = (25, 100, 300)
Arm = tuple[str, int | None]  # its name, and how many labels it keeps


def replay(
    catalog: Catalog,
    bag: str | Bag | None = None,
    *,
    place: int | None = None,
    labels: int | Sequence[int] | None = None,
    layers: Sequence[int] | None = None,
    sample: int = SAMPLE,
    seed: int = 0,
    run: RunName = None,
    subject: Subject | None = None,
    model: str | Path | None = None,
    device: str | None = None,
    progress: Progress = CONSOLE,
) -> Rows:
    """Replay a run's labels, or only a bag's, on held-out prompts; store each arm's accuracy, and give it.

    `labels` are the sizes of the curve. Rows with no place are of whole answers, and come when no place is left out.
    With `layers`, the other layers stay intact.
    """
    check_can_store(catalog.path)
    check_seed(seed)
    check_count(sample, option("sample"), MOST_SAMPLE)
    sizes = sorted(set(np.ravel((SIZES if bag is None else ()) if labels is None else labels).tolist()))
    for size in sizes:
        check_count(size, option("labels"))
    bag = None if bag is None else saved_bag(catalog, bag)
    run = catalog.run(bag.run if bag is not None and run is None else run)
    usage.check_contributions(run)
    places = _places(catalog, run, bag, place)
    every = dictionaries.unit_layers(catalog, run)
    layers = every if layers is None else sorted(set(np.ravel(layers).tolist()))
    if not layers or not set(layers) <= set(every):
        raise NeuroncatError(
            f"{option('layers')} must be among those of run {run.run}: {', '.join(map(str, every))}"
        )
    subject = Subject.of(catalog, run, subject, model, device)

    problems, held_out = catalog.problems(run, places[0])
    order = np.random.default_rng(seed).permutation(np.flatnonzero(held_out))
    if not len(order):
        raise NeuroncatError(f"no held-out prompt has a place {places[0]}")
    prompts = subject.prompts(problems.take(order[:sample]))
    arms: list[Arm] = [("intact", None), ("means", None)]
    arms += [(name, size) for name in ("labels", "operand_labels") for size in (*sizes, None)]
    whole, rows = np.ones((len(arms), len(prompts)), dtype=bool), list[Row]()
    # Read before the model runs: by the end, another program may hold the catalog.
    in_full = place is None and places == list(usage.open_places(catalog, run)) and run.places > 1
    elsewhere = _right_elsewhere(catalog, run, prompts, places)
    for at in (at for at in places if at < prompts.places):
        right, persuaded = _replay_place(subject, bag, prompts, at, layers, arms, progress)
        whole[:, prompts.having(at)] &= right
        if not len(persuaded):
            progress.say(
                f"The {place_names(catalog, run)[at]} has no other_prompt arm: no two of the sampled prompts have the same"
                f" earlier tokens and differ in this one. A larger {option('sample')} may find some."
            )
        rows += _rows(at, [*arms, ("other_prompt", None)], [*right, persuaded])
    if in_full:
        rows += _rows(None, arms, list(whole & elsewhere))

    if layers != every:
        rows = [row | {"layers": layers} for row in rows]
    what = [
        run.identity,
        None if bag is None else list(bag.neurons.items()),
        places,
        sizes,
        sample,
        seed,
        *([layers] if layers != every else []),
    ]
    experiment = identity_of({"replay": what})[:12]
    experiment = save_result(catalog, experiment, {"replay_results": numbered(rows)}, run, bag, created=now())
    return usage.replay_results(catalog, experiment)


def _places(catalog: Catalog, run: Run, bag: Bag | None, place: int | None) -> list[int]:
    catalog.check_place(run, place or 0)
    if bag is not None and bag.run != run:
        raise NeuroncatError(f"the labels of bag {bag.name!r} are of run {bag.run.run}, not of run {run.run}")
    held = range(run.places) if bag is None else {neuron.place for neuron in bag.neurons}
    if not (asked := [at for at in held if place in (None, at)]):
        raise NeuroncatError(f"the bag has no {run.unit} at place {place}")
    if places := [at for at in usage.open_places(catalog, run) if at in asked]:
        return places
    raise NeuroncatError(
        f"every answer has the same token at place {asked[0]}, so there is nothing to replay"
    )


def _right_elsewhere(catalog: Catalog, run: Run, prompts: Prompts, places: list[int]) -> np.ndarray:
    """Whether the intact model is right at each place but these."""
    query = (
        "SELECT a, b FROM predictions WHERE run = $run AND predicted_id != answer_id"
        " AND NOT list_contains($places, place)"
    )
    wrong = catalog.sql(query, run=run.run, places=places)
    return ~prompts.problems.among((row["a"], row["b"]) for row in wrong)


def _replay_place(
    subject: Subject,
    bag: Bag | None,
    every: Prompts,
    place: int,
    layers: list[int],
    arms: list[Arm],
    progress: Progress,
) -> tuple[np.ndarray, np.ndarray]:
    """Who is right in each arm [arms, prompts with the place], and who follows another prompt [those with a partner]."""
    catalog, run, having = subject.catalog, subject.run, every.take(every.having(place))
    with catalog.session():
        labels, rules = _ranked_labels(catalog, run, place, layers, bag)
        means = catalog.neuron_values(run, "fitting_mean", place)[layers].ravel()
        problems, held_out = catalog.problems(run, place)
    fitting, prompts = problems.take(~held_out), having.cut_after(place)
    centred = np.array(
        [rule.mask(prompts.problems) - rule.mask(fitting).mean() for rule in rules], dtype=np.float32
    )
    centred = centred.reshape(len(rules), len(prompts))
    on_operands = np.array([rule.reads_only_operands(problems) for rule in rules], dtype=bool)
    chosen = {
        "means": labels.take(slice(0)),
        "labels": labels,
        "operand_labels": labels.take(on_operands[labels.rule]),
    }
    partner, tokens = _partners(having, place), having.answer(np.arange(len(having)), place)

    def predicted(kept: LabelList, masks: np.ndarray) -> Treatment:
        neurons, swings = kept.swings(masks)
        values = np.tile(means, (len(prompts), 1))
        values[:, neurons] += swings
        by_layer = torch.as_tensor(values).split(run.neurons_per_layer, dim=1)
        return swap(
            {Site("neurons", layer): part for layer, part in zip(layers, by_layer, strict=True)},
            prompts.at_place(0),
        )

    def treatments() -> Iterator[Treatment]:
        yield from (predicted(chosen[name].take(slice(size)), centred) for name, size in arms[1:])
        yield predicted(labels, centred[:, partner])

    with (
        subject.running() as runner,
        progress.step(
            f"Replaying the {place_names(catalog, run)[place]}", (len(arms) + 1) * len(prompts)
        ) as advance,
    ):
        said = prompts.answer_tokens()[answer_logits(runner, prompts, treatments(), advance).argmax(-1)]
    return said[:-1] == tokens, (said[-1] == tokens[partner])[tokens[partner] != tokens]


def _ranked_labels(
    catalog: Catalog, run: Run, place: int, layers: list[int], bag: Bag | None
) -> tuple[LabelList, list[Heuristic]]:
    """The largest contribution first. A bag has the labels that brought its neurons in."""
    found = catalog.arrays(
        "SELECT layer, neuron, heuristic, coefficient FROM stored_labels WHERE run = $run AND place = $place"
        " AND list_contains($layers, layer) AND (NOT is_echo OR $bag)"
        " ORDER BY contribution DESC NULLS LAST, layer, neuron, turn",
        run=run.run,
        place=place,
        layers=layers,
        bag=bag is not None,
    )
    if bag is not None:
        members = zip(*(found[name].tolist() for name in ("layer", "neuron", "heuristic")), strict=True)
        kept = [text in bag.neurons.get(Neuron(place, layer, neuron), ()) for layer, neuron, text in members]
        found = {name: column[np.array(kept, dtype=bool)] for name, column in found.items()}
    rules = catalog.heuristics(run, list(set(found["heuristic"])))
    index = {text: at for at, text in enumerate(rules)}
    rule = np.array([index[text] for text in found["heuristic"]], dtype=np.int64)
    neuron = np.searchsorted(layers, found["layer"]) * run.neurons_per_layer + found["neuron"]
    return LabelList(neuron, rule, found["coefficient"]), list(rules.values())


def _partners(prompts: Prompts, place: int) -> np.ndarray:
    """For each prompt, the next one with the same tokens written and another to come; itself if there is none."""
    every = np.arange(len(prompts))
    text, token = (
        Grouping.by(prompts.answer_lengths, *prompts.written(place).T).codes,
        prompts.answer(every, place),
    )
    suits = (text[:, None] == text) & (token[:, None] != token)
    return np.where(
        suits.any(1), np.where(suits, (every - every[:, None]) % len(every), len(every)).argmin(1), every
    )


def _rows(place: int | None, arms: Sequence[Arm], outcomes: Sequence[np.ndarray]) -> Iterator[Row]:
    for (arm, size), right in zip(arms, outcomes, strict=True):
        if len(right):
            low, high = wilson(int(right.sum()), len(right))
            figures = {"prompts": len(right), "accuracy": float(right.mean()), "low": low, "high": high}
            yield {"place": place, "arm": arm, "labels": size, **figures}
