"""From whatever a notebook holds to the model that computes: PEFT, torch.compile, DataParallel, bridges."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.ingest.model.adapters import check_in_layers


class TransformerLensNative(PreTrainedModel):
    """A model that was built in TransformerLens, behind transformers' interface. The modules are its own."""

    def __init__(self, native: Any) -> None:
        cfg = native.cfg
        sizes = {"hidden_size": cfg.d_model, "num_hidden_layers": cfg.n_layers, "vocab_size": cfg.d_vocab}
        sizes |= {"num_attention_heads": cfg.n_heads, "max_position_embeddings": cfg.n_ctx}
        # What the weights do not show of the computation, for the fingerprint.
        options = {"act_fn": cfg.act_fn, "positions": cfg.positional_embedding_type}
        options |= {"logit_cap": cfg.output_logits_soft_cap}
        super().__init__(PreTrainedConfig(name_or_path=cfg.model_name, **sizes, **options))
        self.cfg, self.run = cfg, native.__call__
        for path, child in native.named_children():
            self.add_module(path, child)

    def forward(self, input_ids: Tensor, use_cache: bool, output_attentions: bool = False) -> tuple[Tensor]:
        """It would ignore a cache, so none is accepted, and its prompts are never packed."""
        return (self.run(input_ids),)

    def get_input_embeddings(self) -> nn.Module:
        return self.get_submodule("tok_embed")

    def get_output_embeddings(self) -> nn.Module:
        return self.get_submodule("head")


def unwrap(model: Any) -> tuple[PreTrainedModel, Any]:
    """The model inside, with its adapted layers and hooks in place; and a bridge's tokenizer, if any."""
    from peft import PeftMixedModel, PeftModel
    from torch._dynamo import OptimizedModule
    from transformer_lens.model_bridge import TransformerBridge
    from transformer_lens.model_bridge.sources.native import NativeModel

    tokenizer = None
    while not isinstance(model, PreTrainedModel):
        wrapper = model
        if isinstance(wrapper, NativeModel):
            model = TransformerLensNative(wrapper)
        elif isinstance(wrapper, OptimizedModule):
            model = wrapper._orig_mod
        elif isinstance(wrapper, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = wrapper.module
        elif isinstance(wrapper, TransformerBridge):
            model, tokenizer = wrapper.original_model, wrapper.tokenizer
        elif isinstance(wrapper, PeftModel | PeftMixedModel):
            for name in wrapper.active_adapters:
                check_in_layers(wrapper.peft_config[name])
            model = wrapper.base_model.model
        else:
            raise NeuroncatError(
                f"a {type(wrapper).__name__} is not a transformers model or a TransformerLens bridge"
            )
        if _hooks(wrapper) - _hooks(model):
            raise NeuroncatError(
                f"the hooks on this {type(wrapper).__name__} itself cannot be followed: put them on a module inside it"
            )
    return model, tokenizer


def _hooks(module: nn.Module) -> set[int]:
    return {*module._forward_pre_hooks, *module._forward_hooks}
