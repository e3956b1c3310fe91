"""A 4-bit copy of the evicted keys that one layer's retrieval heads read. A selection scans it, not the store."""

from collections.abc import Iterator, Mapping
from copy import copy
from itertools import chain

import torch
from torch import Tensor

from infllm_plus.index.heads import NULL_QUERIES, Head
from infllm_plus.memory.allocation import Held
from infllm_plus.memory.allocator import Allocator
from infllm_plus.memory.slabs import Slabs
from infllm_plus.ops.backends import Backend
from infllm_plus.ops.reference import numbers_in_a_tile

BIAS_BYTES = 4
_BUDGET_FOR_A_NUMBER = 96  # Bytes of device_memory.
BLOCKS_IN_A_SLAB = 8192  # At most. A scan launches a kernel for each slab and head, so a long text needs large ones.
# Codes [blocks, KV heads, block size, head_dim / 2], their ranges [..., 2], and each block's bias [blocks, heads].
Entries = tuple[Tensor, Tensor, Tensor]
_NAMES = ("codes", "ranges", "bias")


def blocks_in_a_tile(width: int, block_size: int, on_cpu: bool, device_memory: object = None) -> int:
    """The blocks to scan at once, when each key takes `width` numbers: one for each query, or else its own."""
    numbers = numbers_in_a_tile(on_cpu)
    if isinstance(device_memory, int):  # A small budget must not go to a large slab's scratch memory.
        numbers = min(numbers, device_memory // _BUDGET_FOR_A_NUMBER)
    return max(1, numbers // (width * block_size))


def as_blocks(keys: Tensor, size: int) -> Tensor:
    """From [KV heads, tokens, head_dim] to [blocks, KV heads, size, head_dim].

    A short last block repeats its last key, which changes no maximum.
    """
    if missing := -keys.shape[1] % size:
        keys = torch.cat([keys, keys[:, -1:].repeat(1, missing, 1)], 1)
    return keys.unflatten(1, (keys.shape[1] // size, size)).transpose(0, 1)


class KeyIndex:
    def __init__(self, kv_head_of: Mapping[Head, int], allocator: Allocator, device_memory: object) -> None:
        self._device_memory = device_memory
        self._heads = list(kv_head_of)
        self._kv_heads = sorted(set(kv_head_of.values()))
        self._places = [self._kv_heads.index(kv_head) for kv_head in kv_head_of.values()]
        self._parts = [Slabs(allocator, is_index=True, most=BLOCKS_IN_A_SLAB) for _ in range(3)]  # As in `Entries`.

    def __len__(self) -> int:
        return len(self._parts[0])

    def extend(self, keys: Tensor, backend: Backend) -> None:
        """Add blocks of unrotated keys, [blocks, all KV heads, block size, head_dim]."""
        for entries in self.encode(keys, backend):
            for part, new in zip(self._parts, entries, strict=True):
                part.extend(new)

    def encode(self, keys: Tensor, backend: Backend) -> Iterator[Entries]:
        blocks = blocks_in_a_tile(max(NULL_QUERIES, keys.shape[3]), keys.shape[2], keys.is_cpu)
        for tile in keys.split(blocks) if len(keys) else ():
            codes, ranges = backend.quantize(torch.stack([tile.select(1, head) for head in self._kv_heads], 1))
            bias = ranges.new_zeros(len(tile), len(self._heads))
            for number, (head, place) in enumerate(zip(self._heads, self._places, strict=True)):
                if not head.is_word_head:
                    nulls = head.null_queries_like(keys)
                    logits = backend.scan(nulls, codes.narrow(1, place, 1), ranges.narrow(1, place, 1))
                    bias.narrow(1, number, 1).copy_(logits.mean(-1))
            yield codes, ranges, bias

    def logits(self, head: Head, queries: Tensor, more: list[Entries], backend: Backend) -> Tensor:
        """Each block's best logit less its bias, [blocks, queries], for `queries` [queries, head_dim].

        The blocks of `more` follow those of the index.
        """
        number, device, tiles, biases = self._heads.index(head), queries.device, [], []
        place, block_size = self._places[number], (self._parts[0].like if len(self) else more[0][0][0]).shape[1]
        blocks = blocks_in_a_tile(max(queries.shape), block_size, queries.is_cpu, self._device_memory)
        for codes, ranges, bias in chain(zip(*(part.pieces(blocks) for part in self._parts), strict=True), more):
            own_codes, own_ranges = (part.narrow(1, place, 1).to(device) for part in (codes, ranges))
            tiles.append(backend.scan(queries[None], own_codes, own_ranges)[:, 0])
            if not head.is_word_head:
                biases.append(bias.narrow(1, number, 1).to(device))
        logits = torch.cat(tiles)
        return logits.sub_(torch.cat(biases)) if biases else logits

    def truncate(self, blocks: int) -> None:
        for part in self._parts:
            part.truncate(blocks)

    def fork(self) -> "KeyIndex":
        twin = copy(self)
        twin._parts = [part.fork() for part in self._parts]
        return twin

    def export(self) -> dict[str, Tensor]:
        parts = zip(_NAMES, self._parts, strict=True)
        return {name: torch.cat([piece.cpu() for piece in part.pieces()]) for name, part in parts}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for name, part in zip(_NAMES, self._parts, strict=True):
            part.adopt(tensors[name])

    def held(self) -> Iterator[Held]:
        for part in self._parts:
            yield from part.held()
