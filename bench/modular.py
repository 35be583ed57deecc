"""Modular addition: do the catalog's periods and labels name the frequencies that the model is known to use?

A one-layer transformer that has learnt (a + b) mod p embeds each number as a few waves, which a Fourier transform of
its embedding shows (Nanda and others 2023, https://arxiv.org/abs/2301.05217). The catalog never looks at the
embedding, so the two accounts are independent. A frequency k is the period p / k.
"""

from pathlib import Path

import torch
import typer
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from torch.nn import Module
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from neuroncat import Catalog, make_task
from neuroncat.catalog.store.rows import Rows
from neuroncat.ingest import ingest, replay

WIDTH, HEADS, NEURONS = 128, 4, 512  # the paper's sizes
BATCH = 256
# The paper's model has no layer norm. With a huge epsilon and a fixed gain to match, GPT-2's only subtracts the mean.
NORM_GAIN = 1000
LEAST_SHARE = 0.01  # of the embedding's variance, for a frequency that the catalog does not name to be listed

PERIODS = """
    SELECT round($modulus / period, 2) AS frequency, count(DISTINCT neuron) AS neurons_with_period
    FROM neuron_periods WHERE run = $run GROUP BY ALL
"""
LABELS = """
    SELECT frequency * $modulus / modulus AS frequency, count(*) FILTER (is_primary) AS primary_labels,
        count(*) AS labels, sum(contribution) AS contribution
    FROM neuron_labels JOIN (FROM stored_terms WHERE term = 0) USING (run, heuristic) WHERE run = $run GROUP BY 1
"""
NEURONS_LABELLED = """
    SELECT count(*) FILTER (std_activation > 0) AS firing, count(explained) AS labelled,
        median(explained) AS median_explained
    FROM neurons WHERE run = $run
"""


