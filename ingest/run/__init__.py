"""One ingest, step by step. `measure.py` is the outline."""
