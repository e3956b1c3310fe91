"""The model families that are tested, and what a model's config says of its attention."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infllm_plus.config import Config
from infllm_plus.errors import ConfigError, UnsupportedModelError
from infllm_plus.models import hybrids


class Family(NamedTuple):
    """What must be known of a family beyond its config. Its rotation is found by models/rotary.py."""

    alibi: bool = False
    slides_without_layer_types: bool = False  # `sliding_window` alone makes every layer slide.
    recurrence: hybrids.Recurrence | None = None
    may_lack_positions: bool = False  # Its recurrent layers tell the order, so attention may have no rotation.


FAMILIES = {
    "apertus": Family(),
    "cohere": Family(),
    "cohere2": Family(),
    "deepseek_v3": Family(),
    "exaone4": Family(),
    "gemma2": Family(),
    "gemma3_text": Family(),
    "gemma4_text": Family(),
    "gemma4_unified_text": Family(),
    "glm": Family(),
    "glm4": Family(),
    "glm4_moe": Family(),
    "glm4_moe_lite": Family(),
    "gpt_neox": Family(),
    "gpt_oss": Family(),
    "granite": Family(),
    "granitemoe": Family(),
    "granitemoehybrid": Family(recurrence=hybrids.GRANITE_MAMBA, may_lack_positions=True),
    "lfm2": Family(recurrence=hybrids.SHORT_CONVOLUTION),
    "lfm2_moe": Family(recurrence=hybrids.SHORT_CONVOLUTION),
    "llama": Family(),
    "llama4_text": Family(),
    "minimax_m2": Family(),
    "ministral": Family(),
    "ministral3": Family(slides_without_layer_types=True),
    "mistral": Family(slides_without_layer_types=True),
    "mixtral": Family(slides_without_layer_types=True),
    "mpt": Family(alibi=True),
    "nemotron_h": Family(recurrence=hybrids.NEMOTRON_MAMBA, may_lack_positions=True),
    "olmo2": Family(),
    "olmo3": Family(),
    "phi3": Family(slides_without_layer_types=True),
    "qwen2": Family(),
    "qwen2_5_vl_text": Family(),
    "qwen2_moe": Family(),
    "qwen3": Family(),
    "qwen3_5_moe_text": Family(recurrence=hybrids.GATED_DELTA_NET),
    "qwen3_5_text": Family(recurrence=hybrids.GATED_DELTA_NET),
    "qwen3_moe": Family(slides_without_layer_types=True),
    "qwen3_next": Family(recurrence=hybrids.GATED_DELTA_NET),
    "qwen3_vl_moe_text": Family(),
    "qwen3_vl_text": Family(),
    "seed_oss": Family(),
    "smollm3": Family(),
}
# Vision-language models that hand a text to their decoder unchanged.
WRAPPERS = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "llama4",
    "mistral3",
    "qwen2_5_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
)
_UNLISTED = Family(slides_without_layer_types=True)
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_MAY_DIFFER_BY_LAYER = {"head_dim", "num_key_value_heads"}
_STATE_SPACE_KEYS = ("state_size", "mamba_d_state", "ssm_state_size")
_NEVER_ATTEND = ("rwkv", "xlstm")
_OWN_POSITIONS = {"bloom": "ALiBi", "codegen": "rotation", "gptj": "rotation", "roformer": "rotation"}


def check_supported(hf_config: Any, config: Config) -> None:
    """Refuse, by name, a model that the patch cannot serve. Needs no weights."""
    name, text = hf_config.model_type, hf_config.get_text_config(decoder=True)
    if reason := _obstacle(hf_config, text):
        raise refusal(hf_config, reason)
    if is_latent(text) and config.type != "reread":
        raise UnsupportedModelError(
            f"'{name}' uses latent attention, whose keys and values type {config.type} would store uncompressed for "
            "the whole text. Set type to reread, which holds them only for its span."
        )
    if not is_listed(hf_config) and not config.allow_unlisted:
        raise UnsupportedModelError(
            f"'{name}' is not one of the tested families, which docs/models.md lists. To try it, set "
            "allow_unlisted: true. The patch is then checked against the model's unpatched output."
        )
    if config.compile_decoding and not set(layer_kinds(text)) <= _ATTENTION_LAYERS:
        raise ConfigError(f"'{name}' has recurrent layers, which cannot be compiled. Set compile_decoding to false.")


def refusal(hf_config: Any, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"'{hf_config.model_type}' cannot be patched: {reason}. "
        "Use a family that docs/models.md lists, such as llama or qwen3."
    )


def is_listed(hf_config: Any) -> bool:
    own = hf_config.get_text_config(decoder=True) if hf_config.model_type in WRAPPERS else hf_config
    return own.model_type in FAMILIES


def is_latent(hf_config: Any) -> bool:
    """Whether its cache holds one short vector a token, from which every head's key and value are made."""
    return bool(getattr(hf_config, "kv_lora_rank", None))


