"""A bag as an object: combine it like a set, save it, and export it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from neuroncat.app.objects import recast
from neuroncat.app.objects.bound_neuron import Address, BoundNeuron, addressed
from neuroncat.catalog.bags import Bag, delete_bag, editing, save_bag, show_bag
from neuroncat.catalog.compose import combine
from neuroncat.catalog.export import export
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Rows, html_block

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@dataclass(frozen=True, eq=False, repr=False)
class BoundBag(Bag):
    """Some of a run's neurons, the most important first. `|`, `&` and `-` each give a new, unsaved bag."""

    catalog: Catalog = field(kw_only=True)

    @property
    def rows(self) -> Rows:
        """A row for each neuron, with the labels that brought it in."""
        found = show_bag(self.catalog, self)
        return found.select(*dict.fromkeys(["layer", "neuron", "place", *found.columns]))

    def save(self, name: str, overwrite: bool = False) -> "BoundBag":
        """Store it, and give the stored bag. With `overwrite`, a bag of this name gives way, with its results."""
        return self._bound(save_bag(self.catalog, name, self, overwrite))

    def add(self, neurons: Bag | Iterable[Address]) -> "BoundBag":
        """Put another bag's neurons, or those listed, at the end of this saved bag, and give it as it now is."""
        return self._bound(editing.add_neurons(self.catalog, self, self._members(neurons)))

    def remove(self, neurons: Bag | Iterable[Address]) -> "BoundBag":
        """Take another bag's neurons, or those listed, out of this saved bag, and give it as it now is."""
        return self._bound(editing.remove_neurons(self.catalog, self, self._members(neurons)))

    def rename(self, name: str) -> "BoundBag":
        """Give the saved bag another name. Its results follow it."""
        return self._bound(editing.rename_bag(self.catalog, self, name))

    def set_note(self, text: str) -> "BoundBag":
        """Write the saved bag's `note`, and give the bag with it. An empty text removes it."""
        return self._bound(editing.set_bag_note(self.catalog, self, text))

    def editions(self) -> Rows:
        """Its earlier forms, which keep the results that were measured before an edit."""
        return editing.editions(self.catalog, self.name)

    def delete(self) -> None:
        """Remove the saved bag and its results from the catalog."""
        delete_bag(self.catalog, self)

    def export(
        self,
        form: Literal[
            "json", "csv", "markdown", "latex", "neuronpedia", "transformer-lens", "nnsight", "hooks"
        ] = "json",
        *,
        run: RunName = None,
        experiment: bool = False,
    ) -> str:
        """The text of a file for other tools. `experiment` adds its latest ablation, for a script to repeat."""
        return export(self.catalog, self, form, run, experiment)

    def plot(self) -> "Figure":
        """How many of its labels are active on each prompt."""
        from neuroncat.app import figures

        return figures.coverage(self.catalog, self)

    def __or__(self, other: Bag) -> "BoundBag":
        return self._combined("union", other)

    def __and__(self, other: Bag) -> "BoundBag":
        return self._combined("intersection", other)

    def __sub__(self, other: Bag) -> "BoundBag":
        return self._combined("difference", other)

    def __iter__(self) -> Iterator[BoundNeuron]:
        return (
            BoundNeuron(self.catalog, self.run, each.layer, each.neuron, each.place) for each in self.neurons
        )

    def __contains__(self, neuron: Address) -> bool:
        return addressed([neuron], self.run)[0] in self.neurons

    def __eq__(self, other: object) -> bool:
        return recast(self, Bag) == other

    def _repr_html_(self) -> str:
        return html_block(repr(self), *filter(None, [self.note]), self.rows)

    def _combined(self, operation: str, other: Bag) -> "BoundBag":
        return self._bound(combine(operation, [self, other])) if isinstance(other, Bag) else NotImplemented

    def _members(self, neurons: Bag | Iterable[Address]) -> editing.Members:
        return neurons if isinstance(neurons, Bag) else addressed(neurons, self.run)

    def _bound(self, bag: Bag) -> "BoundBag":
        return recast(bag, BoundBag, catalog=self.catalog)
