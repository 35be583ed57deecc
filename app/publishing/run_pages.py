"""The pages of one run: what each one reads from the catalog. The templates lay it out."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from markupsafe import Markup

from neuroncat.app.publishing.rendering import INDEX, Website
from neuroncat.app.trace_drawing import trace_svg
from neuroncat.catalog import bags, dictionaries, summary, usage
from neuroncat.catalog.bags import Neuron, designs
from neuroncat.catalog.browsing import browse, carriers
from neuroncat.catalog.browsing.showcase import leading_neurons
from neuroncat.catalog.neuron_notes import notes_of
from neuroncat.catalog.places import place_names, readable
from neuroncat.catalog.portrait import answer_weights, portrait
from neuroncat.catalog.store.literals import listed
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.studies.results import stored_results
from neuroncat.catalog.traces import READING, Trace
from neuroncat.catalog.traces.requests import list_traces

HEURISTICS = 25  # of each place
BAG_CARDS, BAG_ROWS = 12, 200


class RunPages:
    """Files are named by numbers, so that no name from the catalog becomes a path.

    Each page holds the catalog only while it is made, so that an ingest can store its run in between.
    """

    def __init__(self, site: Website, catalog: Catalog, run: Run, number: int, top: int, alone: bool) -> None:
        self.site, self.catalog, self.run = site, catalog, run
        self.number, self.alone = number, alone
        self.place_names = place_names(catalog, run)
        self.places = usage.open_places(catalog, run) or {0: f"the {self.place_names[0]}"}
        self.task, self.left_out = catalog.task(run), catalog.left_out(run)
        self.neurons = [each for each in leading_neurons(catalog, run, top) if each.place in self.places]
        self.notes = notes_of(catalog, run)

    def file(self, *parts: object) -> str:
        """The name of a page, such as that of `file("bag", 2)`. With no parts, the overview's."""
        return (
            "-".join(map(str, ("run", self.number, *parts))) + ".html" if parts or not self.alone else INDEX
        )

    def neuron_file(self, neuron: Neuron | None) -> str | None:
        return self.file("neuron", *neuron) if neuron and neuron in self.neurons else None

    def write(self) -> None:
        for page in (self._overview, self._heuristics, self._neurons, self._traces, self._studies):
            with self.catalog.session():
                page()
        for neuron in self.neurons:
            with self.catalog.session():
                of = portrait(self.catalog, neuron.layer, neuron.neuron, neuron.place, self.run)
                weights = answer_weights(self.catalog, of)
            self._page("neuron", f"L{neuron.layer} N{neuron.neuron}", *neuron, of=of, weights=weights)
        listing = [row for row in bags.list_bags(self.catalog) if row["run"] == self.run.run]
        self._page("bags", "Bags", bags=listing)
        for number, row in enumerate(listing, start=1):
            with self.catalog.session():
                self._bag(number, bags.load_bag(self.catalog, row["bag"]))

    def _page(self, kind: str, title: str, *parts: object, **context: Any) -> None:
        name = self.file() if kind == "overview" else self.file(kind, *parts)
        shared = {"pages": self, "catalog": self.catalog, "run": self.run, "kind": kind, "title": title}
        shared["left_out"] = self.left_out
        self.site.page(name, f"{kind}.html", **shared, **context)

    @cached_property
    def _carriers(self) -> dict[int, list[carriers.Carrier]]:
        """None for a run of 0.2.0, whose warning says why."""
        places = self.places if self.run.method > 1 else ()
        return {place: carriers.leading(self.catalog, self.run, place, HEURISTICS) for place in places}

    def _overview(self) -> None:
        self._page(
            "overview",
            self.run.run,
            warnings=list(summary.warnings(self.catalog, self.run)),
            fit=list(dictionaries.fit_report(self.catalog, self.run)),
            unit_count=dictionaries.unit_count(self.catalog, self.run),
            coverage=summary.coverage(self.catalog, self.run),
            carriers={place: found[: carriers.SHOWN] for place, found in self._carriers.items()},
            replays=self._replays(None),
        )

    def _replays(self, bag: str | None) -> dict[int, Rows]:
        return {place: usage.replay_at(self.catalog, self.run, place, bag) for place in self.places}

    def _heuristics(self) -> None:
        self._page("heuristics", "Heuristics", carriers=self._carriers)

    def _neurons(self) -> None:
        cards = self._cards(browse.describe(self.catalog, self.run, self.neurons))
        labels = self.catalog.sql(
            "SELECT place, layer, neuron, description, heuristic, polarity, is_echo FROM neuron_labels"
            f" SEMI JOIN {listed('place, layer, neuron', self.neurons)} USING (place, layer, neuron)"
            " WHERE run = $run AND NOT is_echo ORDER BY turn",
            run=self.run.run,
        )
        by_neuron = {card["at"]: card for card in cards}
        for neuron, label in zip(browse.neurons_in(labels), labels, strict=True):
            by_neuron[neuron].setdefault("labels", []).append(label)
        self._page("neurons", f"{self.run.unit.title()}s", cards=cards)

    def _cards(self, rows: Sequence[Row]) -> list[Row]:
        neurons = browse.neurons_in(rows)
        grids = browse.grids_of(self.catalog, self.run, neurons)
        return [row | {"at": at, "grid": grids.get(at)} for row, at in zip(rows, neurons, strict=True)]

    def _bag(self, number: int, bag: bags.Bag) -> None:
        done = designs.list_ablations(self.catalog, bag.name)
        self._page(
            "bag",
            bag.name,
            number,
            bag=bag,
            cards=self._cards(browse.describe_members(self.catalog, bag, list(bag.neurons)[:BAG_CARDS])),
            members=readable(
                bags.show_bag(self.catalog, bag.narrowed(None, BAG_ROWS)), self.place_names, self.run.unit
            ),
            ablations=[(row, designs.results(self.catalog, row["experiment"])) for row in done],
            replays=self._replays(bag.name),
        )

    def _traces(self) -> None:
        traces = [Trace.load(self.catalog, row["experiment"]) for row in list_traces(self.catalog, self.run)]
        self._page("traces", "Traces", traces=traces)
        for number, trace in enumerate(traces, start=1):
            svg = Markup(trace_svg(self.catalog, trace, lambda node: self.neuron_file(node.neuron)))
            self._page("trace", f"Trace of {trace.prompt}", number, trace=trace, svg=svg, reading=READING)

    def _studies(self) -> None:
        self._page("studies", "Studies", results=list(stored_results(self.catalog, self.run.run).values()))
