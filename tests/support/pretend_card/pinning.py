"""Pinned host memory: that of torch's caching allocator, and that which cudaHostRegister locks."""

import weakref
from collections import Counter
from enum import IntEnum
from threading import RLock

import torch


class Status(IntEnum):
    """CUDA's error codes."""

    success = 0
    invalid_argument = 1
    out_of_memory = 2
    already_registered = 712
    not_registered = 713

    @property
    def text(self):
        return self.name.replace("_", " ")


class PinnedMemory:
    def __init__(self, limit):
        self._limit = limit
        self._blocks = {}  # The allocator's living blocks: a weak reference to each storage, by the storage's id.
        self._spare = Counter()  # How many freed blocks of each size the allocator keeps.
        self._registered = {}  # Sizes, by address.
        self._lock = RLock()  # A storage may be freed while this thread holds the lock.
        self.bytes = 0  # All that the system has locked, spare blocks included.
        self.peak_bytes = 0

    def take(self, tensor):
        """Tag a new tensor as the allocator's. It rounds up to a power of two, and reuses only blocks of that size."""
        storage = tensor.untyped_storage()
        if not storage.nbytes():
            return tensor
        key, size = id(storage), 1 << (storage.nbytes() - 1).bit_length()
        with self._lock:
            if self._spare[size]:
                self._spare[size] -= 1
            elif not self._lock_pages(size):
                raise torch.AcceleratorError(f"CUDA error: {Status.out_of_memory.text}")
            self._blocks[key] = weakref.ref(storage, lambda _: self._keep_as_spare(key, size))
        return tensor

    def empty_cache(self):
        with self._lock:
            spare, self._spare = self._spare, Counter()
            self.bytes -= sum(size * count for size, count in spare.items())

    def register(self, address, size):
        with self._lock:
            if not (address and size):
                return Status.invalid_argument
            if any(start < address + size and address < start + length for start, length in self._registered.items()):
                return Status.already_registered
            if not self._lock_pages(size):
                return Status.out_of_memory
            self._registered[address] = size
        return Status.success

    def unregister(self, address):
        with self._lock:
            if address not in self._registered:
                return Status.not_registered
            self.bytes -= self._registered.pop(address)
        return Status.success

    def is_pinned(self, tensor):
        """torch asks only about the first byte of the tensor's storage."""
        storage = tensor.untyped_storage()
        return id(storage) in self._blocks or self._is_registered(storage.data_ptr(), 1)

    def covers(self, tensor):
        """Whether the bytes that a copy would touch are pinned."""
        return id(tensor.untyped_storage()) in self._blocks or self._is_registered(tensor.data_ptr(), tensor.nbytes)

    def _is_registered(self, address, size):
        return any(start <= address <= start + length - size for start, length in self._registered.copy().items())

    def _lock_pages(self, size):
        if self._limit is not None and self.bytes + size > self._limit:
            return False
        self.bytes += size
        self.peak_bytes = max(self.peak_bytes, self.bytes)
        return True

    def _keep_as_spare(self, key, size):
        with self._lock:
            del self._blocks[key]
            self._spare[size] += 1
