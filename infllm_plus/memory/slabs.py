"""An array with one entry for each evicted block, kept in a few large allocations that forks share."""

from bisect import bisect_right
from collections.abc import Iterator
from copy import copy

from torch import Tensor

from infllm_plus.memory.allocation import Held, Host, allocate

_FEWEST_ENTRIES = 8
_MOST_ENTRIES = 256


class Slabs:
    """Entries are written once and never changed. They live on the `host`, or with none where they came from."""

    def __init__(self, host: Host | None, is_index: bool = False) -> None:
        self._host = host
        self._is_index = is_index
        self._slabs: list[Tensor] = []
        self._firsts: list[int] = []
        self._count = 0
        self._room = 0  # Free entries in the last slab. Only the branch that allocated it may fill them.
        self._own = 0  # Entries since this branch began: a short-lived one gets small slabs.

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, entry: int) -> Tensor:
        slab = bisect_right(self._firsts, entry) - 1
        return self._slabs[slab][entry - self._firsts[slab]]

    def pieces(self, most_entries: int | None = None) -> Iterator[Tensor]:
        """All entries in order, as views."""
        for slab, first, stop in zip(self._slabs, self._firsts, [*self._firsts[1:], self._count], strict=False):
            yield from slab[: stop - first].split(most_entries or len(slab))

    def extend(self, entries: Tensor) -> None:
        while len(entries):
            if not self._room:
                self._add_slab(entries)
            count, used = min(self._room, len(entries)), self._count - self._firsts[-1]
            target = self._slabs[-1][used : used + count]
            if self._host is None:
                target.copy_(entries[:count])
            else:
                self._host.copy(target, entries[:count])
            self._count += count
            self._own += count
            self._room -= count
            entries = entries[count:]

    def adopt(self, entries: Tensor) -> None:
        """Take `entries` as a slab, without copying them."""
        self._slabs.append(entries)
        self._firsts.append(self._count)
        self._count += len(entries)
        self._room = 0

    def truncate(self, count: int) -> None:
        if count < self._count:
            kept = bisect_right(self._firsts, count - 1)
            del self._slabs[kept:], self._firsts[kept:]
            self._count, self._room, self._own = count, 0, 0  # A fork may still read what follows.

    def fork(self) -> "Slabs":
        twin = copy(self)
        twin._slabs, twin._firsts, twin._room, twin._own = list(self._slabs), list(self._firsts), 0, 0
        return twin

    def held(self) -> Iterator[Held]:
        return (Held(slab, self._host is None, self._is_index) for slab in self._slabs)

    def _add_slab(self, like: Tensor) -> None:
        shape = (min(_MOST_ENTRIES, max(_FEWEST_ENTRIES, self._own // 2, len(like))), *like.shape[1:])
        slab = allocate(shape, like.dtype, like.device) if self._host is None else self._host.allocate(shape, like)
        self._slabs.append(slab)
        self._firsts.append(self._count)
        self._room = len(slab)
