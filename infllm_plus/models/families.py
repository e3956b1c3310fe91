"""The model families that are tested, and what a model's config says of its attention."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infllm_plus.config import Config
from infllm_plus.errors import UnsupportedModelError


class Family(NamedTuple):
    """Only what the probe cannot find out for itself."""

    alibi: bool = False
    slides_without_layer_types: bool = False  # `sliding_window` alone makes every layer slide.


FAMILIES = {
    "cohere": Family(),
    "cohere2": Family(),
    "gemma2": Family(),
    "gemma3_text": Family(),
    "glm": Family(),
    "glm4": Family(),
    "gpt_neox": Family(),
    "gpt_oss": Family(),
    "granite": Family(),
    "llama": Family(),
    "ministral": Family(),
    "ministral3": Family(slides_without_layer_types=True),
    "mistral": Family(slides_without_layer_types=True),
    "mixtral": Family(slides_without_layer_types=True),
    "mpt": Family(alibi=True),
    "olmo2": Family(),
    "phi3": Family(slides_without_layer_types=True),
    "qwen2": Family(),
    "qwen2_moe": Family(),
    "qwen3": Family(),
    "qwen3_moe": Family(slides_without_layer_types=True),
    "smollm3": Family(),
}
_UNLISTED = Family(slides_without_layer_types=True)
_MULTIMODAL = ("gemma3",)
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_STATE_SPACE_KEYS = ("state_size", "mamba_d_state", "ssm_state_size", "rescale_every")


def check_supported(hf_config: Any, config: Config) -> None:
    """Refuse, by name, a model that the patch cannot serve. Needs no weights."""
    name, text = hf_config.model_type, hf_config.get_text_config(decoder=True)
    if reason := _obstacle(hf_config, text):
        raise UnsupportedModelError(
            f"'{name}' cannot be patched: {reason}. Use a decoder-only model with rotary or ALiBi attention, "
            f"such as: {', '.join(FAMILIES)}."
        )
    if name not in FAMILIES and name not in _MULTIMODAL and not config.allow_unlisted:
        raise UnsupportedModelError(
            f"'{name}' is not a tested family ({', '.join(FAMILIES)}). To try it, set allow_unlisted: true. "
            "The patch is then checked against the model's unpatched output."
        )


def is_listed(hf_config: Any) -> bool:
    return hf_config.model_type in FAMILIES


def trained_window(hf_config: Any) -> int:
    return getattr(hf_config, "max_position_embeddings", None) or hf_config.max_seq_len


def sliding_windows(hf_config: Any) -> list[int | None]:
    """Each layer's own window. Some families put it only in the mask, so it is read from the config."""
    window = getattr(hf_config, "sliding_window", None) or None
    if _family(hf_config).slides_without_layer_types and (is_listed(hf_config) or not _layer_types(hf_config)):
        return [window] * hf_config.num_hidden_layers
    kinds = _layer_types(hf_config) or ["full_attention"] * hf_config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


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
    if others := set(_layer_types(text) or ()) - _ATTENTION_LAYERS:
        return f"it is a hybrid or state-space model, with layers of the kind {', '.join(sorted(others))}"
    if any(hasattr(text, key) for key in _STATE_SPACE_KEYS):
        return "it is a state-space or hybrid model"
    if getattr(text, "kv_lora_rank", None):
        return "it uses latent attention"
    if getattr(text, "use_bidirectional_attention", False):
        return "its attention is not causal"
    if not getattr(text, "rope_parameters", None) and not uses_alibi(text):
        return "it has learned positions, or positions of a kind that cannot be moved"
    return None


def uses_alibi(hf_config: Any) -> bool:
    # The loader opens Baichuan-13B as a Llama, and marks its config.
    return _family(hf_config).alibi or (hf_config.model_type == "llama" and getattr(hf_config, "alibi", False))


def _family(hf_config: Any) -> Family:
    return FAMILIES.get(hf_config.model_type, _UNLISTED)


def _layer_types(hf_config: Any) -> list[str] | None:
    return getattr(hf_config, "layer_types", None)
