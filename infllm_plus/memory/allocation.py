"""Allocating memory, and accounting for it. On a CPU the tiers are separate tensors, counted as on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device, pinned: bool = False) -> Tensor:
    """Uninitialised memory that stays writable if the caller later leaves inference mode."""
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device=device, pin_memory=pinned)


def charged_bytes(size: int, pinned: bool) -> int:
    """torch rounds pinned memory up to a power of two."""
    return 1 << (size - 1).bit_length() if pinned else size


class Held(NamedTuple):
    """One allocation, for the statistics."""

    tensor: Tensor
    on_device: bool
    is_index: bool = False
    on_disk: bool = False


@dataclass
class Tally:
    """Blocks that a selection found in the device block cache, and blocks that had to be copied there."""

    hits: int = 0
    misses: int = 0
