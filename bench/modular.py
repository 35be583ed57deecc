"""Modular addition: do the catalog's periods and labels name the frequencies that the model is known to use?

A one-layer transformer that has learnt (a + b) mod p embeds each number as a few waves, which a Fourier transform of
its embedding shows (Nanda and others 2023, https://arxiv.org/abs/2301.05217). The catalog never looks at the
embedding, so the two accounts are independent.
"""

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

WIDTH, HEADS, NEURONS = 128, 4, 512  # the paper's sizes
BATCH = 256


def tokenizer(modulus: int) -> PreTrainedTokenizerFast:
    """A token for each number, whose id is the number."""
    pieces = [*map(str, range(modulus)), "+", "=", "<unk>"]
    backend = Tokenizer(models.WordLevel({piece: at for at, piece in enumerate(pieces)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d+|[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")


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
    """Weight decay makes the model give up memorising. The more pairs it is shown, the sooner it does."""
    torch.manual_seed(seed)
    config = GPT2Config(
        vocab_size=modulus + 3,
        n_positions=16,
        n_embd=WIDTH,
        n_layer=1,
        n_head=HEADS,
        n_inner=NEURONS,
        activation_function="relu",
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = GPT2LMHeadModel(config).eval()  # no dropout
    a, b = torch.cartesian_prod(torch.arange(modulus), torch.arange(modulus))[torch.randperm(modulus**2)].T
    ids = torch.stack([a, torch.full_like(a, modulus), b, torch.full_like(a, modulus + 1)], dim=1)
    answers, shown = (a + b) % modulus, int(fraction * len(ids))
    optimiser = torch.optim.AdamW(model.parameters(), 2e-3, betas=(0.9, 0.98), weight_decay=decay, fused=True)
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
