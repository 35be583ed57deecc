"""Operand grids as small PNGs, for the app's cards."""

from neuroncat.catalog.store.grids import Grid

thumbnail = Grid.thumbnail
