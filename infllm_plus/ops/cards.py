"""What a CUDA card can do."""

import torch


def is_ampere_or_later(device: torch.device) -> bool:
    """What bfloat16, Triton, flash attention and the int8 product ask for."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
