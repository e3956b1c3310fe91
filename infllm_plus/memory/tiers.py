"""One layer's unrotated keys and its values: initial and recent tokens on the device, older blocks on the host."""

from collections.abc import Iterator, Mapping
from copy import copy

import torch
from torch import Tensor

from infllm_plus.config import Sizes
from infllm_plus.memory.allocation import Held
from infllm_plus.memory.allocator import Allocator
from infllm_plus.memory.buffer import TokenBuffer
from infllm_plus.memory.slabs import Slabs
from infllm_plus.ops.backends import Backend
from infllm_plus.ops.encoding import decode, stored_dtype, stored_feature_bytes


class Tiers:
    """`keys` and `values` hold every token until the first eviction, which moves the initial ones to `initial`.

    `values` has room for `lead` more tokens before the window. A layer writes the values of the initial tokens and the
    selected blocks there, so that all it attends to lies in one piece.
    """

    def __init__(self, sizes: Sizes, allocator: Allocator, kv_dtype: str | None, lead: int = 0) -> None:
        self._sizes = sizes
        self._kv_dtype = kv_dtype
        self._lead = lead
        self.keys = TokenBuffer(window_tokens(sizes))
        self.values = TokenBuffer(window_tokens(sizes) + lead)
        self.initial: Tensor | None = None  # [2, KV heads, n_init, head_dim]
        self.store = Slabs(allocator)  # Entries are encoded blocks of [2, KV heads, block size, head_dim].

    @property
    def dtype(self) -> torch.dtype:
        return self.keys.like.dtype

    @property
    def rounds(self) -> bool:
        """Whether a block changes when it is stored."""
        return self._kv_dtype is not None and stored_dtype(self._kv_dtype, self.dtype) != self.dtype

    def append(self, keys: Tensor, values: Tensor) -> None:
        self.keys.append(keys)
        self.values.append(values)

    @property
    def must_evict(self) -> bool:
        return self._sizes.evicted_blocks(self.keys.end) > len(self.store)

    def evict(self, backend: Backend, final_length: int) -> Tensor:
        """Move the blocks that are due to the host. Returns them as stored, [blocks, 2, KV heads, size, head_dim]."""
        entries = self.offload(backend, final_length)
        self.drop_stored()
        return entries

    def offload(self, backend: Backend, final_length: int) -> Tensor:
        """The first half of an eviction: the blocks are stored, and still lie in the window too.

        `final_length` is the number of tokens that the sequence is known to reach, for pinning ahead.
        """
        stored, due = len(self.store), self._sizes.evicted_blocks(self.keys.end)
        if self.initial is None:
            self.initial = self._between(0, self._sizes.n_init)
        first, stop = self._sizes.block_start(stored), self._sizes.block_start(due)
        parts = (part.view(first, stop).unflatten(1, (due - stored, -1)) for part in (self.keys, self.values))
        blocks = torch.stack([part.transpose(0, 1) for part in parts], 1)
        entries = backend.encode(blocks, stored_dtype(self._kv_dtype, blocks.dtype))
        self.store.extend(entries)
        self.store.pin_ahead(entries, self._sizes.evicted_blocks(final_length))
        return entries

    def drop_stored(self) -> None:
        self.keys.drop_before(self._window_start())
        self.values.drop_before(self._window_start() - self._lead)

    def keys_of(self, entries: Tensor) -> Tensor:
        """[blocks, KV heads, block size, head_dim], as a fetch would bring them."""
        return decode(entries[:, 0].to(self.keys.like.device), self.dtype)

    def crop(self, length: int) -> bool:
        """Go back to `length` tokens. Returns whether blocks came back into the window."""
        kept = self._sizes.evicted_blocks(length)
        if kept == len(self.store):
            self.keys.truncate(length)
            self.values.truncate(length)
            return False
        assert self.initial is not None
        reaching = -(-(length - self._sizes.n_init) // self._sizes.block_size)
        returning = range(kept, min(reaching, len(self.store)))
        parts = [decode(self.store[block].to(self.initial.device), self.dtype) for block in returning]
        parts.append(self._between(self.keys.start, self.keys.end))
        if kept == 0:
            parts, self.initial = [self.initial, *parts], None
        self.store.truncate(kept)
        self._refill(torch.cat(parts, 2)[:, :, : length - self._window_start()])
        return True

    def fork(self) -> "Tiers":
        twin = copy(self)
        twin.keys, twin.values, twin.store = self.keys.fork(), self.values.fork(), self.store.fork()
        return twin

    def export(self) -> dict[str, Tensor]:
        tensors = {"window": self._between(self.keys.start, self.keys.end)}
        if self.initial is not None:
            tensors["initial"] = self.initial
        return tensors | {f"blocks.{number}": piece for number, piece in enumerate(self.store.fork().pieces())}

    def load(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        for number in range(sum(name.startswith("blocks.") for name in tensors)):
            self.store.adopt(tensors[f"blocks.{number}"])
        if len(self.store):
            self.initial = tensors["initial"].to(device, copy=True)
        self._refill(tensors["window"].to(device))

    def held(self) -> Iterator[Held]:
        if self.initial is not None:
            yield Held(self.initial, on_device=True)
        for part in (self.keys, self.values, self.store):
            yield from part.held()

    def _between(self, first: int, stop: int) -> Tensor:
        return torch.stack([self.keys.view(first, stop), self.values.view(first, stop)])

    def _window_start(self) -> int:
        return self._sizes.block_start(len(self.store)) if len(self.store) else 0

    def _refill(self, window: Tensor) -> None:
        first = self._window_start()
        self.keys.refill(window[0], first)
        self.values.refill(window[1], first, start=max(0, first - self._lead))


def window_tokens(sizes: Sizes) -> int:
    """The most tokens that wait on the device to be evicted."""
    return sizes.n_init + sizes.n_local + sizes.block_size + sizes.exc_block_size


def block_bytes(sizes: Sizes, numbers_in_a_key: int, dtype: torch.dtype, kv_dtype: str | None) -> int:
    """One layer's block, as it is stored."""
    return 2 * numbers_in_a_key * stored_feature_bytes(sizes.block_size, stored_dtype(kv_dtype, dtype))
