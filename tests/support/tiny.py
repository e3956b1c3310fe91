"""Tiny random models, and sizes at which a few hundred tokens cross every edge."""

from copy import deepcopy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TINY = {"n_init": 4, "n_local": 32, "block_size": 8, "topk": 3, "exc_block_size": 8}
TYPES = ["inf-llm-plus", "inf-llm", "stream-llm", "infinite-lm", "origin"]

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
FAMILY_SETTINGS = {
    "cohere": {},
    "cohere2": _MIXED,
    "gemma2": {**_MIXED, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8, "attn_implementation": "eager"},
    "gemma3_text": {**_MIXED, "query_pre_attn_scalar": 8},
    "glm": {},
    "glm4": {},
    "gpt_neox": {"num_key_value_heads": 4},
    "gpt_oss": {**_MIXED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {"attention_multiplier": 0.4, "logits_scaling": 2.0, "embedding_multiplier": 1.5},
    "llama": {},
    "ministral": _MIXED,
    "ministral3": {},
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 4},
    "mpt": {"hidden_size": 48, "num_attention_heads": 6, "max_seq_len": 128},
    "olmo2": {},
    "phi3": {"original_max_position_embeddings": 128},
    "qwen2": {},
    "qwen2_moe": {**_EXPERTS, **_MIXED, "use_sliding_window": True, "shared_expert_intermediate_size": 32},
    "qwen3": {},
    "qwen3_moe": _EXPERTS,
    "smollm3": {"no_rope_layers": [1, 0]},
}
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_config(family="llama", **overrides):
    return AutoConfig.for_model(family, **deepcopy({**_SHAPE, **FAMILY_SETTINGS.get(family, {}), **overrides}))


def tiny_model(family="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(tiny_config(family, **overrides)).eval().requires_grad_(False)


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
    tiny_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **overrides).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
