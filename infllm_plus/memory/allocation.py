"""Allocating memory, and accounting for it. On a CPU the tiers are separate tensors, counted as on a GPU."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_SMALLEST_MAPPING = 1 << 17


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device, pinned: bool = False) -> Tensor:
    """Uninitialised memory that stays writable if the caller later leaves inference mode."""
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device=device, pin_memory=pinned)


def allocate_lasting(shape: Sequence[int], dtype: torch.dtype, device: torch.device, pinned: bool = False) -> Tensor:
    """For slabs. On the heap, among a chunk's short-lived tensors, they would strand half as much again."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or pinned or size < _SMALLEST_MAPPING:
        return allocate(shape, dtype, device, pinned)
    try:
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # Private, so that a forked process cannot write to it.
    except OSError as error:
        raise MemoryError(f"The system refused {size} bytes: {error}") from error
    with torch.inference_mode(False):
        return torch.frombuffer(pages, dtype=dtype).view(*shape)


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
