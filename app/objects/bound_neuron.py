"""A neuron as an object. It is always addressed as layer, neuron, and then place."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING

from neuroncat.catalog import neuron_notes
from neuroncat.catalog.bags import Neuron, neuron_rows
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.places import place_names
from neuroncat.catalog.portrait import Portrait, labels_of, portrait
from neuroncat.catalog.similar import similar
from neuroncat.catalog.store.grids import Grid
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.rows import Row, Rows, html_block, one_line
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.tasks.folds import Fold

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@dataclass(frozen=True, repr=False)
class BoundNeuron:
    """One neuron, at the position that predicts one place of the answer."""

    catalog: Catalog
    run: Run
    layer: int
    neuron: int
    place: int = 0

    def __post_init__(self) -> None:
        _check_whole(self.layer, self.neuron, self.place)
        self.catalog.check_neuron(self.run, self.layer, self.neuron)
        self.catalog.check_place(self.run, self.place)

    @property
    def labels(self) -> Rows:
        """Its rows of `neuron_labels`: the primary label first, and echoes last."""
        with self.catalog.session():
            self.catalog.check_kept(run := self.catalog.run(self.run), [self._address])
            return labels_of(self.catalog, run, self._address)

    @property
    def facts(self) -> Row:
        """Its row of `neurons`: effect, rank, mean activation and so on."""
        with self.catalog.session():
            return neuron_rows(self.catalog, self.catalog.run(self.run), [self._address])[0]

    @property
    def grid(self) -> Grid:
        """Its activation on every prompt. Top neurons have one, and `model.record` adds any other's."""
        return self.catalog.grid(self.layer, self.neuron, self.place, self.run)

    @property
    def predicted_grid(self) -> Grid:
        """The activations that its labels predict."""
        return self.catalog.predicted_grid(self.layer, self.neuron, self.place, self.run)

    @property
    def note(self) -> str:
        """What a user wrote about it. All its places share the note."""
        return neuron_notes.notes_of(self.catalog, self.run).get((self.layer, self.neuron), "")

    def set_note(self, text: str) -> None:
        """Write its note in place of the last. An empty text removes it."""
        neuron_notes.set_note(self.catalog, self.layer, self.neuron, text, self.run)

    def similar(self) -> Rows:
        """The top neurons of this place whose grids correlate best with its own, in either polarity."""
        return similar(self.catalog, self.layer, self.neuron, self.place, self.run)

    def plot(self, *, predicted: bool = False, centred: bool = False, fold: Fold | None = None) -> "Figure":
        """Its grid, or the `predicted` one on the same colour scale. `centred` subtracts its mean.

        `fold` averages a sampled grid by "last digit", "last two digits" or "size".
        """
        from neuroncat.app import figures

        return (figures.predicted if predicted else figures.activation)(self._portrait(), centred, fold)

    def __repr__(self) -> str:
        return self._headline(self.labels)

    def _repr_html_(self) -> str:
        found = self._portrait()
        labels = Rows(found.labels, ["active_when", "family", "explained", "is_echo"])
        return html_block(
            self._headline(labels),
            *filter(None, [self.note]),
            found.grid or "Its grid is not stored.",
            labels,
        )

    def _headline(self, labels: Rows) -> str:
        primary = (f"active when {label['active_when']}" for label in labels if label["is_primary"])
        name = f"L{self.layer} N{self.neuron} of {self.run.run}, for the {place_names(self.catalog, self.run)[self.place]}"
        return one_line(f"{self.run.unit.title()} {name}: {next(primary, 'no label')}")

    @property
    def _address(self) -> Neuron:
        return Neuron(self.place, self.layer, self.neuron)

    def _portrait(self) -> Portrait:
        return portrait(self.catalog, self.layer, self.neuron, self.place, self.run)


Address = BoundNeuron | tuple[int, int] | tuple[int, int, int]


def addressed(neurons: Iterable[Address], run: Run, place: int = 0) -> list[Neuron]:
    """Objects, (layer, neuron) or (layer, neuron, place), as the named tuples that the catalog's functions take."""
    found = []
    for given in neurons:
        if isinstance(given, BoundNeuron) and (given.run.shape, given.run.dictionary_weights) != (
            run.shape,
            run.dictionary_weights,
        ):
            raise NeuroncatError(f"runs {given.run.run} and {run.run} do not have the same {run.unit}s")
        if isinstance(given, BoundNeuron | Neuron):
            layer, neuron, at = given.layer, given.neuron, given.place
        elif isinstance(given, tuple | list) and len(given) in (2, 3):
            layer, neuron, at = (*given, place)[:3]
        else:
            raise NeuroncatError(
                f"list neurons as objects, (layer, neuron) or (layer, neuron, place), not {given!r}"
            )
        _check_whole(layer, neuron, at)
        found.append(Neuron(place=int(at), layer=int(layer), neuron=int(neuron)))
    return found


def _check_whole(*address: object) -> None:
    if not all(isinstance(number, Integral) for number in address):
        raise NeuroncatError(f"layer, neuron and place are whole numbers, not {address}")
