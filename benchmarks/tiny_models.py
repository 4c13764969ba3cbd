"""A tiny random model of any causal-LM type, made by shrinking its default config."""

import dataclasses
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

VOCABULARY = 96
_MAX_PARAMETERS = 20_000_000

_NAMES_BY_SIZE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input encoder_vocab_size decoder_vocab_size unpadded_vocab_size",
    64: """max_position_embeddings n_positions max_seq_len max_target_positions context_length seq_length
        original_max_position_embeddings""",
    48: """intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff
        intermediate_size_mlp dense_intermediate_size mlp_dim prefix_dense_intermediate_size feed_forward_size
        first_dense_intermediate_size mlp_only_intermediate_size""",
    32: """hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width
        attention_hidden_size input_embedding_size output_embedding_size vision_output_dim out_hidden_size""",
    24: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size share_expert_dim""",
    16: "kv_lora_rank q_lora_rank o_lora_rank index_head_dim",
    8: """head_dim d_head dim_head kv_channels global_head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim swa_head_dim hidden_size_per_layer_input laurel_rank
        state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size sliding_window attention_chunk_size
        attention_window_size window_size index_topk adapter_rank router_hidden_size""",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers num_blocks num_attention_heads
        n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads num_key_value_heads
        num_decoder_attention_heads num_encoder_attention_heads kv_n_heads num_experts num_local_experts
        n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads
        encoder_layers num_encoder_layers rotary_dim swa_num_attention_heads swa_num_key_value_heads""",
    2: "num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts zero_expert_num o_groups eos_token_id",
    1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers bos_token_id depth
        decoder_start_token_id""",
    0: "pad_token_id num_kv_shared_layers",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}

#: What the table above gets wrong, by config type.
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
_SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "attention_head_size": 8},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(config_class: type[PreTrainedConfig]) -> PreTrainedConfig:
    default = config_class()
    settings: dict[str, Any] = {}
    for field in dataclasses.fields(config_class):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, PreTrainedConfig):
            settings[name] = tiny_config(type(value))
        elif name in _SIZES and (isinstance(field.default, int) or (value is None and "expert" in name)):
            settings[name] = _SIZES[name]
        elif name == "is_decoder":
            settings[name] = True
    if config_class.__name__ == "DbrxAttentionConfig":
        settings |= {"rope_theta": 10000.0, "clip_qkv": 8.0}
    return config_class(**settings | _SPECIAL.get(config_class.model_type, {}))


def tiny_model(model_type: str) -> PreTrainedModel:
    config = tiny_config(CONFIG_MAPPING[model_type])
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    if size > _MAX_PARAMETERS:
        raise ValueError(f"its config does not shrink below {size:,} parameters")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and not module.weight.any():  # it would count as pruned already
            torch.nn.init.normal_(module.weight, std=0.02)
    return model
