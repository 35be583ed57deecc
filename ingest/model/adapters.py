"""PEFT adapters, which are applied whole or refused.

They are not merged: in half precision that rounds small updates away, and where the embedding and the
unembedding are tied it would change both.
"""

from typing import Any

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.ingest.model import offloading
from neuroncat.ingest.model.repository import Files, reading

CONFIG = "adapter_config.json"
SAVED_TWICE = {r"\.modules_to_save\.weight$": ".weight"}  # as PEFT saves a resized embedding that it trained


def read_config(adapter: Files) -> Any:
    from peft import PeftConfig

    with reading(adapter.name):
        return check_in_layers(PeftConfig.from_pretrained(str(adapter.folder)))


def check_in_layers(config: Any) -> Any:
    """Refuse an adapter whose work is done by PEFT's wrapper, for the model inside is the base model."""
    activated = getattr(config, "alora_invocation_tokens", None)
    if config.is_prompt_learning or config.peft_type == "XLORA" or activated:
        kind = "activated LoRA" if activated else config.peft_type.value.lower().replace("_", " ")
        raise NeuroncatError(
            f"{kind} works on the whole prompt, not within the layers: only adapters such as LoRA can be measured"
        )
    return config


def apply(adapter: Files, model: Any) -> Any:
    """The model with the adapter's layers in it."""
    from peft import PeftModel, load_peft_weights

    with reading(f"the adapter {adapter.name}"), offloading.editable(model):
        if not adapter.has("adapter_model.safetensors"):
            adapter.check_pickles_allowed()
            if not adapter.has("adapter_model.bin"):
                raise FileNotFoundError("it has no adapter_model.safetensors or .bin")
        _fit_vocabulary(model, load_peft_weights(str(adapter.folder), device="cpu"))
        return PeftModel.from_pretrained(
            model,
            str(adapter.folder),
            torch_device="cpu",
            strict_adapter_check="error",
            key_mapping=SAVED_TWICE,
        ).get_base_model()


def _fit_vocabulary(model: Any, saved: dict[str, Any]) -> None:
    """An adapter that was trained with added tokens brings its own embedding and unembedding."""
    paths = {module: f"base_model.model.{path}" for path, module in model.named_modules()}
    embedding, unembedding = model.get_input_embeddings(), model.get_output_embeddings()

    def rows(module: Any) -> int:
        own = saved.get(f"{paths[module]}.weight", saved.get(f"{paths[module]}.base_layer.weight"))
        return len(module.weight if own is None else own)

    if rows(embedding) != len(embedding.weight):
        if rows(unembedding) != rows(embedding) and not model.config.tie_word_embeddings:
            raise ValueError("it adds tokens to the embedding but not to the unembedding")
        model.resize_token_embeddings(rows(embedding), mean_resizing=False)
