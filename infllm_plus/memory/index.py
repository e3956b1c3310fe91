"""A 4-bit copy of one layer's evicted keys, which a vote scans in place of the host store."""

from collections.abc import Iterator
from copy import copy

import torch
from torch import Tensor

from infllm_plus.memory.allocation import Held
from infllm_plus.memory.ledger import Ledger
from infllm_plus.memory.slabs import Slabs
from infllm_plus.ops.backends import Backend
from infllm_plus.ops.lowbit import quantize

# Products in one tile of a scan.
_CPU_TILE = 1 << 19
_ACCELERATOR_TILE = 1 << 25


def blocks_in_a_tile(width: int, block_size: int, on_cpu: bool) -> int:
    """`width` is the number of queries, or of features if that is more."""
    return max(1, (_CPU_TILE if on_cpu else _ACCELERATOR_TILE) // (width * block_size))


class TokenIndex:
    def __init__(self, ledger: Ledger) -> None:
        self._codes = Slabs(ledger, is_index=True)
        self._ranges = Slabs(ledger, is_index=True)

    def extend(self, keys: Tensor) -> None:
        """Add blocks of keys, [blocks, KV heads, block size, features]."""
        codes, ranges = quantize(keys)
        self._codes.extend(codes)
        self._ranges.extend(ranges)

    def block_logits(self, queries: Tensor, backend: Backend) -> Iterator[Tensor]:
        """For each KV head, the largest product in each block: [blocks, the heads that share it, queries]."""
        kv_heads, block_size, _ = self._codes[0].shape
        count, features = queries.shape[1:]
        for head, grouped in enumerate(queries.reshape(kv_heads, -1, features)):
            blocks = blocks_in_a_tile(max(grouped.shape), block_size, queries.is_cpu)
            logits = (
                backend.scan(grouped, codes[:, head].to(queries.device), ranges[:, head].to(queries.device))
                for codes, ranges in self._tiles(blocks)
            )
            yield torch.cat(list(logits)).unflatten(1, (-1, count))

    def truncate(self, blocks: int) -> None:
        self._codes.truncate(blocks)
        self._ranges.truncate(blocks)

    def fork(self) -> "TokenIndex":
        twin = copy(self)
        twin._codes, twin._ranges = self._codes.fork(), self._ranges.fork()
        return twin

    def held(self) -> Iterator[Held]:
        yield from self._codes.held()
        yield from self._ranges.held()

    def _tiles(self, blocks: int) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self._codes.pieces(blocks), self._ranges.pieces(blocks), strict=True)
