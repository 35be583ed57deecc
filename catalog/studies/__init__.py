"""Which studies there are, and their stored results. `neuroncat.ingest.studies` runs them."""
