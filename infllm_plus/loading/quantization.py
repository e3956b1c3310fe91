"""Quantised weights: made while loading by bitsandbytes, or read by transformers' AWQ and GPTQ loaders."""

from importlib.util import find_spec
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from infllm_plus.config import Config
from infllm_plus.errors import ConfigError, MissingDependencyError, UnsupportedModelError
from infllm_plus.loading.checkpoint import Checkpoint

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


def keep_stored_layout(model: torch.nn.Module) -> None:
    """On a CPU with bfloat16, bitsandbytes 0.50 repacks 4-bit weights as they first run, and then saves them wrong."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def _stored_method(checkpoint: Checkpoint) -> str | None:
    stored = getattr(checkpoint.hf_config, "quantization_config", None)
    # Only early bitsandbytes checkpoints name no method.
    return stored.get("quant_method", "bitsandbytes") if stored else None
