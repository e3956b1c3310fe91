"""What a CUDA card can do."""

import torch

MOST_SPLITS = 32  # Of a step's keys among a kernel's programs. It stands here since the planner cannot import Triton.


def is_ampere_or_later(device: torch.device) -> bool:
    """What bfloat16, Triton, flash attention and the int8 product ask for."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
