"""Features as units, against each library's own encode and decode on plain hooks."""

from functools import cache
from types import SimpleNamespace

import coders
import numpy as np
import pytest
import tiny
import torch
from coders import lens, sparse

from neuroncat import NeuroncatError, make_task
from neuroncat.catalog.tasks.halves import split
from neuroncat.catalog.tasks.templates import Template
from neuroncat.ingest import fit_labels
from neuroncat.ingest.dictionaries.features import Features
from neuroncat.ingest.dictionaries.lookup import find_dictionary
from neuroncat.ingest.interventions.edits import Edit, intervene
from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.model.batches import Runner
from neuroncat.ingest.model.direct import DirectPath
from neuroncat.ingest.model.network import Network, Site
from neuroncat.ingest.model.packing import Sequences
from neuroncat.ingest.prompts.tokens import tokenize
from neuroncat.ingest.run.census import Census
from neuroncat.ingest.run.measure import place_records

CPU, IDS = torch.device("cpu"), [0, 3, 5, 64, 7, 9, 70]
BLOCK, MLP = "model.layers.1", "model.layers.1.mlp"
POST, MLP_IN, MLP_OUT = (f"blocks.1.{name}" for name in ("hook_resid_post", "mlp.hook_in", "hook_mlp_out"))
STREAM, OUTPUT, ACROSS = (f"{BLOCK}:out",) * 2, (f"{MLP}:out",) * 2, (f"{MLP}:in", f"{MLP}:out")
CENTRED = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}


def same(values):
    return values


# Each case: the model, a function that makes the dictionary, its points, and what it makes of what it reads.
CASES = {
    **{
        name: ("llama", lambda name=name, more=more: lens(name, POST, **more), STREAM, same)
        for name, more in {
            **{"standard": {}, "gated": {}, "jumprelu": {}, "topk": {"k": 8}, "abstopk": {"k": 8}},
            "matching_pursuit": {"max_iterations": 4},
        }.items()
    },
    **{
        how: ("llama", lambda how=how: lens("standard", MLP_OUT, normalize_activations=how), OUTPUT, same)
        for how in ("layer_norm", "constant_norm_rescale")
    },
    "by decoder norm": (
        "llama",
        lambda: lens("topk", POST, k=8, rescale_acts_by_decoder_norm=True),
        STREAM,
        same,
    ),
    "module name": ("llama", lambda: lens("standard", BLOCK), STREAM, same),
    "centred": (
        "gpt2",
        lambda: lens("standard", "blocks.1.hook_resid_pre", about=CENTRED),
        ("transformer.h.1:in",) * 2,
        lambda x: x - x.mean(-1, keepdim=True),
    ),
    **{
        name: ("llama", lambda name=name, more=more: lens(name, MLP_IN, MLP_OUT, **more), ACROSS, same)
        for name, more in {
            "transcoder": {},
            "jumprelu_skip_transcoder": {},
            "topk_transcoder": {"k": 8},
        }.items()
    },
    "before the gain": (
        "gemma2",
        lambda: lens("jumprelu_transcoder", "blocks.1.ln2.hook_normalized", MLP_OUT),
        (f"{BLOCK}.pre_feedforward_layernorm:in", f"{BLOCK}.post_feedforward_layernorm:out"),
        lambda x: torch.nn.functional.rms_norm(x, [32], eps=1e-6),
    ),
    "sparsify": ("llama", lambda: {"layers.1": sparse()}, STREAM, same),
    "groupmax": ("llama", lambda: {"layers.1.mlp": sparse(activation="groupmax")}, OUTPUT, same),
    "skip": ("llama", lambda: {"layers.1.mlp": sparse(transcode=True, skip_connection=True)}, ACROSS, same),
}


@cache
def runner_of(shape):
    return Runner(Network(tiny.model(shape), tiny.tokenizer()))


