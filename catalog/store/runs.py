"""A run: one model, task and template."""

import hashlib
import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from neuroncat.catalog.store.rows import one_line

DEMO_MODEL = "HuggingFaceTB/SmolLM2-360M"
METHOD = 2  # raise it with any change that gives the same model and settings other numbers


@dataclass(frozen=True)
class Run:
    """A row of `runs`; schema.sql explains each field."""

    run: str
    model: str
    revision: str | None
    operator: str
    operand_lo: int
    operand_hi: int
    template: str
    template_name: str | None
    template_chosen: bool
    chat: bool
    prompts: int
    accuracy: float
    false_label_rate: float | None
    origin: str
    commit: str | None
    adapter: str | None
    weights: str
    dtype: str
    device: str
    top: int
    seed: int
    like_identity: str | None
    identity: str
    places: int
    layers: int
    neurons_per_layer: int
    heads_per_layer: int
    neuron_module: str
    packed: bool
    checks_stop: bool
    linear_writes: bool
    versions: str
    created: datetime
    method: int = METHOD
    tokenizer: str | None = None
    start_token: bool = True
    untrained: bool = False
    dictionary: str | None = None
    dictionary_weights: str | None = None

    def __repr__(self) -> str:
        return one_line(
            f"Run {self.run}: {self.accuracy:.0%} right on {self.prompts:,} prompts, by {self.model}"
        )

    @property
    def adapter_commit(self) -> str | None:
        """Of an adapter from the hub. A folder's fingerprint, which stands in its place, is shorter."""
        last = self.weights.rpartition("+")[2]
        return last if self.adapter and len(last) == 40 else None

    @property
    def unit(self) -> str:
        """What the run's `neuron` numbers count."""
        return "feature" if self.dictionary else "neuron"

    @property
    def units(self) -> str:
        """Which they are, in words."""
        return f"the features of {self.dictionary}" if self.dictionary else "MLP neurons"

    @property
    def shape(self) -> tuple[int, int]:
        return self.layers, self.neurons_per_layer


def twin_weights(weights: str, seed: int) -> str:
    """What `weights` is for the untrained twin of a model."""
    return f"untrained-{seed}:{weights}"


def for_unit(words: str, unit: str) -> str:
    """Our own words about neurons, never a user's, for a run whose units may be features."""
    return re.sub(r"\b[Nn]euron(?=s?\b)", lambda found: unit.title() if found[0][0] == "N" else unit, words)


def now() -> datetime:
    """In UTC, as the catalog stores times."""
    return datetime.now(UTC).replace(tzinfo=None)


def identity_of(settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:32]
