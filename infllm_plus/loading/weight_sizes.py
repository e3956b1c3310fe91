"""What a checkpoint's weights will take on each device, from a model that is built without them."""

import re
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig

from infllm_plus.config import Config
from infllm_plus.errors import MissingDependencyError
from infllm_plus.int8.layers import suits, tied_modules
from infllm_plus.int8.linear import packed_bytes
from infllm_plus.int8.samples import evenly_spaced
from infllm_plus.loading.quantization import has_int8_kernel
from infllm_plus.loading.weights import native_class
from infllm_plus.models.attention_hook import layer_modules
from infllm_plus.models.decoder import decoder_of
from infllm_plus.plan.shape import Share


class Packing(NamedTuple):
    """`bits` for each weight include its part of the scales. None stands for a format that we do not know."""

    bits: float | None
    linears: bool = True
    experts: bool = True
    skipped: Sequence[str] = ()


def packing_of(hf_config: PreTrainedConfig, config: Config) -> Packing | None:
    stored: Any = getattr(hf_config, "quantization_config", None) or {}
    stored = stored if isinstance(stored, dict) else stored.to_dict()
    if not stored and not config.quantization:
        return None
    method = stored.get("quant_method", "bitsandbytes")
    skipped = stored.get("modules_to_not_convert") or stored.get("llm_int8_skip_modules") or ()
    if method == "bitsandbytes":
        scale_bits = 8 if stored.get("bnb_4bit_use_double_quant") else 32
        in_8_bits = config.quantization == "8bit" or stored.get("load_in_8bit")
        return Packing(8 if in_8_bits else 4 + scale_bits / 64, experts=False, skipped=skipped)
    if method in ("awq", "gptq"):
        bits, group = stored.get("bits", 4), stored.get("group_size") or 128
        return Packing(bits + ((16 + bits) / group if group > 0 else 0), skipped=skipped)
    if method == "mxfp4":
        return Packing(4 + 8 / 32, linears=False)
    return Packing(8 if method == "fp8" else None, skipped=skipped)


def planned_shares(
    hf_config: PreTrainedConfig, config: Config, dtype: torch.dtype, devices: Sequence[torch.device]
) -> tuple[Share, ...]:
    """The layers lie in equal runs on `devices`, with the embeddings on the first and the head on the last."""
    try:
        with torch.device("meta"):
            model = native_class(hf_config)(deepcopy(hf_config))
    except ImportError as error:
        raise MissingDependencyError(f"'{hf_config.model_type}' needs another package: {error}") from error
    names = {module: name for name, module in model.named_modules()}
    layers = [names[module].rpartition(".")[0] + "." for module in layer_modules(decoder_of(model))]
    owners = [number * len(devices) // len(layers) for number in range(len(layers))]
    packing, weights = packing_of(hf_config, config), Counter[int]()
    if config.quantization == "8bit" and devices[0].type == "cpu":
        packing, weights[0] = None, _int8_change(model, dtype) if has_int8_kernel(config) else 0
    for name, weight in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        layer = next((number for number, prefix in enumerate(layers) if name.startswith(prefix)), None)
        is_head, bits = module is model.get_output_embeddings(), 8.0 * dtype.itemsize
        if packing and packing.bits and layer is not None and _is_packed(name, module, weight, packing):
            bits = packing.bits
        ranks = config.tensor_parallel if weight.ndim > 1 and _is_split(name, model) else 1
        weights[owners[-1 if is_head else layer or 0]] += int(weight.numel() * bits / 8 / ranks)
    return tuple(
        Share(devices[owner], weights[owner], tuple(layer for layer, own in enumerate(owners) if own == owner))
        for owner in dict.fromkeys(owners)
    )


def _int8_change(model: Any, dtype: torch.dtype) -> int:
    """The bytes that 8 bits on a CPU add, which are negative unless the model is mostly a tied head."""
    change, tied = 0, tied_modules(model)
    for name, layer in model.named_modules():
        if suits(name, layer):
            dropped = 0 if name in tied else layer.weight.numel() - evenly_spaced(layer.weight).numel()
            change += packed_bytes(layer) - dropped * dtype.itemsize
    return change


def _is_split(name: str, model: Any) -> bool:
    """Whether tensor parallelism splits it. transformers decides that, and in some releases leaves experts whole."""
    pattern, styles = re.sub(r"\.\d+\.", ".*.", name), model.tp_plan or {}
    style = styles.get(pattern) or styles.get(pattern.rpartition(".")[0], "")
    return "colwise" in style or "rowwise" in style


def _is_packed(name: str, module: nn.Module, weight: nn.Parameter, packing: Packing) -> bool:
    if any(f".{part}." in f".{name}" for part in packing.skipped):
        return False
    if weight.ndim == 3:
        return packing.experts
    return packing.linears and weight.ndim == 2 and isinstance(module, nn.Linear)