@pytest.mark.filterwarnings(r"ignore:\s*This SAE has non-empty")
@pytest.mark.parametrize("case", CASES)
def test_features_are_read_edited_and_spliced_as_the_library_has_them(case, tmp_path):
    shape, make, points, prepared = CASES[case]
    runner, own = runner_of(shape), make()
    if isinstance(own, dict):
        [(hook, own)] = own.items()
        own.save_to_disk(tmp_path / hook)
    else:
        own.save_model(tmp_path)
    network, dictionary = runner.network, find_dictionary(tmp_path, CPU)
    assert not list(dictionary.check_suits(network.model, "tiny", False))
    units, last, first = Site("neurons", 1), np.array([len(IDS) - 1]), np.array([0])

    def ours(*edits):
        record = [units, *runner.readout.sites()]
        [(_, output, seen)] = intervene(runner, Sequences.of([IDS]), edits, first, last, record)
        return output.logits[0], seen

    def theirs(added):
        logits, read = coders.plain_pass(network.model, IDS, *points, added)
        return logits[-1], coders.encode(own, prepared(read))[-1].detach()

    def raised(features):
        return features + 3 * (torch.arange(40) == 7) * (torch.arange(len(IDS)) == last[0])[:, None]

    def spliced(read, written):
        whole = own(prepared(read))
        whole = whole.sae_out if isinstance(whole, tuple) else whole
        return (whole - (prepared(written) if case == "centred" else written)) * raised(0).any(
            1, keepdim=True
        )

    with network.borrowed(), runner.using(Features.of(network, dictionary.coders)):
        (intact, seen), (plain, features) = ours(), theirs(lambda *_: 0)
        assert features.any()
        torch.testing.assert_close(seen[units][0], features, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(intact, plain, atol=1e-4, rtol=1e-4)
        assert torch.equal(ours(Edit(units, first, last, slice(None), torch.ones(40), "scale"))[0], intact)

        edited, after = ours(Edit(units, first, last, [7], torch.tensor([3.0]), "add"))
        expected = theirs(lambda read, _: coders.change(own, prepared(read), raised))[0]
        torch.testing.assert_close(edited, expected, atol=1e-3, rtol=1e-3)
        without_error = ours(Edit(Site("error", 1), first, last, slice(None), torch.zeros(32)))[0]
        torch.testing.assert_close(without_error, theirs(spliced)[0], atol=1e-3, rtol=1e-3)

        if case != "centred":  # elsewhere nothing lies between the edit and the final norm
            path, token = DirectPath(runner.readout, seen), runner.readout.directions(torch.tensor([5]))
            moved = (after[Site("final")] - seen[Site("final")]) @ token[0] / path.final_scale
            torch.testing.assert_close(3 * path.weights(units, token)[:, 7], moved, atol=1e-3, rtol=1e-3)


def test_features_read_an_mlps_output_before_it_is_held():
    """A direct edge holds each MLP's output, and needs to see what the features would have done."""
    runner, units = runner_of("llama"), Site("neurons", 1)
    features = Features.of(runner.network, find_dictionary(lens("standard", MLP_OUT), CPU).coders)
    first, last = np.array([0]), np.array([len(IDS) - 1])
    held = Edit(Site("mlp", 1), first, last, slice(None), torch.zeros(32))
    with runner.network.borrowed(), runner.using(features):
        [(*_, free)], [(*_, seen)] = (
            list(intervene(runner, Sequences.of([IDS]), edits, first, last, [units]))
            for edits in ([], [held])
        )
    assert torch.equal(seen[units], free[units])


class Batchwise:
    W_dec = torch.ones(4, 32)

    def encode(self, inputs):
        return inputs[:, :4] - inputs[:, :4].mean(0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lens("standard", POST, width=16), "of width 16, and this one has width 32"),
        (
            lambda: lens("standard", POST, about={"model_name": "gpt2-small"}),
            "is for gpt2-small, not for tiny",
        ),
        (
            lambda: lens("standard", "blocks.1.attn.hook_z"),
            "is for blocks.1.attn.hook_z, which cannot be read",
        ),
        (
            lambda: lens("standard", "blocks.9.hook_resid_post"),
            "blocks.9.hook_resid_post, and this model has layers 0-1",
        ),
        (
            lambda: lens("transcoder", "blocks.0.mlp.hook_in", MLP_OUT),
            "maps blocks.0.mlp.hook_in to blocks.1",
        ),
        (lambda: lens("standard", POST, normalize_activations="expected_average_only_in"), "fold them"),
        (lambda: lens("standard", None), "does not name its hooks"),
        (lambda: [lens("standard", POST), lens("standard", MLP_OUT)], "both for layer 1"),
        (lambda: {"layers.1.self_attn": sparse()}, "is for layers.1.self_attn"),
        (lambda: {"embed_tokens": sparse()}, "embed_tokens, which is in no layer"),
        (sparse, "does not say what it reads"),
        (lambda: {POST: SimpleNamespace()}, "is no dictionary"),
        (lambda: {POST: Batchwise()}, "depends on the other tokens"),
        (dict, "holds no dictionary"),
    ],
)
def test_a_dictionary_that_does_not_suit_is_refused_by_name(make, message):
    with pytest.raises(NeuroncatError, match=message):
        list(find_dictionary(make(), CPU).check_suits(runner_of("llama").network.model, "tiny", False))


