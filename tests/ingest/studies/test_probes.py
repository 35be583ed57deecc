import numpy as np
import pytest
import torch
from naive import examples_of
from sklearn.linear_model import RidgeClassifier

from neuroncat.catalog.studies.results import OWN_POSITION
from neuroncat.ingest.studies import probes


def test_probes_read_the_stream_after_each_layer_and_shuffled_labels_read_nothing(context, adder):
    study = context("probes", sample=25)
    rows = {
        (row["condition"], row["place"], row["layer"]): row for row in probes.probes(study)["study_results"]
    }
    fitting, held_out = (
        [x for x in examples_of(study, study.problems(half, right=False)) if len(x.answer) == 2]
        for half in (False, True)
    )
    with torch.no_grad():
        streams = {
            x: adder(torch.tensor([x.ids]), output_hidden_states=True).hidden_states[2][0]
            for x in fitting + held_out
        }
    for name, position in ((OWN_POSITION, lambda x: x.start - 1), ("end of b", lambda x: x.start - 4)):
        train, test = (np.array([streams[x][position(x)] for x in half]) for half in (fitting, held_out))
        centre, spread = train.mean(0), train.std(0)
        probe = RidgeClassifier(alpha=3.2).fit((train - centre) / spread, [x.answer[0] for x in fitting])
        expected = probe.score((test - centre) / spread, [x.answer[0] for x in held_out])
        assert rows[name, 1, 1]["value"] == pytest.approx(expected)
    assert rows[OWN_POSITION, 1, 2]["low"] > 0.7 > rows[OWN_POSITION, 1, 2]["control_high"]
