"""The device block cache: one pool of slots, filled from the host store on a miss."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from infllm_plus.config import Config
from infllm_plus.memory.allocation import Held, Tally, allocate
from infllm_plus.memory.slabs import Slabs
from infllm_plus.memory.slots import SlotTable
from infllm_plus.memory.transfers import Host, numbers_on
from infllm_plus.ops.encoding import decode


class BlockCache:
    """Caches the KV heads `heads` of a store whose blocks are [2, KV heads, block size, head_dim]."""

    def __init__(self, slots: int, config: Config, host: Host, heads: slice = slice(None)) -> None:
        self.table = SlotTable(slots, config.cache_strategy, config.score_decay)
        self._slot_count = slots
        self._host = host
        self._heads = heads
        self._pool: Tensor | None = None  # [2, KV heads, slots, block size, head_dim]

    def reserve(self, store: Slabs, device: torch.device) -> Tensor:
        if self._pool is None:
            block = store.like[:, self._heads]
            self._pool = allocate((*block.shape[:2], self._slot_count, *block.shape[2:]), block.dtype, device)
        return self._pool

    def load(self, store: Slabs, blocks: Sequence[int], device: torch.device, tally: Tally) -> tuple[Tensor, Tensor]:
        """Bring `blocks` to the device. Returns the pool, and the slot of each in it: [blocks]."""
        pool = self.reserve(store, device)
        slots, missing = self.table.place(blocks)
        if missing:
            entries = store.read(missing)
            entries = entries if self._heads == slice(None) else [entry[:, self._heads] for entry in entries]
            self._host.fetch(pool, [self.table.slot_of(block) for block in missing], entries)
        tally.misses += len(missing)
        tally.hits += len(blocks) - len(missing)
        return pool, numbers_on(device, slots)

    def fetch(self, store: Slabs, blocks: Sequence[int], like: Tensor, tally: Tally) -> Tensor:
        """The keys and values of `blocks`, end to end: [2, KV heads, tokens, head_dim], on the device of `like`."""
        pool, slots = self.load(store, blocks, like.device, tally)
        return decode(pool.index_select(2, slots), like.dtype).flatten(2, 3)

    def held(self) -> Iterator[Held]:
        if self._pool is not None:
            yield Held(self._pool, on_device=True)
