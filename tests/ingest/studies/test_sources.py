from collections import defaultdict

import naive
import numpy as np
import pytest
import torch
from naive import by

from neuroncat.ingest.studies import sources


def test_each_source_gives_what_its_values_alone_would(context, adder):
    study = context("sources")
    found, examples = sources.split(study.runner, study.halves[1].prompts), naive.examples(study.halves[1])
    for at, x in enumerate(examples):
        stream = []
        with adder.model.norm.register_forward_pre_hook(
            lambda _, inputs, stream=stream: stream.append(inputs[0][0])
        ):
            logits = naive.run(adder, x.ids)[0]
        scale = (stream[0].square().mean(-1, keepdim=True) + adder.config.rms_norm_eps).sqrt()

        def direct(written, x=x, scale=scale):
            return x.difference(adder.lm_head(adder.model.norm.weight * written / scale).detach())

        for layer, head, source in [(0, 3, 0), (1, 1, 2), (2, 1, 1), (2, 0, -1)]:

            def keep_source(kind, of_layer, tensor, layer=layer, outside=x.group != source):
                if (kind, of_layer) == ("values", layer):
                    tensor[outside] = 0

            output = naive.run(adder, x.ids, keep_source)[1]["heads", layer][:, naive.columns(head)]
            written = output @ adder.model.layers[layer].self_attn.o_proj.weight[:, naive.columns(head)].T
            assert found.direct[at, layer, head, source] == pytest.approx(direct(written), abs=1e-3)
        embedded = direct(adder.model.embed_tokens(torch.tensor(x.ids)))
        assert found.direct[at].sum() + found.mlps[at] + embedded == pytest.approx(
            x.difference(logits), abs=1e-3
        )
    np.testing.assert_allclose(found.attention.sum(-1), 1, atol=1e-4)


def test_classes_come_from_fitting_pairs_and_their_direct_path_is_removed_alone(context, adder):
    study = context("sources", sample=16)
    tables, examples = sources.sources(study), naive.examples(study.halves[1])
    strength, classes = (
        np.abs(sources.split(study.runner, study.halves[0].prompts).direct.mean(0)),
        defaultdict(set),
    )
    for row in tables["head_sources"]:
        sizes = dict(zip(("a", "operator", "b", "rest"), strength[row["layer"], row["head"]], strict=True))
        leaders = [
            name for name in sizes if all(sizes[name] >= 3 * sizes[other] for other in sizes if other != name)
        ]
        assert [row["class"]] == (leaders or ["mixed"])
        classes[row["class"]].add((row["layer"], row["head"]))
    assert len(classes) > 1

    rows, whole = by(tables["study_results"], "measure", "condition"), []
    lost = defaultdict(list)
    for x in examples:
        logits, seen = naive.run(adder, x.ids)
        whole.append(x.difference(logits))
        for name, members in classes.items():
            written = sum(
                seen["heads", layer][:, naive.columns(head)]
                @ adder.model.layers[layer].self_attn.o_proj.weight[:, naive.columns(head)].T
                for layer, head in members
            )
            with adder.model.norm.register_forward_pre_hook(lambda _, inputs, gone=written: inputs[0] - gone):
                lost[name].append(whole[-1] - x.difference(naive.run(adder, x.ids)[0]))
    for name in classes:
        row = rows["share lost without its direct path", f"heads: {name}"]
        assert row["value"] == pytest.approx(np.mean(lost[name]) / np.mean(whole), abs=1e-3)
        direct = sum(head["direct_logit"] for head in tables["head_sources"] if head["class"] == name)
        assert rows["attributed share", f"heads: {name}"]["value"] == pytest.approx(
            direct / np.mean(whole), abs=1e-3
        )
    for source in ("a", "b", "rest"):
        direct = sum(head["direct_logit"] for head in tables["head_sources"] if head["source"] == source)
        row = rows["share by source", f"all heads, from {source}"]
        assert row["value"] == pytest.approx(direct / np.mean(whole), abs=1e-3)
