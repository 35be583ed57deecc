"""A tiny model of any architecture that transformers has, made by shrinking its default configuration."""

import inspect

import tiny
import torch
import transformers

SMALL = {
    32: "hidden_size d_model n_embd word_embed_proj_dim attention_hidden_size lru_width"
    " out_hidden_size projector_hidden_size base_channels",
    48: "intermediate_size ffn_dim n_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_ff shared_intermediate_size",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_decoder_layers",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads"
    " attention_heads rotary_dim qk_rope_head_dim qk_nope_head_dim num_experts num_local_experts n_routed_experts"
    " moe_num_experts mamba_n_heads mamba_num_heads linear_num_key_heads linear_num_value_heads mamba_d_state"
    " ssm_state_size state_size",
    8: "head_dim v_head_dim kv_lora_rank q_lora_rank global_head_dim hidden_size_per_layer_input moe_intermediate_size"
    " linear_key_head_dim linear_value_head_dim mamba_chunk_size chunk_size laurel_rank",
    16: "mamba_d_head mamba_head_dim",
    64: "mamba_d_ssm",
    1: "num_experts_per_tok n_group topk_group n_groups",
    90: "vocab_size vocab_size_per_layer_input",
    0: "bos_token_id eos_token_id pad_token_id",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}


HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
MAMBA = {"layer_types": ["mamba", "attention"]}
# What a default configuration needs to be valid when small, or to show what is special in its released models.
SETTINGS = {
    "BambaForCausalLM": {"attn_layer_indices": [1]},
    "BertLMHeadModel": {"is_decoder": True},
    "DeepseekV3ForCausalLM": {"first_k_dense_replace": 1},
    "Emu3ForConditionalGeneration": {"vocabulary_map": {}},
    "FalconH1ForCausalLM": {
        "mlp_multipliers": [0.7, 0.3],
        "attention_out_multiplier": 0.6,
        "lm_head_multiplier": 0.5,
    },
    "GlmMoeDsaForCausalLM": {"mlp_layer_types": ["dense", "sparse"]},
    "GPTNeoForCausalLM": {"attention_types": [[["global", "local"], 1]]},
    "GraniteForCausalLM": {"residual_multiplier": 0.5, "logits_scaling": 4.0},
    "GraniteMoeHybridForCausalLM": MAMBA | {"num_local_experts": 0, "residual_multiplier": 0.3},
    "Lfm2ForCausalLM": {"layer_types": ["conv", "full_attention"]},
    "Lfm2MoeForCausalLM": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "Mamba2ForCausalLM": {"head_dim": 16},
    "MiniCPM3ForCausalLM": {"scale_depth": 0.9, "dim_model_base": 8},
    "Qwen3_5ForCausalLM": HYBRID,
    "RecurrentGemmaForCausalLM": {"block_types": ["recurrent", "attention"]},
    "Zamba2ForCausalLM": {"layers_block_type": ["mamba", "hybrid"]},
}


def model(name, **settings):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return tiny.randomised(kind(_shrunk(kind.config_class, SETTINGS.get(name, {}) | settings)))


def _shrunk(kind, settings):
    fields, default = inspect.signature(kind).parameters, kind() if kind.sub_configs else None
    own = {name: value for name, value in settings.items() if name in fields or not kind.sub_configs}
    parts = {
        name: _shrunk(type(part), settings if name == "text_config" else {}).to_dict()
        for name in kind.sub_configs
        if (part := getattr(default, name))
    }
    sizes = {name: size for name, size in SIZES.items() if name in fields}
    sizes = {name: size for name, size in sizes.items() if not isinstance(fields[name].default, tuple)}
    return kind(**sizes | parts | own)
