"""An array with one entry for each evicted block, kept in a few large allocations that forks share."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from copy import copy
from functools import lru_cache

from torch import Tensor

from infllm_plus.memory.allocation import Held
from infllm_plus.memory.allocator import Allocator, Slab

_FEWEST_ENTRIES = 8
_MOST_ENTRIES = 256
_MOST_BYTES = 1 << 26


def slab_entries(earlier: int, entry_bytes: int, is_index: bool, most: int = _MOST_ENTRIES) -> int:
    """The length of the slab that follows `earlier` entries: about half as many, in bytes that fit a power of two."""
    unit = 1 if is_index else entry_bytes  # An index's arrays are scanned together, so their slabs must match.
    wanted = min(_MOST_BYTES, unit * min(most, max(_FEWEST_ENTRIES, earlier // 2)))
    return max(1, (1 << wanted.bit_length() - 1) // unit)


@lru_cache(maxsize=1024)  # A plan asks the same for every layer, and again for every chunk size that it tries.
def slabs_bytes(entries: int, entry_bytes: int, is_index: bool = False, most: int = _MOST_ENTRIES) -> int:
    """What `Slabs` allocates for that many entries."""
    room, total, last = 0, 0, slab_entries(entries, entry_bytes, is_index, most)
    while room < entries:
        length = slab_entries(room, entry_bytes, is_index, most)
        slabs = -(-(entries - room) // length) if length == last else 1
        room += slabs * length
        total += slabs * length * entry_bytes
    return total


class Slabs:
    """Entries are written once and never changed. The allocator says where each slab lives."""

    def __init__(self, allocator: Allocator, is_index: bool = False, most: int = _MOST_ENTRIES) -> None:
        self._allocator = allocator
        self._is_index = is_index
        self._most = most  # Entries in a slab.
        self._slabs: list[Slab] = []
        self._firsts: list[int] = []
        self._count = 0
        self._ahead: list[Slab] = []  # The next slabs, which are being pinned.
        self._room = 0  # Free entries in the last slab. Only the fork that allocated it may fill them.
        self._first_own = 0  # The slabs from this entry on were allocated by this fork.
        self._shared = 0  # Other forks may read this many entries, so those must not be overwritten.

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, entry: int) -> Tensor:
        return self.read([entry])[0]

    @property
    def like(self) -> Tensor:
        """An entry, for its shape and dtype only: the copy from the device may still be under way."""
        return self._slabs[0].tensor[0]

    def read(self, entries: Iterable[int]) -> list[Tensor]:
        self._settle()
        places = ((bisect_right(self._firsts, entry) - 1, entry) for entry in entries)
        return [self._slabs[slab].tensor[entry - self._firsts[slab]] for slab, entry in places]

    def pieces(self, most_entries: int | None = None, first: int = 0) -> Iterator[Tensor]:
        """The entries from `first` on, in order, as views."""
        self._settle()
        for slab, start, stop in zip(self._slabs, self._firsts, [*self._firsts[1:], self._count], strict=False):
            if stop > first:
                yield from slab.tensor[max(0, first - start) : stop - start].split(most_entries or len(slab.tensor))

    def extend(self, entries: Tensor) -> None:
        while len(entries):
            if not self._room:
                self._add_slab(entries)
            count, used = min(self._room, len(entries)), self._count - self._firsts[-1]
            target = self._slabs[-1].tensor[used : used + count]
            if self._is_index:
                target.copy_(entries[:count])
            else:
                self._allocator.host.offload(target, entries[:count])
            self._count += count
            self._room -= count
            entries = entries[count:]

    def pin_ahead(self, like: Tensor, expected: int) -> None:
        """Start to pin the slabs that will soon be needed, on the way to `expected` entries in all."""
        if not self._allocator.pins(like):
            return
        own, entry_bytes = self._count - self._first_own, like.nbytes // len(like)
        wanted = min(expected - self._first_own, own + min(own, _MOST_ENTRIES))
        room = own + self._room + sum(len(slab.tensor) for slab in self._ahead)
        while _FEWEST_ENTRIES <= room < wanted:
            length = slab_entries(room, entry_bytes, self._is_index, self._most)
            if not self._allocator.has_room(length * entry_bytes):
                return
            self._ahead.append(self._allocator.new_slab((length, *like.shape[1:]), like, self._is_index))
            room += length

    def adopt(self, entries: Tensor) -> None:
        """Take `entries` as a slab, without copying them."""
        self._slabs.append(self._allocator.borrowed(entries))
        self._firsts.append(self._count)
        self._count += len(entries)
        self._room, self._first_own = 0, self._count

    def truncate(self, count: int) -> None:
        if count >= self._count:
            return
        kept = bisect_right(self._firsts, count - 1)
        del self._slabs[kept:], self._firsts[kept:]
        self._count, self._ahead = count, []
        if kept and count >= self._shared and self._firsts[-1] >= self._first_own:
            self._room = self._firsts[-1] + len(self._slabs[-1].tensor) - count
        else:
            self._room, self._first_own, self._shared = 0, count, count

    def fork(self) -> "Slabs":
        self._shared = self._count
        twin = copy(self)
        twin._slabs, twin._firsts, twin._room, twin._first_own = list(self._slabs), list(self._firsts), 0, self._count
        twin._ahead = []
        return twin

    def held(self) -> Iterator[Held]:
        return (slab.held(self._is_index) for slab in (*self._slabs, *self._ahead))

    def _settle(self) -> None:
        if not self._is_index:
            self._allocator.host.settle()

    def _add_slab(self, like: Tensor) -> None:
        own = self._count - self._first_own
        length = slab_entries(own, like[0].nbytes, self._is_index, self._most)
        if self._first_own and own < _FEWEST_ENTRIES:
            length = min(length, len(like))  # Beams fork at every token, and spare room would be wasted.
        shape = (length, *like.shape[1:])
        slab = self._ahead.pop(0) if self._ahead else self._allocator.new_slab(shape, like, self._is_index)
        if slab.pinning is not None:
            self._allocator.host.finish_pinning(slab.pinning)
        self._slabs.append(slab)
        self._firsts.append(self._count)
        self._room = len(slab.tensor)
