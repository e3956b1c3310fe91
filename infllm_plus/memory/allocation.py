"""Allocating memory, and accounting for it. On a CPU the tiers are separate tensors, counted as on a GPU."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

_SMALLEST_MAPPING = 1 << 17
Pages = TypeVar("Pages", bound=mmap.mmap)


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device, pinned: bool = False) -> Tensor:
    """Uninitialised memory that stays writable if the caller later leaves inference mode.

    Where the system will pin no more, as under WSL, it is ordinary memory. Copies then wait, and are the same.
    """
    with torch.inference_mode(False):
        if pinned:
            with suppress(RuntimeError):
                return torch.empty(shape, dtype=dtype, device=device, pin_memory=True)
        return torch.empty(shape, dtype=dtype, device=device)


def allocate_lasting(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory for a slab. On the host it bypasses the heap, whose fragments would cost half as much again."""
    if device.type != "cpu" or math.prod(shape) * dtype.itemsize < _SMALLEST_MAPPING:
        return allocate(shape, dtype, device)
    return map_pages(shape, dtype, mmap.mmap)[1]


def map_pages(shape: Sequence[int], dtype: torch.dtype, kind: type[Pages]) -> tuple[Pages, Tensor]:
    """Memory straight from the system, and a tensor that keeps it alive."""
    size = math.prod(shape) * dtype.itemsize
    try:
        pages = kind(-1, size, access=mmap.ACCESS_COPY)  # Private, so that a forked process cannot write to it.
    except OSError as error:
        raise MemoryError(f"The system refused {size} bytes: {error}") from error
    with torch.inference_mode(False):
        return pages, torch.frombuffer(pages, dtype=dtype).view(*shape)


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