def tokenizer(modulus: int) -> PreTrainedTokenizerFast:
    """A token for each number, whose id is the number."""
    pieces = [*map(str, range(modulus)), "+", "=", "<unk>"]
    backend = Tokenizer(models.WordLevel({piece: at for at, piece in enumerate(pieces)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d+|[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")


def every_pair(modulus: int) -> tuple[Tensor, Tensor, Tensor]:
    """a, b and the ids of "a+b=", ordered by a, then b."""
    a, b = torch.cartesian_prod(torch.arange(modulus), torch.arange(modulus)).T
    return a, b, torch.stack([a, torch.full_like(a, modulus), b, torch.full_like(a, modulus + 1)], dim=1)


def last_logits(model: GPT2LMHeadModel, ids: Tensor) -> Tensor:
    """The model's logits after "=", at a quarter of the cost: with one layer, no other position needs the MLP."""
    body, block, positions = model.transformer, model.transformer.h[0], ids.shape[1]
    stream = body.wte.weight[:, None] + body.wpe.weight[:positions]  # [tokens, positions, width]
    query, key, value = block.attn.c_attn(block.ln_1(stream)).unflatten(-1, (3, HEADS, -1)).unbind(-3)
    scores = (key * query[ids[0, -1], -1]).sum(-1) / (WIDTH // HEADS) ** 0.5
    slots = (ids * positions + torch.arange(positions)).flatten()
    scores, value = (x.flatten(0, 1).index_select(0, slots).unflatten(0, ids.shape) for x in (scores, value))
    last = stream[ids[0, -1], -1] + block.attn.c_proj(
        (scores.softmax(1)[..., None] * value).sum(1).flatten(1)
    )
    return model.lm_head(body.ln_f(last + block.mlp(block.ln_2(last))))


def train(modulus: int, fraction: float, decay: float, steps: int, seed: int) -> GPT2LMHeadModel:
    """Weight decay makes the model give up memorising. The more pairs it is shown, the sooner it does.

    Small batches are noisy, which makes Adam's steps less sure, so they want less decay than the paper's 1.
    """
    torch.manual_seed(seed)
    config = GPT2Config(
        vocab_size=modulus + 3,
        n_positions=16,
        n_embd=WIDTH,
        n_layer=1,
        n_head=HEADS,
        n_inner=NEURONS,
        activation_function="relu",
        layer_norm_epsilon=float(NORM_GAIN**2),
        initializer_range=WIDTH**-0.5,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = GPT2LMHeadModel(config).eval()  # no dropout
    for norm in model.modules():
        if isinstance(norm, torch.nn.LayerNorm):
            norm.requires_grad_(False).weight.fill_(NORM_GAIN)
    order = torch.randperm(modulus**2)
    a, b, ids = (each[order] for each in every_pair(modulus))
    answers, shown = (a + b) % modulus, int(fraction * len(ids))
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.98), weight_decay=decay, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda at: min(1, at / 50, 5 * (1 - at / steps)))
    for step in range(1, steps + 1):
        some = torch.randint(shown, (BATCH,))
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(last_logits(model, ids[some]), answers[some]).backward()
        optimiser.step()
        schedule.step()
        if step % 1000 == 0 or step == steps:
            with torch.no_grad():
                right = (model(ids, logits_to_keep=1).logits[:, -1].argmax(1) == answers).float()
            print(
                f"step {step}: {right[:shown].mean():.1%} on trained pairs, {right[shown:].mean():.1%} on the rest"
            )
    return model


def embedding_spectrum(model: GPT2LMHeadModel, modulus: int) -> dict[int, float]:
    """Each frequency's share of the variance of the numbers' embeddings."""
    power = torch.fft.rfft(model.transformer.wte.weight.detach()[:modulus], dim=0)[1:].abs().square().sum(1)
    return dict(enumerate((power / power.sum()).tolist(), start=1))


@torch.no_grad()
def with_fitted_waves(model: GPT2LMHeadModel, modulus: int) -> tuple[float, float]:
    """The paper's own test, with no catalog: each neuron becomes waves of one frequency in a and in b, and their products.

    Gives the share of the neurons' variance that this keeps, and the accuracy.
    """
    a, b, ids = every_pair(modulus)
    every = torch.arange(modulus)
    used = (every == 0) | (
        torch.minimum(every, modulus - every) == torch.arange(1, modulus // 2 + 1)[:, None]
    )
    terms, shares = used[:, :, None] & used[:, None], []  # [frequencies, of a, of b]

    def replaced(_: Module, inputs: tuple[Tensor]) -> Tensor:
        mean = inputs[0].mean(0)
        spectrum = torch.fft.fft2((inputs[0] - mean).T.unflatten(1, (modulus, modulus)))
        power = spectrum.abs().square().flatten(1)
        kept, best = (power @ terms.flatten(1).float().T).max(1)
        shares.append(float(kept.sum() / power.sum()))
        return torch.fft.ifft2(spectrum * terms[best]).real.flatten(1).T.contiguous() + mean

    with model.transformer.h[0].mlp.c_proj.register_forward_pre_hook(replaced):
        right = last_logits(model, ids)[:, :modulus].argmax(1) == (a + b) % modulus
    return shares[0], float(right.float().mean())


def frequencies(catalog: Catalog, run: str, modulus: int, spectrum: dict[int, float]) -> Rows:
    """Each frequency that either account names. The row without one has the labels that are not waves."""
    periods, labels = (
        {row["frequency"]: row for row in catalog.sql(query, run=run, modulus=modulus)}
        for query in (PERIODS, LABELS)
    )
    named = {frequency for frequency, share in spectrum.items() if share >= LEAST_SHARE} | {*periods, *labels}
    nothing = {"neurons_with_period": 0, "primary_labels": 0, "labels": 0, "contribution": None}
    return Rows(
        {"frequency": each, "embedding_share": spectrum.get(each)}
        | nothing
        | periods.get(each, {})
        | labels.get(each, {})
        for each in sorted(named, key=lambda each: -spectrum.get(each, 0))
    )


def main(
    modulus: int = 113,
    fraction: float = 0.6,
    decay: float = 0.15,
    steps: int = 6000,
    seed: int = 0,
    folder: Path = Path("modular"),
) -> None:
    """The model and its catalog are kept in the folder, and a model that is there is not trained again."""
    saved = folder / f"mod-{modulus}-fraction-{fraction}-decay-{decay}-steps-{steps}-seed-{seed}"
    if not saved.exists():
        train(modulus, fraction, decay, steps, seed).save_pretrained(saved)
        tokenizer(modulus).save_pretrained(saved)
    catalog, task = Catalog(folder / "modular.duckdb"), make_task(f"add-mod-{modulus}")
    [run] = ingest(saved, catalog, task=task, template="{a}+{b}=", start_token=False, top=NEURONS)
    print(f"Accuracy {run.accuracy:.2%}, false labels {run.false_label_rate:.1%}")
    print(catalog.sql(NEURONS_LABELLED, run=run.run).to_table())
    model = GPT2LMHeadModel.from_pretrained(saved)
    spectrum = embedding_spectrum(model, modulus)
    print(frequencies(catalog, run.run, modulus, spectrum).to_table())
    print(replay(catalog, run=run, sample=2000).to_table())
    kept, accuracy = with_fitted_waves(model, modulus)
    print(
        f"The paper's fitted waves keep {kept:.1%} of the neurons' variance, at an accuracy of {accuracy:.2%}"
    )


if __name__ == "__main__":
    typer.run(main)
