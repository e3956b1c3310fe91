"""What a device can do."""

import torch

# A step's keys may be split among a kernel's programs. The limits stand here since the planner cannot import Triton.
MOST_SPLITS = 32
MOST_SPLIT_PROGRAMS = 256


def is_ampere_or_later(device: torch.device) -> bool:
    """What bfloat16, Triton, flash attention and the int8 product ask for."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def is_nvidia(device: torch.device) -> bool:
    """A torch that is built for ROCm calls AMD's cards "cuda" too."""
    return device.type == "cuda" and torch.version.hip is None


def cpu_has_bfloat16() -> bool:
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))


def cpu_has_int8() -> bool:
    return torch.cpu._is_vnni_supported()
