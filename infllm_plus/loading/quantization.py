"""Quantised weights: made while loading, by `int8/` or bitsandbytes, or read by transformers' AWQ and GPTQ loaders."""

import warnings
from importlib.util import find_spec
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from infllm_plus.config import Config
from infllm_plus.errors import ConfigError, MissingDependencyError, UnsupportedModelError
from infllm_plus.int8.choice import choose_kernel
from infllm_plus.loading.checkpoint import Checkpoint, open_checkpoint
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


def has_int8_kernel(config: Config) -> bool:
    """Whether the model goes on a CPU that a kernel of `int8/` suits."""
    return choose_devices(config)[0].type == "cpu" and choose_kernel().kernel is not None


def can_use_int8(config: Config) -> bool:
    """Whether `quantization: 8bit` would be the fast path, and at odds with neither the settings nor the checkpoint."""
    checkpoint = open_checkpoint(config)
    if _stored_method(checkpoint) or checkpoint.runs_remote_code or _int8_obstacle(checkpoint, config):
        return False
    return has_int8_kernel(config)


def _int8_options(checkpoint: Checkpoint, config: Config) -> dict[str, Any]:
    if obstacle := _int8_obstacle(checkpoint, config):
        raise ConfigError(f"`quantization: 8bit` on a CPU {obstacle}, or remove the `quantization` setting.")
    if (choice := choose_kernel()).kernel is None:
        warnings.warn(f"The weights stay in floating point, since torch has {choice}.", stacklevel=6)
        return {}
    # With no card, `device_map: auto` could only offload to the disk, and the kernels keep their weights in memory.
    return {"quantization_config": Int8Config(), "device_map": "cpu"}


def _int8_obstacle(checkpoint: Checkpoint, config: Config) -> str | None:
    if config.tensor_parallel > 1:
        return "cannot be split by `tensor_parallel`. Use one process"
    if config.compile_decoding:
        return "cannot be compiled. Leave `compile_decoding` out"
    if find_file(checkpoint.path, "adapter_config.json", checkpoint.revision):
        return f"cannot load the adapter in {checkpoint.path}. Merge it first, with PEFT's merge_and_unload()"
    return None


def keep_stored_layout(model: torch.nn.Module) -> None:
    """On a CPU with bfloat16, bitsandbytes 0.50 repacks 4-bit weights as they first run, and then saves them wrong."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def _stored_method(checkpoint: Checkpoint) -> str | None:
    stored = getattr(checkpoint.hf_config, "quantization_config", None)
    # Only early bitsandbytes checkpoints name no method.
    return stored.get("quant_method", "bitsandbytes") if stored else None
