"""Starting a kernel, and the tile sizes that a card has room for."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton

SMALLEST_TILE = 16  # What the matrix units take.


class Card(NamedTuple):
    processors: int
    shared_bytes: int  # The most that one program may use.


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *arguments: Any, **constants: Any) -> None:
    """Triton starts a kernel on the current card, wherever its tensors are."""
    if first.is_cuda and first.device.index != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            kernel[grid](first, *arguments, **constants)
    else:
        kernel[grid](first, *arguments, **constants)


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(processors=4, shared_bytes=1 << 16)  # Triton's interpreter.
    limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Card(limits["multiprocessor_count"], limits["max_shared_mem"])


@cache
def attention_tiling(card: Card, has_few_rows: bool, head_dim: int, itemsize: int) -> Tiling:
    """Shared memory holds a tile of queries, and one of keys and one of values for each stage of the pipeline."""
    if itemsize > 2:
        return Tiling(SMALLEST_TILE if has_few_rows or head_dim > 128 else 32, SMALLEST_TILE, 4, 1)
    rows = SMALLEST_TILE if has_few_rows else 128 if head_dim <= 128 else 64
    for columns, stages in ((64, 3), (64, 2), (32, 2)):
        if (rows + 2 * columns * stages) * padded(head_dim) * itemsize <= card.shared_bytes:
            return Tiling(rows, columns, 4 if has_few_rows or head_dim <= 64 else 8, stages)
    return Tiling(rows, SMALLEST_TILE, 4, 1)


def padded(size: int) -> int:
    return max(SMALLEST_TILE, 1 << (size - 1).bit_length())


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def in_rows(states: torch.Tensor) -> torch.Tensor:
    """The kernels take any strides but the last."""
    return states if states.stride(-1) == 1 else states.contiguous()
