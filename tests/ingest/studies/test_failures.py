import numpy as np
import pytest
from naive import MATCHING

from neuroncat.ingest.studies import (
    failures,
)


def test_failures_agree_with_the_catalogs_own_grids(context, shared_adding):
    rows = failures.failures(context("failures"))["study_results"]
    problems, found = failures._matched(context("failures"), 0), []
    for a, b in zip(problems.a.tolist(), problems.b.tolist(), strict=True):
        found += shared_adding.sql(
            f"""
            SELECT count(*) AS count, sum(value * (weight - usual) / norm_scale) AS added,
                any_value(answer_id) AS token, any_value(answer_id = predicted_id) AS right
            FROM ({MATCHING}) JOIN activations USING (place, layer, neuron) JOIN predictions USING (place, a, b)
            JOIN (SELECT *, avg(weight) OVER (PARTITION BY layer, neuron) AS usual FROM neuron_weights WHERE is_answer)
                USING (layer, neuron)
            WHERE matches AND place = 0 AND a = $a AND b = $b AND token_id = answer_id
            """,
            a=a,
            b=b,
        )
    wrong, right = found[0::2], found[1::2]
    assert [(x["token"], x["right"]) for x in wrong] == [(x["token"], not x["right"]) for x in right]
    assert len(wrong) == 16 and not any(x["right"] for x in wrong)
    for row, column in zip(rows[:2], ("count", "added"), strict=True):
        expected = [np.mean([x[column] for x in side]) for side in (wrong, right)]
        assert [row["value"], row["control"]] == pytest.approx(expected, abs=0.02)
