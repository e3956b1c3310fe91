"""A 4-bit copy of one layer's evicted keys, which a vote scans in place of the host store."""

from collections.abc import Iterator
from copy import copy
from itertools import chain

import torch
from torch import Tensor

from infllm_plus.config import Sizes
from infllm_plus.memory.allocation import Held
from infllm_plus.memory.ledger import Ledger
from infllm_plus.memory.slabs import Slabs
from infllm_plus.ops.backends import Backend
from infllm_plus.ops.reference import numbers_in_a_tile

# Block products that a vote holds at once. A GPU takes all heads together while they fit.
MOST_LOGITS_AT_ONCE = 1 << 23


def blocks_in_a_tile(width: int, block_size: int, on_cpu: bool) -> int:
    """`width` is the number of queries, or of features if that is more."""
    return max(1, numbers_in_a_tile(on_cpu) // (width * block_size))


def voters_at_once(blocks: int, group: int) -> int:
    """`group` is the number of heads that share a KV head."""
    return max(1, MOST_LOGITS_AT_ONCE // (blocks * group))


class TokenIndex:
    def __init__(self, ledger: Ledger) -> None:
        self._codes = Slabs(ledger, is_index=True)
        self._ranges = Slabs(ledger, is_index=True)

    @property
    def blocks(self) -> int:
        return len(self._codes)

    def voters_at_once(self, heads: int, sizes: Sizes) -> int:
        return voters_at_once(self.blocks + sizes.blocks_in_view, heads // self._codes.like.shape[0])

    def extend(self, keys: Tensor, backend: Backend) -> None:
        """Add blocks of keys, [blocks, KV heads, block size, features]."""
        codes, ranges = backend.quantize(keys)
        self._codes.extend(codes)
        self._ranges.extend(ranges)

    def block_products(self, queries: Tensor, more_keys: Tensor, backend: Backend) -> Iterator[Tensor]:
        """For some KV heads at a time, the largest product in each block: [blocks, their query heads, queries].

        The blocks of `more_keys` are scanned after the index, and are not kept.
        """
        (kv_heads, block_size, _), (heads, count, features) = self._codes.like.shape, queries.shape
        grouped, device = queries.reshape(kv_heads, -1, features), queries.device
        total = self.blocks + len(more_keys)
        together = kv_heads if not queries.is_cpu and total * heads * count <= MOST_LOGITS_AT_ONCE else 1
        blocks = blocks_in_a_tile(max(grouped.shape[1:]), block_size, queries.is_cpu)
        more = [backend.quantize(keys) for keys in more_keys.split(blocks) if len(keys)]
        for own in (slice(first, first + together) for first in range(0, kv_heads, together)):
            own_queries = grouped[own].contiguous()
            products = (
                backend.scan(own_queries, codes[:, own].to(device), ranges[:, own].to(device))
                for codes, ranges in chain(self._tiles(blocks), more)
            )
            yield torch.cat(list(products)).view(total, -1, count)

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
