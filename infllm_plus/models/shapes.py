"""A model's `Shape`: measured on a loaded model, or worked out on one that has no weights."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from infllm_plus.int8.linear import Int8Linear, packed_bytes
from infllm_plus.methods.layer import HeadShape
from infllm_plus.models import families
from infllm_plus.models.decoder import decoder_of
from infllm_plus.models.parallel import count_ranks
from infllm_plus.models.placement import layer_devices
from infllm_plus.plan.shape import Shape, Share


def loaded_shape(model: PreTrainedModel) -> Shape:
    decoder, weights = decoder_of(model), Counter[torch.device]()
    for tensor in (*model.parameters(), *model.buffers()):
        weights[tensor.device] += _held_bytes(tensor)
    weights[torch.device("cpu")] += sum(packed_bytes(part) for part in model.modules() if isinstance(part, Int8Linear))
    devices = layer_devices(decoder)
    shares = tuple(
        Share(device, weights[device], tuple(layer for layer, own in enumerate(devices) if own == device))
        for device in dict.fromkeys(devices)
    )
    dtype, ranks = decoder.get_input_embeddings().weight.dtype, count_ranks(model)
    return describe_shape(decoder.config, dtype, shares, ranks, getattr(model, "is_quantized", False))


def describe_shape(hf_config: Any, dtype: torch.dtype, shares: tuple[Share, ...], ranks: int, packed: bool) -> Shape:
    hidden, heads = hf_config.hidden_size, hf_config.num_attention_heads
    widths = getattr(hf_config, "intermediate_size", None) or 4 * hidden
    mlp = (widths if isinstance(widths, int) else max(widths)) // ranks  # Gemma 3n names one for each layer.
    mlp_states, routed = 3 * mlp, 0  # The gate, the value and their product.
    implementation = getattr(hf_config, "_experts_implementation", None)
    if experts := getattr(hf_config, "num_experts_per_tok", None) or getattr(hf_config, "top_k_experts", None):
        # Not divided by the ranks: transformers may keep every expert whole on each of them.
        expert = getattr(hf_config, "moe_intermediate_size", None) or hf_config.intermediate_size
        mlp_states = experts * (4 * expert + 2 * hidden)  # Each expert gets its own copy of the token.
        routed = 0 if implementation == "eager" else experts * 3 * hidden * expert * dtype.itemsize
    sliding = next((number for number, window in enumerate(families.sliding_windows(hf_config)) if window), None)
    fuses = not getattr(hf_config, "attn_logit_softcapping", None) and not families.uses_alibi(hf_config)
    return Shape(
        hidden=hidden,
        heads=heads // ranks,
        kv_heads=kv_heads(hf_config) // ranks,
        head_dim=head_dim(hf_config),
        mlp_states=mlp_states,
        vocabulary=hf_config.vocab_size,
        dtype=dtype,
        fuses_attention=fuses,
        unpacked_weight=hidden * mlp * dtype.itemsize if packed else 0,
        shares=shares,
        ranks=ranks,
        routed_weights=routed,
        always_copies_experts=implementation == "batched_mm",
        sliding_heads=HeadShape(
            heads // ranks, kv_heads(hf_config, sliding) // ranks, head_dim(hf_config, sliding), dtype
        ),
        is_latent=families.is_latent(hf_config),
    )


def kv_heads(hf_config: Any, layer: int | None = None) -> int:
    """The KV heads of `layer`, or of the layers that retrieve. In Gemma 4 the sliding ones differ from those."""
    grouped = (
        getattr(_config_of(hf_config, layer), "num_key_value_heads", None) if _sizes_its_heads(hf_config) else None
    )
    return grouped or hf_config.num_attention_heads


def head_dim(hf_config: Any, layer: int | None = None) -> int:
    """The features of a query, key or value, as the attention hook hands it on."""
    if families.is_latent(hf_config):  # Its `head_dim` counts only the features that rotate.
        return max(hf_config.qk_nope_head_dim + hf_config.qk_rope_head_dim, hf_config.v_head_dim)
    named = getattr(_config_of(hf_config, layer), "head_dim", None) if _sizes_its_heads(hf_config) else None
    return named or hf_config.hidden_size // hf_config.num_attention_heads


def _config_of(hf_config: Any, layer: int | None) -> Any:
    return hf_config.per_layer_config[families.retrieving_layers(hf_config)[0] if layer is None else layer]


def _sizes_its_heads(hf_config: Any) -> bool:
    """False for MPT and GPT-NeoX, which cut the hidden state evenly among the heads, whatever their config says."""
    return hf_config.model_type not in ("mpt", "gpt_neox")


def _held_bytes(tensor: Tensor | nn.Parameter) -> int:
    scales = getattr(getattr(tensor, "quant_state", None), "absmax", None)  # bitsandbytes keeps them on the side.
    local = getattr(tensor, "_local_tensor", tensor)  # One rank's part.
    return local.nbytes + (0 if scales is None else scales.nbytes)
