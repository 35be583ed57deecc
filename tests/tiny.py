"""Tiny seeded models and tokenizers, and the slow, obvious way to read them."""

import string

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

COMMON = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
GATED = COMMON | {"intermediate_size": 48, "num_key_value_heads": 2}
SHAPES = {
    "llama": (GATED, "model.layers.{}.mlp.down_proj"),
    "qwen2": (GATED, "model.layers.{}.mlp.down_proj"),
    "qwen3": (GATED | {"head_dim": 16}, "model.layers.{}.mlp.down_proj"),
    "gpt_neox": (COMMON | {"intermediate_size": 48}, "gpt_neox.layers.{}.mlp.dense_4h_to_h"),
    "gptj": (COMMON | {"n_inner": 48, "rotary_dim": 4}, "transformer.h.{}.mlp.fc_out"),
    "gpt2": (COMMON | {"n_inner": 48}, "transformer.h.{}.mlp.c_proj"),
    "phi": (COMMON | {"intermediate_size": 48}, "model.layers.{}.mlp.fc2"),
    "opt": (COMMON | {"ffn_dim": 48, "word_embed_proj_dim": 32}, "model.decoder.layers.{}.fc2"),
    "olmo2": (GATED, "model.layers.{}.mlp.down_proj"),
    "gemma2": (GATED | {"head_dim": 8, "final_logit_softcapping": None}, "model.layers.{}.mlp.down_proj"),
    "granite": (GATED | {"residual_multiplier": 0.5, "logits_scaling": 4.0}, "model.layers.{}.mlp.down_proj"),
    "mistral": (GATED | {"sliding_window": 4}, "model.layers.{}.mlp.down_proj"),
    "bloom": ({"hidden_size": 32, "n_layer": 2, "n_head": 4}, "transformer.h.{}.mlp.dense_4h_to_h"),
}


def tokenizer(whole_numbers=False, merged=()):
    """A token for each character; or, with `whole_numbers`, one for each number with its leading space.

    Each of `merged` is one token too.
    """
    pieces = ["<s>", "<unk>", *string.digits, *string.ascii_letters, *" \n+-*/=?:.,<>|{}"]
    pattern = r"[\s\S]"
    if whole_numbers:
        pieces += [f"{space}{number}" for space in ("", " ") for number in range(400)]
        pattern = r" ?\d+|[\s\S]"
    pieces, pattern = [*pieces, *merged], "|".join([*merged, pattern])
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    backend.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<s>", unk_token="<unk>"
    )


def model(shape="llama", words=None, seed=0, **settings):
    torch.manual_seed(seed)
    special = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    settings = SHAPES.get(shape, (GATED,))[0] | special | {"vocab_size": len(words or tokenizer())} | settings
    config = transformers.AutoConfig.for_model(shape, **settings)
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


def randomised(made):
    """Norm gains and biases are random too: at their initial 1 and 0, forgetting them would go unseen."""
    with torch.no_grad():
        for weight in made.parameters():
            weight.copy_(torch.randn_like(weight) * 0.2 + (weight if weight.ndim == 1 else 0))
    return made.eval()


def trained(operands, steps, batch, line="<s>{a}+{b}={result}\n"):
    """A Llama that has been taught "a+b=" for operands below this."""
    made, words = model(), tokenizer()
    texts = [line.format(a=a, b=b, result=a + b) for a in range(operands) for b in range(operands)]
    ids = torch.tensor([words.encode(text.ljust(len(texts[-1]), "\n")) for text in texts])
    answered = (ids == words.convert_tokens_to_ids("=")).cumsum(1)[:, :-1] > 0
    optimiser = torch.optim.Adam(made.parameters(), 0.01)
    for _ in range(steps):
        some = torch.randperm(len(ids))[:batch]
        optimiser.zero_grad()
        logits = made(ids[some, :-1]).logits
        torch.nn.functional.cross_entropy(logits[answered[some]], ids[some, 1:][answered[some]]).backward()
        optimiser.step()
    return made


def native(words=None, **settings):
    """A bridge around a model that was built in TransformerLens."""
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.model_bridge import TransformerBridge

    sizes = {"d_model": 32, "d_head": 8, "n_heads": 4, "n_layers": 2, "n_ctx": 32, "d_mlp": 48}
    torch.manual_seed(0)
    config = TransformerBridgeConfig(**sizes | settings, d_vocab=len(words or tokenizer()))
    return randomised(TransformerBridge.boot_native(config))


def save(folder, made, words=None):
    made.save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return folder


def plain_pass(made, ids, edit=None):
    """Logits [positions, vocabulary] and neurons [layers, positions, neurons] of one sequence, by plain hooks.

    `edit(layer, neurons)` may change the neurons in place.
    """
    neurons, handles = [], []

    def hook(_, inputs):
        values = inputs[0].clone()
        if edit:
            edit(len(neurons), values.view(len(ids), -1))
        neurons.append(values.view(len(ids), -1))
        return (values,)

    for layer in range(made.config.num_hidden_layers):
        module = made.get_submodule(SHAPES[made.config.model_type][1].format(layer))
        handles.append(module.register_forward_pre_hook(hook))
    with torch.no_grad():
        logits = made(torch.tensor([ids], device=made.device)).logits[0]
    for handle in handles:
        handle.remove()
    return logits, torch.stack(neurons)
