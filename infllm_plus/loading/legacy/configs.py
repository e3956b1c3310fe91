"""Translate a remote-code family's config.json into the config of a native class."""

import math
from typing import Any

from transformers import GlmConfig, GraniteConfig, LlamaConfig, MptConfig

from infllm_plus.errors import UnsupportedModelError
from infllm_plus.loading.legacy.alibi import AlibiLlamaConfig

Settings = dict[str, Any]

_BAICHUAN_7B_WIDTH = 4096
_BAICHUAN_13B_WIDTH = 5120
_CHATGLM_2_AND_3_VOCABULARY = 65024


def internlm2(settings: Settings) -> LlamaConfig:
    return LlamaConfig(**_llama_like(settings), attention_bias=settings.get("bias", True))


def baichuan(settings: Settings) -> LlamaConfig:
    # No key says which positions are used: the 7B models rotate, and the 13B ones, with ALiBi, have no rotary table.
    width = settings["hidden_size"]
    rotates = width == _BAICHUAN_7B_WIDTH or (width != _BAICHUAN_13B_WIDTH and "max_position_embeddings" in settings)
    window = settings.get("max_position_embeddings") or settings["model_max_length"]
    shape = _llama_like({**settings, "max_position_embeddings": window})
    return LlamaConfig(**shape) if rotates else AlibiLlamaConfig(**shape, alibi=True)


def saved_alibi_llama(settings: Settings) -> LlamaConfig:
    return AlibiLlamaConfig(**{key: value for key, value in settings.items() if key != "model_type"})


def minicpm(settings: Settings) -> GraniteConfig:
    """MiniCPM is a Llama with three constant factors, and Granite has a setting for each."""
    _require(settings, "MiniCPM", num_experts=None, sparse_config=None)
    width = settings["hidden_size"]
    return GraniteConfig(
        **_llama_like({"tie_word_embeddings": True, **settings}),
        attention_bias=settings.get("attention_bias", False),
        embedding_multiplier=float(settings["scale_emb"]),
        residual_multiplier=settings["scale_depth"] / math.sqrt(settings["num_hidden_layers"]),
        logits_scaling=width / settings["dim_model_base"],
        attention_multiplier=(width // settings["num_attention_heads"]) ** -0.5,
    )


def chatglm4(settings: Settings) -> GlmConfig:
    if settings.get("padded_vocab_size") in (None, _CHATGLM_2_AND_3_VOCABULARY):
        raise UnsupportedModelError("ChatGLM 1 to 3 are not supported. Use a GLM-4 checkpoint.")
    _require(
        settings,
        "ChatGLM4",
        rmsnorm=True,
        post_layer_norm=True,
        add_bias_linear=False,
        apply_residual_connection_post_layernorm=False,
        pre_seq_len=None,
        vision_config=None,
    )
    heads = settings["num_attention_heads"]
    return GlmConfig(
        **_shared(settings),
        vocab_size=settings["padded_vocab_size"],
        hidden_size=settings["hidden_size"],
        intermediate_size=settings["ffn_hidden_size"],
        num_hidden_layers=settings["num_layers"],
        num_attention_heads=heads,
        num_key_value_heads=settings["multi_query_group_num"] if settings.get("multi_query_attention") else heads,
        head_dim=settings["kv_channels"],
        max_position_embeddings=settings["seq_length"],
        rms_norm_eps=settings["layernorm_epsilon"],
        attention_bias=settings.get("add_qkv_bias", False),
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 10000.0 * settings.get("rope_ratio", 1),
            "partial_rotary_factor": 0.5,
        },
    )


def mpt(settings: Settings) -> MptConfig:
    """The native class reads MosaicML's weights as they are, but ignores the settings that are checked here."""
    attention = settings.get("attn_config") or {}
    _require(settings, "MPT", no_bias=True, logit_scale=None, expansion_ratio=4)
    _require(attention, "MPT", alibi=True, attn_type="multihead_attention", qk_ln=False, prefix_lm=False, rope=False)
    _require(attention, "MPT", alibi_bias_max=8)
    if "layernorm" not in settings.get("norm_type", "layernorm"):
        raise UnsupportedModelError(f"MPT with norm_type={settings['norm_type']!r} has no native class.")
    factors = {key: float(attention[key]) for key in ("clip_qkv", "softmax_scale") if attention.get(key)}
    return MptConfig(
        **_shared({"tie_word_embeddings": True, **settings}),
        **{key: settings[key] for key in ("d_model", "n_heads", "n_layers", "max_seq_len", "vocab_size")},
        layer_norm_epsilon=settings.get("layer_norm_epsilon", 1e-5),
        attn_config=factors,
        use_cache=True,
    )


def _llama_like(settings: Settings) -> Settings:
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    scaling = dict(settings.get("rope_scaling") or {})
    rope_type = scaling.pop("type", "default")
    return {
        **_shared(settings),
        **{key: settings[key] for key in (*sizes, "max_position_embeddings", "rms_norm_eps")},
        "num_key_value_heads": settings.get("num_key_value_heads") or settings["num_attention_heads"],
        "hidden_act": settings.get("hidden_act", "silu"),
        "rope_parameters": {"rope_type": rope_type, "rope_theta": float(settings.get("rope_theta", 1e4)), **scaling},
    }


def _shared(settings: Settings) -> Settings:
    shared = {key: settings.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    shared["tie_word_embeddings"] = settings.get("tie_word_embeddings", False)
    shared["dtype"] = settings.get("dtype") or settings.get("torch_dtype")
    if settings.get("quantization_config"):
        shared["quantization_config"] = settings["quantization_config"]
    return shared


def _require(settings: Settings, family: str, **expected: Any) -> None:
    for key, value in expected.items():
        if settings.get(key, value) != value:
            raise UnsupportedModelError(
                f"This {family} checkpoint sets {key}={settings[key]!r}, which the native class cannot compute. "
                f"Use a checkpoint with {key}={value!r}."
            )
