import naive
import pytest
import tiny
import torch

from neuroncat import Catalog
from neuroncat.ingest import Subject, explain, ingest
from neuroncat.ingest.progress import QUIET


def test_a_stored_explanation_agrees_with_the_model(trained):
    stored, live = (explain(trained, "7+8", live=live) for live in (False, True))
    assert (stored.live, live.live, stored.answer, live.answer) == (False, True, "15", "15")
    for ours, true in zip(stored.tokens, live.tokens, strict=True):
        assert (ours.logit, ours.lead) == pytest.approx((true.logit, true.lead), abs=1e-3)
        [grids], (every, heads) = ours.parts, true.parts
        assert (len(every.lead), len(heads.lead)) == (96, 8)
        for field in ("direct_logit", "lead"):
            assert getattr(grids, field) == pytest.approx(
                getattr(every, field)[grids.layer * 48 + grids.index], abs=0.02, rel=0.02
            )


@pytest.mark.parametrize("shape", ["llama", "phi"])
def test_a_live_explanations_remainder_is_the_share_of_the_embedding_and_the_biases(shape, tmp_path):
    """Llama has no biases. Phi has them in its projections, its final norm and its unembedding."""
    model, words, catalog = tiny.model(shape), tiny.tokenizer(), Catalog(tmp_path / "c.duckdb")
    [run] = ingest(model, catalog, tokenizer=words, operands="0-9", template="bare", top=5, progress=QUIET)
    explanation = explain(catalog, "7+8", live=True, subject=Subject(catalog, run, model, words))
    ids, streams = words.encode("<s>7+8=15"), []
    norm = model.model.final_layernorm if shape == "phi" else model.model.norm
    with norm.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0][0])), torch.no_grad():
        said = model(torch.tensor([ids])).logits[0].argmax(-1)
        stream, rest = streams[0], model.model.embed_tokens(torch.tensor(ids))
        if shape == "phi":
            rest = rest + sum(block.self_attn.dense.bias + block.mlp.fc2.bias for block in model.model.layers)
            stream, rest = (x - x.mean(-1, keepdim=True) for x in (stream, rest))
        scale = stream.square().mean(-1, keepdim=True).sqrt()
        shares = model.lm_head(rest / scale * norm.weight + getattr(norm, "bias", 0))

    remainders = [row for row in explanation.rows(catalog) if row["part"] == "remainder"]
    assert [row["place"] for row in remainders] == [1, 0]
    for row in remainders:
        at = len(ids) - 2 - row["place"]
        share, right = shares[at, said[at]], ids[at + 1]
        rival = shares[at, naive.DIGITS].mean() if said[at] == right else shares[at, right]
        assert [row["direct_logit"], row["lead"]] == pytest.approx(
            [float(share), float(share - rival)], abs=1e-3
        )


def test_an_explanation_shows_each_neurons_labels_and_whether_they_hold(shared_catalog):
    holding = {
        row["heuristic"] for row in shared_catalog.sql("FROM prompt_heuristics WHERE a = 9 AND b = 14")
    }
    expected = {}
    shown = "FROM neuron_labels QUALIFY is_echo = bool_and(is_echo) OVER (PARTITION BY place, layer, neuron)"
    for row in shared_catalog.sql(f"{shown} ORDER BY turn"):
        inside = row["active_inside"]
        side = f"{'high' if (row['polarity'] > 0) == inside else 'low'} {'if' if inside else 'unless'}"
        text = f"{'echo: ' * row['is_echo']}{side} {row['heuristic']}"
        expected.setdefault((row["place"], row["layer"], row["neuron"]), []).append(
            text if (row["heuristic"] in holding) == inside else f"[{text}]"
        )
    rows = [row for row in explain(shared_catalog, "9 + 14").rows(shared_catalog) if row["part"] == "neuron"]
    assert {row["place"] for row in rows if row["labels"]} == {0, 1}
    assert all(
        row["labels"] == "; ".join(expected.get((row["place"], row["layer"], row["index"]), []))
        for row in rows
    )


def test_a_wrong_answer_is_explained_against_the_right_token(adder, trained):
    explanation, words = explain(trained, "23 + 45"), tiny.tokenizer()
    ids = words.encode("<s>23+45=")
    written = words.decode(
        adder[0].generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)[0, len(ids) :]
    )
    assert (explanation.live, explanation.correct) == (True, False)
    assert written.startswith(explanation.answer.removesuffix("..."))
    logits, first = tiny.plain_pass(adder[0], ids)[0][-1], explanation.tokens[0]
    assert first.lead == pytest.approx(float(logits.max() - logits[words.encode("6")[0]]), abs=1e-3)
    assert first.lead > 0
    assert "over the right token, '6'" in explanation.describe(trained)
