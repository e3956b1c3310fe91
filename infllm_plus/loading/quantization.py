"""Quantised weights: made while loading, by `int8/` or bitsandbytes, or read by transformers' AWQ and GPTQ loaders."""

import warnings
from importlib.util import find_spec
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from infllm_plus.config import Config
from infllm_plus.errors import ConfigError, MissingDependencyError, UnsupportedModelError
from infllm_plus.int8.choice import choose_kernel
from infllm_plus.loading.checkpoint import Checkpoint
from infllm_plus.loading.files import find_file
from infllm_plus.loading.int8 import Int8Config
from infllm_plus.loading.placement import choose_devices

_LOADER_PACKAGES = {"bitsandbytes": ["bitsandbytes"], "awq": ["gptqmodel"], "gptq": ["gptqmodel", "optimum"]}


def quantization_options(checkpoint: Checkpoint, config: Config, dtype: torch.dtype) -> dict[str, Any]:
    """Keywords for `from_pretrained`. Raises if the weights cannot be had in the form that is asked for."""
    stored = _stored_method(checkpoint)
    method = stored or ("bitsandbytes" if config.quantization else None)
    if method is None:
        return {}
    if stored and config.quantization:
        raise ConfigError(f"{checkpoint.path} is already quantised with {stored}. Remove the `quantization` setting.")
    if stored and checkpoint.layout and checkpoint.layout.converts_weights:
        raise UnsupportedModelError(
            f"{checkpoint.path} holds {stored} weights in a remote-code layout, which cannot be split for the native "
            "class. Load the unquantised checkpoint with `quantization: 4bit`."
        )
    if config.quantization == "8bit" and choose_devices(config)[0].type == "cpu":
        return _int8_options(checkpoint, config)
    if method == "bitsandbytes" and config.tensor_parallel > 1:
        raise ConfigError("bitsandbytes weights cannot be split by `tensor_parallel`. Use `device_map: auto` instead.")
    if missing := [package for package in _LOADER_PACKAGES.get(method, []) if find_spec(package) is None]:
        raise MissingDependencyError(f"Loading {method} weights needs: pip install {' '.join(missing)}")
    if stored:
        return {}
    if config.quantization == "8bit":
        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    four_bit = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return {"quantization_config": four_bit}


def uses_int8(config: Config) -> bool:
    """Whether these settings lead to the kernels of `int8/`."""
    is_asked = config.quantization == "8bit" and choose_devices(config)[0].type == "cpu"
    return is_asked and choose_kernel().kernel is not None


def _int8_options(checkpoint: Checkpoint, config: Config) -> dict[str, Any]:
    if config.tensor_parallel > 1:
        raise ConfigError("`quantization: 8bit` cannot be split by `tensor_parallel`. Remove one of them.")
    if find_file(checkpoint.path, "adapter_config.json", checkpoint.revision):
        raise UnsupportedModelError(
            f"{checkpoint.path} holds an adapter, which `quantization: 8bit` cannot load on a CPU. Merge it into the "
            "weights with PEFT's merge_and_unload(), or remove the `quantization` setting."
        )
    if (choice := choose_kernel()).kernel is None:
        warnings.warn(f"The weights are not quantised, since torch has {choice}.", stacklevel=6)
        return {}
    # With no card, `device_map: auto` could only offload to the disk, and the kernels keep their weights in memory.
    return {"quantization_config": Int8Config(), "device_map": "cpu"}


def keep_stored_layout(model: torch.nn.Module) -> None:
    """On a CPU with bfloat16, bitsandbytes 0.50 repacks 4-bit weights as they first run, and then saves them wrong."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def _stored_method(checkpoint: Checkpoint) -> str | None:
    stored = getattr(checkpoint.hf_config, "quantization_config", None)
    # Only early bitsandbytes checkpoints name no method.
    return stored.get("quant_method", "bitsandbytes") if stored else None
