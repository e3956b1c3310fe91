"""Tiny random models, and sizes at which a few hundred tokens cross every edge."""

from copy import deepcopy
from unittest import SkipTest

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

TINY = {"n_init": 4, "n_local": 32, "block_size": 8, "topk": 3, "exc_block_size": 8}
TYPES = ["inf-llm-plus", "inf-llm", "stream-llm", "infinite-lm", "reread", "origin"]

_SHAPE = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_MIXED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_RECURRENT = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA_NET = {**_RECURRENT, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
_DELTA_NET_EXPERTS = {**_DELTA_NET, **_EXPERTS, "shared_expert_intermediate_size": 32}
_CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 16}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_GEMMA4 = {"sliding_window": 12, "global_head_dim": 32, "initializer_range": 0.1}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 20, "q_lora_rank": 24, "v_head_dim": 12}
_LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "head_dim": 8}
_LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
FAMILY_SETTINGS = {
    "apertus": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "cohere": {},
    "cohere2": _MIXED,
    "deepseek_v3": {**_LATENT, "first_k_dense_replace": 1, "rope_parameters": _YARN},
    "exaone4": _MIXED,
    "gemma2": {**_MIXED, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8, "attn_implementation": "eager"},
    "gemma3_text": {**_MIXED, "query_pre_attn_scalar": 8},
    "gemma4_text": {
        **_GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": 2 * _MIXED["layer_types"],
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 512,
        "hidden_size_per_layer_input": 8,
    },
    "gemma4_unified_text": {**_GEMMA4, **_MIXED, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "glm": {},
    "glm4": {},
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "glm4_moe_lite": {**_LATENT, "v_head_dim": 24, "rope_interleave": False},
    "gpt_neox": {"num_key_value_heads": 4},
    "gpt_oss": {**_MIXED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {"attention_multiplier": 0.4, "logits_scaling": 2.0, "embedding_multiplier": 1.5},
    "granitemoe": {"num_local_experts": 4, "attention_multiplier": 0.4},
    "granitemoehybrid": {
        **_RECURRENT,
        "num_local_experts": 4,
        "attention_multiplier": 0.4,
        "shared_intermediate_size": 32,
        "mamba_n_heads": 8,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
    },
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": {**_CONVOLUTIONS, **_EXPERTS, "num_dense_layers": 1},
    "llama": {},
    "llama4_text": {
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 20,
        "floor_scale": 8,
        "num_local_experts": 2,
        "intermediate_size_mlp": 96,
    },
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "ministral": _MIXED,
    "ministral3": {},
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 4},
    "mpt": {"hidden_size": 48, "num_attention_heads": 6, "max_seq_len": 128},
    "nemotron_h": {
        "num_hidden_layers": 5,
        "layers_block_type": ["linear_attention", "mlp", "full_attention", "moe", "linear_attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
    "olmo2": {},
    "olmo3": _MIXED,
    "phi3": {"original_max_position_embeddings": 128},
    "qwen2": {},
    "qwen2_5_vl_text": _MROPE,
    "qwen2_moe": {**_EXPERTS, **_MIXED, "use_sliding_window": True, "shared_expert_intermediate_size": 32},
    "qwen3": {},
    "qwen3_5_moe_text": _DELTA_NET_EXPERTS,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_moe": _EXPERTS,
    "qwen3_next": _DELTA_NET_EXPERTS,
    "qwen3_vl_moe_text": {**_MROPE, **_EXPERTS},
    "qwen3_vl_text": _MROPE,
    "seed_oss": {},
    "smollm3": {"no_rope_layers": [1, 0]},
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
_QWEN3_VISION = {**_QWEN_VISION, "patch_size": 2, "num_position_embeddings": 16}
# Each one's text family, and its vision tower.
WRAPPER_SETTINGS = {
    "gemma3": ("gemma3_text", {**_VISION, "image_size": 32}),
    "gemma4": ("gemma4_text", {**_VISION, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}),
    "gemma4_unified": ("gemma4_unified_text", {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2}),
    "llama4": (
        "llama4_text",
        {**_VISION, "image_size": 28, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "mistral3": ("ministral3", {**_VISION, "model_type": "pixtral", "image_size": 32}),
    "qwen2_5_vl": ("qwen2_5_vl_text", _QWEN_VISION),
    "qwen3_5": ("qwen3_5_text", _QWEN3_VISION),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_VISION),
    "qwen3_vl": ("qwen3_vl_text", {**_QWEN3_VISION, "deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", {**_QWEN3_VISION, "deepstack_visual_indexes": [0]}),
}
LATENT = ["deepseek_v3", "glm4_moe_lite"]
# One model for each family that every type serves. Three of the text families exist only inside their wrappers.
EVERY_FAMILY = [
    *(family for family in FAMILY_SETTINGS if "_vl_" not in family and family not in LATENT),
    *(wrapper for wrapper in WRAPPER_SETTINGS if "_vl" in wrapper),
]
HYBRIDS = ["granitemoehybrid", "lfm2", "lfm2_moe", "nemotron_h", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"]
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_config(family="llama", **overrides):
    if family not in transformers.CONFIG_MAPPING:
        raise SkipTest(f"transformers {transformers.__version__} has no {family}")
    if family in WRAPPER_SETTINGS:
        text, vision = WRAPPER_SETTINGS[family]
        return AutoConfig.for_model(
            family, text_config=tiny_config(text, **overrides).to_dict(), vision_config=dict(vision)
        )
    return AutoConfig.for_model(family, **deepcopy({**_SHAPE, **FAMILY_SETTINGS.get(family, {}), **overrides}))


def tiny_model(family="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    auto = AutoModelForImageTextToText if family in WRAPPER_SETTINGS else AutoModelForCausalLM
    model = auto.from_config(tiny_config(family, **overrides)).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # As it starts out, a recurrent state fades within a token, and would hide a leak.
            weight -= 5
    for module in model.modules():
        if hasattr(module, "time_step_limit"):  # In 5.17 Nemotron-H applies it to prompts only, so differs from itself.
            module.time_step_limit = (0.0, torch.inf)
    return model


def random_ids(n, seed=0, rows=1):
    return torch.randint(3, _SHAPE["vocab_size"], (rows, n), generator=torch.Generator().manual_seed(seed))


def tiny_tokenizer():
    """One token for each byte, with a ChatML template."""
    special = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<|pad|>", eos_token="<|im_end|>", chat_template=_CHATML
    )


def save_tiny_checkpoint(folder, **overrides):
    tokenizer = tiny_tokenizer()
    tiny_model(**{"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, **overrides}).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    return folder
