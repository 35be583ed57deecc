"""What a run stores, against one plain forward pass for each prompt."""

import gc
import weakref

import numpy as np
import pytest
import tiny
import torch

from neuroncat import Catalog
from neuroncat.ingest import ingest
from neuroncat.ingest.model.batches import Batch
from neuroncat.ingest.progress import QUIET

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
CASES = [
    *(
        (shape, False, "add", "cpu")
        for shape in ("llama", "gpt_neox", "gptj", "gpt2", "qwen2", "mistral", "bloom")
    ),
    ("phi", True, "sub", "cpu"),
    ("qwen3", False, "mul", "cpu"),
    ("opt", True, "div", "cpu"),
    pytest.param("llama", False, "add", "cuda", marks=NEEDS_CUDA),
]


def assert_matches_plain_passes(catalog, model):
    run = catalog.run()
    prompts = catalog.sql("FROM prompts ORDER BY a, b")
    passes = [tiny.plain_pass(model, row["token_ids"] + row["answer_ids"]) for row in prompts]
    for place in range(run.places):
        having = [
            (row, *own) for row, own in zip(prompts, passes, strict=True) if len(row["answer_ids"]) > place
        ]
        logits = torch.stack([own[-2 - place] for _, own, _ in having]).cpu().numpy()
        neurons = torch.stack([own[:, -2 - place] for _, _, own in having]).cpu().numpy()
        answers = [row["answer_ids"][-1 - place] for row, _, _ in having]

        stored = catalog.arrays("FROM predictions WHERE place = $place ORDER BY a, b", place=place)
        assert stored["answer_id"].tolist() == answers
        assert stored["predicted_id"].tolist() == logits.argmax(1).tolist()
        assert stored["predicted_logit"] == pytest.approx(logits.max(1), abs=1e-3)
        assert stored["answer_logit"] == pytest.approx(logits[range(len(answers)), answers], abs=1e-3)

        stored = catalog.arrays("FROM neurons WHERE place = $place ORDER BY layer, neuron", place=place)
        assert stored["mean_activation"] == pytest.approx(neurons.mean(0).ravel(), abs=1e-4)
        assert stored["std_activation"] == pytest.approx(neurons.std(0).ravel(), abs=1e-4)

        grids = catalog.grids(place)
        expected = neurons[:, grids.layer, grids.neuron].T
        assert len(expected) == run.layers * run.top
        assert (np.abs(grids.values - expected) <= np.ptp(expected, axis=1)[:, None] / 500 + 1e-4).all()


@pytest.mark.parametrize(("shape", "whole_numbers", "operator", "device"), CASES)
def test_a_run_matches_plain_hooks(tmp_path, shape, whole_numbers, operator, device):
    words = tiny.tokenizer(whole_numbers)
    model, db = tiny.model(shape, words).to(device), tmp_path / "c.duckdb"
    [run] = ingest(
        model, db, tokenizer=words, ops=operator, operands="0-11", template="few-shot", top=5, progress=QUIET
    )
    assert run.packed == (shape not in ("mistral", "bloom"))  # a sliding window, and ALiBi
    assert run.neuron_module == tiny.SHAPES[shape][1].format("{layer}")
    assert run.places == (1 if whole_numbers else 3 if operator == "mul" else 2)
    assert_matches_plain_passes(Catalog(db), model)


def test_running_out_of_memory_shrinks_the_batch_and_changes_nothing(tmp_path, monkeypatch):
    run_batch, refused = Batch.run, []

    def cramped(batch, *arguments, **options):
        if len(batch.inputs["input_ids"]) > 1 and "attention_mask" in batch.inputs:
            refused.append(batch)
            raise torch.OutOfMemoryError("out of memory")
        return run_batch(batch, *arguments, **options)

    monkeypatch.setattr(Batch, "run", cramped)
    model, db = tiny.model(), tmp_path / "c.duckdb"
    ingest(model, db, tokenizer=tiny.tokenizer(), operands="0-11", template="spaced", top=5, progress=QUIET)
    assert refused
    assert_matches_plain_passes(Catalog(db), model)


def test_an_offloaded_model_matches_plain_hooks(tmp_path, monkeypatch):
    model, db = tiny.model(num_hidden_layers=4), tmp_path / "c.duckdb"
    offloaded, forward = [], Batch.run

    def watch(batch, *arguments, **options):
        offloaded.append(any(weight.is_meta for weight in batch.network.model.parameters()))
        return forward(batch, *arguments, **options)

    monkeypatch.setattr(Batch, "run", watch)
    folder = tiny.save(tmp_path / "model", model)
    for name, memory in (("offloaded", {"cpu": "80KB"}), ("whole", None)):
        ingest(
            folder,
            tmp_path / name,
            operands="0-11",
            template="spaced",
            top=5,
            max_memory=memory,
            progress=QUIET,
        )
        assert offloaded[-1] == bool(memory)
    db = tmp_path / "offloaded"
    assert_matches_plain_passes(Catalog(db), model)
    query = "SELECT direct_logit, effect FROM neurons ORDER BY place, layer, neuron"
    assert Catalog(db).frame(query).to_numpy() == pytest.approx(
        Catalog(tmp_path / "whole").frame(query).to_numpy(), abs=1e-4
    )


def test_a_batchs_activations_are_freed_without_the_garbage_collector(tmp_path, monkeypatch):
    run_batch, seen, alive = Batch.run, [], []

    def watch(batch, *arguments, **options):
        alive.append(sum(tensor() is not None for tensor in seen))
        output, recorded = run_batch(batch, *arguments, **options)
        seen.extend(weakref.ref(tensor) for tensor in list(recorded.values())[:1])
        return output, recorded

    monkeypatch.setattr(Batch, "run", watch)
    gc.disable()
    try:
        ingest(
            tiny.model(),
            tmp_path / "c.duckdb",
            tokenizer=tiny.tokenizer(),
            operands="0-39",
            template="spaced",
            top=5,
            progress=QUIET,
        )
    finally:
        gc.enable()
    assert len(alive) > 10
    assert max(alive) <= 1
