"""Rename and split a remote-code checkpoint's weights into those of the native class."""

from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from infllm_plus.errors import UnsupportedModelError
from infllm_plus.loading.legacy.layouts import Layout


def native_weights(weights: Mapping[str, Tensor], layout: Layout, hf_config: PreTrainedConfig) -> dict[str, Tensor]:
    """Results are views where they can be, so that memory-mapped weights stay on disk until they are placed."""
    converted = {}
    for name, weight in weights.items():
        if name.endswith(".inv_freq"):  # The rotary table follows from the config.
            continue
        for old, new in layout.renames.items():
            name = name.replace(old, new)
        if f".{layout.packed_qkv}." in name:
            for part, rows in zip("qkv", _split_qkv(name, weight, layout, hf_config), strict=True):
                converted[name.replace(f".{layout.packed_qkv}.", f".{part}_proj.")] = rows
        elif name == "lm_head.weight" and layout.unit_head:
            converted[name] = torch.nn.functional.normalize(weight.float(), dim=1)
        else:
            converted[name] = weight
    return converted


def _split_qkv(name: str, packed: Tensor, layout: Layout, hf_config: PreTrainedConfig) -> list[Tensor]:
    kv_rows = hf_config.num_key_value_heads * hf_config.head_dim
    rows = [hf_config.num_attention_heads * hf_config.head_dim, kv_rows, kv_rows]
    if len(packed) != sum(rows):
        raise UnsupportedModelError(
            f"{name} has {len(packed)} rows, but the heads in config.json need {sum(rows)}. "
            "Use the config.json that belongs to these weights."
        )
    groups = hf_config.num_key_value_heads if layout.packed_by_kv_head else 1
    parts = packed.unflatten(0, (groups, -1)).split([count // groups for count in rows], dim=1)
    return [part.flatten(0, 1) for part in parts]
