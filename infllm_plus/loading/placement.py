"""Choose where the weights go, and in which dtype."""

import os

import torch
from transformers import PreTrainedConfig

from infllm_plus.config import Config
from infllm_plus.errors import ConfigError
from infllm_plus.ops.cards import cpu_has_bfloat16, is_ampere_or_later

_SPREADING_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def choose_device_map(config: Config) -> str:
    """`device_map` if set. Otherwise one card, which under torchrun is this process's own, or else the CPU."""
    if config.device_map is None:
        if not torch.cuda.is_available():
            return "cpu"
        return _existing_device(f"cuda:{os.environ.get('LOCAL_RANK', torch.cuda.current_device())}")
    return config.device_map if config.device_map in _SPREADING_STRATEGIES else _existing_device(config.device_map)


def may_offload(config: Config) -> bool:
    """Under these strategies accelerate sends the weights that do not fit to the host or the disk."""
    return config.device_map in _SPREADING_STRATEGIES


def choose_devices(config: Config) -> list[torch.device]:
    if may_offload(config):
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())] or [torch.device("cpu")]
    return [torch.device(choose_device_map(config))]


def choose_dtype(config: Config, hf_config: PreTrainedConfig) -> torch.dtype:
    """`dtype` if set. Otherwise one that the device has instructions for: emulation is several times slower."""
    if config.dtype is not None:
        return getattr(torch, config.dtype)
    devices = choose_devices(config)
    if hf_config.dtype == torch.float16 and devices[0].type != "cpu":
        return torch.float16  # bfloat16 would round three bits off each weight.
    return native_dtype(devices)


def native_dtype(devices: list[torch.device]) -> torch.dtype:
    if devices[0].type == "cpu":
        return torch.bfloat16 if cpu_has_bfloat16() else torch.float32
    if devices[0].type == "cuda":
        return torch.bfloat16 if all(map(is_ampere_or_later, devices)) else torch.float16
    return torch.float16


def _existing_device(name: str) -> str:
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ConfigError(
            f"device_map is {name!r}. Use a device, such as cuda:0, or one of {', '.join(_SPREADING_STRATEGIES)}."
        ) from error
    count = getattr(getattr(torch, device.type, None), "device_count", lambda: 0)()
    if (device.index or 0) >= count:
        raise ConfigError(
            f"The model is to go on {name}, but torch sees {count} {device.type} devices. "
            "Set device_map to one that exists; under torchrun, start one process for each card."
        )
    return name
