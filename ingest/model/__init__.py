"""A model as neuroncat runs it: loading it, finding its parts, and feeding it packed batches."""
