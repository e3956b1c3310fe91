"""What a CUDA card can do."""

import torch

# A step's keys may be split among a kernel's programs. The limits stand here since the planner cannot import Triton.
MOST_SPLITS = 32
MOST_SPLIT_PROGRAMS = 256


def is_ampere_or_later(device: torch.device) -> bool:
    """What bfloat16, Triton, flash attention and the int8 product ask for."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
