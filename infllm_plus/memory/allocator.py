"""Where each new slab goes: the device, the host or the disk, whichever is the first with room.

All caches of one patched model share an allocator, so the budgets bound their sum.
"""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Literal
from weakref import WeakValueDictionary, finalize

import torch
from torch import Tensor

from infllm_plus.config.amounts import show_bytes
from infllm_plus.errors import MemoryBudgetError
from infllm_plus.memory.allocation import Held, allocate_lasting
from infllm_plus.memory.spill import allocate_on_disk
from infllm_plus.memory.transfers import Host

Place = torch.device | Literal["host", "disk"]


class Slab:
    """One allocation, counted against its place's budget while it lives. Forks share it, so all see it move."""

    def __init__(
        self, tensor: Tensor, place: Place, used: Counter[Place], charge: int, pinning: Future | None = None
    ) -> None:
        self.tensor, self.place, self._used, self._charge = tensor, place, used, charge
        self.pinning = pinning  # It must end before the first write.
        used[place] += charge

    def __del__(self) -> None:
        self._used[self.place] -= self._charge

    def held(self, is_index: bool) -> Held:
        return Held(self.tensor, isinstance(self.place, torch.device), is_index, on_disk=self.place == "disk")


class Allocator:
    def __init__(self, host: Host, spill_dir: str | None = None) -> None:
        self.host = host
        self.spill_dir = spill_dir
        self.used: Counter[Place] = Counter()  # Bytes.
        self.host_room: int | None = None  # The budget for slabs on the host. Admitting a job sets it.
        self._index_room: dict[torch.device, int] = {}
        self._resident: WeakValueDictionary[int, Slab] = WeakValueDictionary()  # The index's slabs on devices.
        self._sequences: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def __reduce__(self) -> tuple:
        return Allocator, (self.host, self.spill_dir)  # A pickled model has no caches, so its counts start at zero.

    def enter(self, sequence: Any) -> None:
        self._sequences[id(sequence)] = sequence
        finalize(sequence, self._leave).atexit = False

    def _leave(self) -> None:
        if not self.sequences():
            self.host.release()

    def sequences(self) -> list[Any]:
        """Every living sequence: each holds a window on the device."""
        return _living(self._sequences)

    def new_slab(self, shape: Sequence[int], like: Tensor, is_index: bool) -> Slab:
        size = torch.Size(shape).numel() * like.itemsize
        if is_index and self.used[like.device] + size <= self._index_room.get(like.device, 0):
            slab = Slab(allocate_lasting(shape, like.dtype, like.device), like.device, self.used, size)
            self._resident[id(slab)] = slab
            return slab
        # A scan gathers one head of the index at a time on the host, so pinning that would gain nothing.
        if self.pins(like) and not is_index and self.has_room(size):
            tensor, pinning = self.host.allocate_pinned(shape, like)
            return Slab(tensor, "host", self.used, size, pinning)
        return self._off_device(shape, like.dtype, size)

    def keep(self, tensor: Tensor) -> Slab:
        """A copy off the device, charged to the budgets as stored blocks are."""
        slab = self._off_device(tensor.shape, tensor.dtype, tensor.nbytes)
        slab.tensor.copy_(tensor)
        return slab

    def pins(self, like: Tensor) -> bool:
        return self.host.pinned and like.is_cuda

    def has_room(self, size: int) -> bool:
        """Whether `size` more bytes fit the host's budget."""
        return self.host_room is None or self.used["host"] + size <= self.host_room

    def borrowed(self, tensor: Tensor) -> Slab:
        """Memory that somebody else provides, such as a saved document's file."""
        return Slab(tensor, "host", self.used, 0)

    def limit_index(self, device: torch.device, room: int) -> None:
        """Leave the index `room` bytes on `device`, and move what exceeds that off it, the newest first."""
        self._index_room[device] = room
        for slab in reversed(_living(self._resident)) if self.used[device] > room else ():
            if slab.place == device and self.used[device] > room:
                moved = self._off_device(slab.tensor.shape, slab.tensor.dtype, slab.tensor.nbytes)
                moved.tensor.copy_(slab.tensor)
                # Trade places, so that `moved` takes the old memory and its charge along when it goes.
                slab.tensor, slab.place, moved.tensor, moved.place = moved.tensor, moved.place, slab.tensor, slab.place
                del moved, self._resident[id(slab)]

    def _off_device(self, shape: Sequence[int], dtype: torch.dtype, size: int) -> Slab:
        if self.has_room(size):
            return Slab(allocate_lasting(shape, dtype, torch.device("cpu")), "host", self.used, size)
        if self.spill_dir is None:
            raise MemoryBudgetError(
                f"The stored blocks have filled host_memory ({show_bytes(self.host_room or 0)}). "
                "Raise it, or set spill_dir to a folder that may take the rest."
            )
        return Slab(allocate_on_disk(self.spill_dir, shape, dtype), "disk", self.used, size)


def _living(objects: WeakValueDictionary) -> list[Any]:
    """A snapshot that another thread cannot disturb."""
    return [found for reference in objects.valuerefs() if (found := reference()) is not None]