def test_a_hub_model_must_have_the_name_that_the_dictionary_gives():
    dictionary = find_dictionary(lens("standard", POST, about={"model_name": "org/Small-1B"}), CPU)
    model = runner_of("llama").network.model
    assert not list(dictionary.check_suits(model, "org/Small-1B", True))
    assert "org/Small-1B" in next(dictionary.check_suits(model, "org/Small-1B-Instruct", True))
    with pytest.raises(NeuroncatError, match="is for org/Small-1B, not for org/Other-1B"):
        list(dictionary.check_suits(model, "org/Other-1B", True))


def test_the_sums_of_a_huge_dictionary_are_those_of_its_living_features():
    """32 layers of 100,000 features, of which 2% fire, need less than SmolLM2-360M's 32 layers of 2,560 neurons."""

    class OneInFifty:
        W_dec = torch.ones(100_000, 8)

        def encode(self, inputs):
            features = inputs.new_zeros(len(inputs), 100_000)
            features[:, ::50] = inputs[:, :1].abs()
            return features

    network = Network(tiny.model(num_hidden_layers=32, hidden_size=8, intermediate_size=8), tiny.tokenizer())
    given = dict.fromkeys((f"layers.{layer}" for layer in range(32)), OneInFifty())
    network.units = Features.of(network, find_dictionary(given, CPU).coders)
    problems = make_task("add", operands="0-2").problems()
    runner, prompts = Runner(network), tokenize(network.tokenizer, Template("{a}+{b}=", None), problems)
    with network.borrowed():
        census = Census.take(runner, prompts)
    fires = census.living_fires
    assert (census.living.width, fires.shape) == (2000, (1, 32, 2000))
    [record] = place_records(
        runner, Rulebook(problems), prompts, split(problems, 0), 0.0 * fires, fires < 0, 0, fires
    ).values()
    assert sum(sums.groups.nbytes for sums in record.sums) == 32 * 2000 * 2 * record.groups.size * 4


def test_a_feature_that_fires_on_thirty_prompts_gets_its_rule_and_sparse_noise_gets_none():
    problems, random = make_task("add", operands="0-39").problems(), np.random.default_rng(0)
    a, b = problems.a, problems.b
    planted = np.c_[problems.result == 29, (a // 5 == 2) & (b // 5 == 4)]
    noise = random.random((len(a), 600)) < np.repeat([2, 4, 8, 16, 30, 100], 100) / len(a)
    values = np.c_[planted, noise] * random.uniform(0.5, 1.5, (len(a), 602))
    fit = fit_labels(values, problems)
    primary = {row["unit"]: row["heuristic"] for row in fit.labels if row["turn"] == 1}
    assert (primary.pop(0), primary.pop(1)) == ("result = 29", "a BETWEEN 10 AND 14 AND b BETWEEN 20 AND 24")
    assert len(primary) <= 6 and fit.false_label_rate <= 0.01
