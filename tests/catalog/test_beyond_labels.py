"""Similar neurons, clusters, a user's own family, and the paper's rule."""

import numpy as np
import pytest

from neuroncat import make_task
from neuroncat.catalog import paper
from neuroncat.catalog.heuristics import Range, Residues
from neuroncat.catalog.paper import paper_families, paper_labels
from neuroncat.catalog.similar import clusters, similar
from neuroncat.ingest import fit_family


def test_neighbours_come_with_their_labels(shared_catalog):
    stack = shared_catalog.grids()
    rows = similar(shared_catalog, int(stack.layer[0]), int(stack.neuron[0]))
    assert [abs(row["correlation"]) for row in rows] == pytest.approx(
        np.sort(np.abs(np.corrcoef(stack.values)[0]))[-2:-10:-1], abs=1e-4
    )
    assert any(row["heuristic"] for row in rows)


def test_clusters_hold_the_poorly_explained_and_are_more_alike_within(shared_catalog):
    rows = sorted(clusters(shared_catalog, below=0.9, count=4), key=lambda row: (row["layer"], row["neuron"]))
    assert len(rows) == len(
        shared_catalog.sql(
            "FROM neurons WHERE place = 0 AND is_top "
            "AND coalesce(explained, 0) + forced_token_explained < 0.9"
        )
    )
    likeness = np.abs(
        np.corrcoef(shared_catalog.grids(neurons=[(row["layer"], row["neuron"]) for row in rows]).values)
    )
    number = np.array([row["cluster"] for row in rows])
    together = (number[:, None] == number) & ~np.eye(len(rows), dtype=bool)
    assert set(number) == {1, 2, 3, 4}
    assert likeness[together].mean() > 1.3 * likeness[number[:, None] != number].mean()


def test_a_users_own_family_is_fitted_like_ours(shared_catalog):
    rules = {
        rule.sql: rule
        for cut in (4, 9, 14)
        for rule in (Range("a", 0, cut) & Residues("b", 20, tuple(range(19))),)
    }
    fit, stack = fit_family(shared_catalog, rules.values()), shared_catalog.grids()
    assert fit.labels
    assert fit.false_label_rate <= 0.01
    for row in fit.labels:
        [values] = stack.values[(stack.layer == row["layer"]) & (stack.neuron == row["neuron"])]
        mask, held = rules[row["heuristic"]].mask(stack.problems), stack.held_out
        tens = np.eye(4)[stack.problems.result // 10]
        flat, written, labelled = (
            np.sum((values - design @ np.linalg.lstsq(design[~held], values[~held])[0])[held] ** 2)
            for design in (np.ones((len(mask), 1)), tens, np.c_[tens, mask])
        )
        assert row["explained"] == pytest.approx((written - labelled) / flat, abs=1e-3)


@pytest.mark.parametrize("operator", ["sub", "mul", "div"])
def test_counting_by_cells_gives_each_of_the_papers_rules_its_score(operator, monkeypatch):
    monkeypatch.setattr(
        paper, "MOST_CELLS", 100
    )  # a product has more values, so its rules take several passes
    problems, random = make_task(operator, operands=(0, 39)).problems(), np.random.default_rng(0)
    values, weights = random.normal(size=(2, len(problems))).astype(np.float32)
    values += problems.a % 3 == 1
    scorer = paper.Scorer(problems)
    for (_, rules), scores in zip(scorer.families, scorer.scores(values, weights), strict=True):
        maps = [values * weights] if rules[0].variable == "result" else [values, -values]
        orders, masks = [np.argsort(-own) for own in maps], (rule.mask(problems) for rule in rules)
        assert scores.tolist() == [
            max(mask[order[: mask.sum()]].mean() for order in orders) for mask in masks
        ]


def test_the_papers_rule_matches_a_loop_and_stays_apart(catalog):
    before = catalog.sql("FROM neuron_labels ORDER BY ALL")
    for _ in range(2):
        summary = paper_labels(catalog)
    stack, families = catalog.grids(), list(paper_families(catalog.problems()[0]))
    stored = {
        (r["layer"], r["neuron"], r["family"], r["variable"]): r["score"]
        for r in catalog.sql("FROM paper_labels WHERE NOT shuffled")
    }
    assert len(stored) == len(catalog.sql("FROM paper_labels WHERE NOT shuffled")) > 20
    for layer, neuron, values in zip(stack.layer.tolist(), stack.neuron.tolist(), stack.values, strict=True):
        weights = catalog.arrays(
            "SELECT weight FROM predictions JOIN neuron_weights ON token_id = answer_id"
            f" WHERE place = 0 AND layer = {layer} AND neuron = {neuron} ORDER BY a, b"
        )["weight"]
        for family, rules in families:
            maps = [values * weights] if rules[0].variable == "result" else [values, -values]
            masks = [rule.mask(stack.problems) for rule in rules]
            # Rounded values tie, and a tie may fall for the rule or against it.
            lowest, highest = (
                max(
                    mask[np.argsort(-own - lean * np.ptp(own) * mask)[: mask.sum()]].mean()
                    for own in maps
                    for mask in masks
                )
                for lean in (-1e-3, 1e-3)
            )
            found = stored.get((layer, neuron, family, rules[0].variable))
            assert lowest < 0.6 if found is None else max(lowest, 0.6) - 1e-6 <= found <= highest + 1e-6
    assert summary[-1]["labelled"] == len({key[:2] for key in stored}) / 24
    assert summary[-1]["labelled_when_shuffled"] > 0.5  # which is why these are kept apart
    assert catalog.sql("FROM neuron_labels ORDER BY ALL") == before