def layer_kinds(hf_config: Any) -> list[str]:
    return _layer_types(hf_config) or ["full_attention"] * hf_config.num_hidden_layers


def attending_layers(hf_config: Any) -> list[int]:
    return [number for number, kind in enumerate(layer_kinds(hf_config)) if kind in _ATTENTION_LAYERS]


def retrieving_layers(hf_config: Any) -> list[int]:
    """Where every attention layer slides, all retrieve, and their window is taken as the trained one."""
    windows, attending = sliding_windows(hf_config), attending_layers(hf_config)
    return [number for number in attending if windows[number] is None] or attending


def trained_window(hf_config: Any) -> int:
    return getattr(hf_config, "max_position_embeddings", None) or hf_config.max_seq_len


def sliding_windows(hf_config: Any) -> list[int | None]:
    """Each layer's own window. Some families put it only in the mask, so it is read from the config."""
    window = getattr(hf_config, "sliding_window", None) or None
    if family_of(hf_config).slides_without_layer_types and (is_listed(hf_config) or not _layer_types(hf_config)):
        return [window] * hf_config.num_hidden_layers
    windows = {"sliding_attention": window, "chunked_attention": getattr(hf_config, "attention_chunk_size", None)}
    return [windows.get(kind) for kind in layer_kinds(hf_config)]


def alibi_slopes(hf_config: Any) -> Tensor | None:
    """The slopes of Press et al. (2022), one for each head, if the model uses them."""
    if not uses_alibi(hf_config):
        return None
    heads = hf_config.num_attention_heads
    rounded_up = 2 ** math.ceil(math.log2(heads))
    slopes = 2.0 ** (-8 / rounded_up * torch.arange(1, rounded_up + 1, dtype=torch.float32, device="cpu"))
    return slopes if rounded_up == heads else torch.cat([slopes[1::2], slopes[::2]])[:heads]


def _obstacle(hf_config: Any, text: Any) -> str | None:
    if hf_config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    if hf_config.model_type.endswith("_assistant"):
        return "it only drafts tokens for another model, from that model's keys and values"
    if not hasattr(text, "num_hidden_layers"):
        return "it is not one stack of decoder layers"
    if differing := (text.per_layer_attributes or set()) - _MAY_DIFFER_BY_LAYER:
        return f"its layers differ in {', '.join(sorted(differing))}"
    family, kinds = family_of(text), set(_layer_types(text) or ())
    if text.model_type in _NEVER_ATTEND or kinds and kinds <= {*hybrids.RECURRENT_LAYERS, *hybrids.MLP_LAYERS}:
        return "it is a state-space or recurrent model, with no attention layer to retrieve with"
    if kinds == {"chunked_attention"}:
        return "none of its layers attends beyond its own chunk"
    if not family.recurrence and (others := kinds - _ATTENTION_LAYERS):
        named = ", ".join(sorted(others))
        if all(kind.endswith("_attention") and kind not in hybrids.RECURRENT_LAYERS for kind in others):
            return f"its attention is of the kind {named}, which the patch does not have"
        return f"it is a hybrid with layers of the kind {named}, whose state the patch cannot carry"
    if not family.recurrence and any(hasattr(text, key) for key in _STATE_SPACE_KEYS):
        return "it is a state-space or hybrid model, whose state the patch cannot carry"
    if getattr(text, "use_bidirectional_attention", None) not in (None, False, "vision"):
        return "its attention is not causal"
    if getattr(text, "cross_attention_layers", None):
        return "some of its layers attend to images"
    if own := _OWN_POSITIONS.get(text.model_type):
        return f"its {own} is built into attention code of its own, which has no hook"
    if not getattr(text, "rope_parameters", None) and not uses_alibi(text) and not family.may_lack_positions:
        return "it has learned positions, or positions of a kind that cannot be moved"
    return None


def uses_alibi(hf_config: Any) -> bool:
    # The loader opens Baichuan-13B as a Llama, and marks its config.
    return family_of(hf_config).alibi or (hf_config.model_type == "llama" and getattr(hf_config, "alibi", False))


def family_of(hf_config: Any) -> Family:
    return FAMILIES.get(hf_config.model_type, _UNLISTED)


def _layer_types(hf_config: Any) -> list[str] | None:
    return getattr(hf_config, "layer_types", None)
