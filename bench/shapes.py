"""Random-weight models of a given shape, which need no download."""

from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

#          layers, d_model, neurons, heads, key-value heads, vocabulary
SHAPES = {
    "llama-8b": (32, 4096, 14_336, 32, 8, 128_256),
    "thin": (32, 16, 128, 1, 1, 1200),
    "toy": (2, 64, 256, 4, 2, 1200),
}


def random_llama(shape: str, digits: int = 3) -> tuple[Any, Any]:
    """Its tokenizer writes numbers in groups of up to so many digits: 3 as Llama 3 does, 1 as SmolLM2 does."""
    names = (
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    config = LlamaConfig(**dict(zip(names, SHAPES[shape], strict=True)), bos_token_id=0, eos_token_id=0)
    on_gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32)
    pieces = [
        "<s>",
        *"+-*/= \n",
        *(f"{number:0{width}}" for width in (1, 2, 3) for number in range(10**width)),
    ]
    pieces += [f"<{index}>" for index in range(len(pieces), config.vocab_size)]
    backend = Tokenizer(
        models.WordLevel({piece: index for index, piece in enumerate(pieces)}, unk_token="<s>")
    )
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(rf"\d{{1,{digits}}}|[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    return model.eval(), PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<s>")
