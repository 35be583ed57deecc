"""The published experiments on arithmetic circuits. Each is a function from a `Context` to rows."""

from neuroncat.ingest.studies.running import study

__all__ = ["study"]
