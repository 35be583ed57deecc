import naive
import numpy as np
import pytest
import torch
from naive import by

from neuroncat.ingest.studies import redirecting
from neuroncat.ingest.studies.estimates import FALL


@pytest.mark.parametrize("packed", [True, False])
def test_blocking_and_forcing_match_an_attention_mask(context, adder, packed, monkeypatch):
    heads = [(0, 0), (1, 1), (2, 1)]
    study = context("attention", heads=heads)
    monkeypatch.setattr(study.runner, "packed", packed)
    rows = by(redirecting.redirect(study)["study_results"], "measure", "condition")
    for condition, group in (("block a", 0), ("block b", 2), ("force operator", 1), ("force b", 2)):
        found = []
        for x in naive.examples(study.halves[1]):
            hidden = torch.zeros(3, naive.HEADS, len(x.ids), len(x.ids), dtype=torch.bool)
            for layer, head in heads:
                hidden[layer, head, x.predicting] = torch.as_tensor(
                    (x.group == group) == ("block" in condition)
                )
            logits = naive.run(adder, x.ids, hidden=hidden.__getitem__)[0]
            found.append([naive.fall(adder, x, logits), x.correct(logits)])
        stored = [rows[measure, condition]["value"] for measure in (FALL, "accuracy")]
        assert stored == pytest.approx(np.mean(found, axis=0).tolist(), abs=1e-3)
        assert abs(stored[0]) > 0.01
