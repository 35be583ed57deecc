"""Everything that runs a model: prompts, the sweep, attribution, label fitting, interventions, studies."""

from neuroncat.ingest.interventions.ablation import ablate, shrink
from neuroncat.ingest.interventions.explanation import explain
from neuroncat.ingest.interventions.recording import record
from neuroncat.ingest.interventions.replaying import replay
from neuroncat.ingest.interventions.steering import steer
from neuroncat.ingest.interventions.subject import Subject
from neuroncat.ingest.interventions.tracing import trace
from neuroncat.ingest.labels.custom_family import fit_family
from neuroncat.ingest.labels.matrix import fit_labels
from neuroncat.ingest.run.pipeline import ingest
from neuroncat.ingest.run.relabelling import store_family

__all__ = [
    "Subject",
    "ablate",
    "explain",
    "fit_family",
    "fit_labels",
    "ingest",
    "record",
    "replay",
    "shrink",
    "steer",
    "store_family",
    "trace",
]
