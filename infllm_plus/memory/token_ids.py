"""A sequence's token ids, in slabs that forks share."""

from collections.abc import Iterator
from copy import copy

import torch
from torch import Tensor

from infllm_plus.memory.allocation import Held
from infllm_plus.memory.allocator import Allocator
from infllm_plus.memory.slabs import Slabs, slabs_bytes

_ENTRY = 256  # Ids in one entry of the slabs.
_DTYPE = torch.int32


def token_ids_bytes(tokens: int) -> int:
    return slabs_bytes(tokens // _ENTRY, _ENTRY * _DTYPE.itemsize)


class TokenIds:
    def __init__(self, allocator: Allocator) -> None:
        self._entries = Slabs(allocator)
        self._rest = torch.empty(0, dtype=_DTYPE, device="cpu")
        # Decoded tokens stay on their device until they are needed, since a copy makes the host wait for it.
        self._waiting: tuple[Tensor, ...] = ()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def extend(self, ids: Tensor) -> None:
        self._waiting += (ids.to(_DTYPE, copy=True),)
        self._length += len(ids)
        if len(ids) > 1:
            self.settle()

    def read(self, start: int, stop: int) -> Tensor:
        """[stop - start], on the CPU."""
        self.settle()
        first, whole = min(start // _ENTRY, len(self._entries)), len(self._entries)
        entries = self._entries.read(range(first, min(whole, -(-stop // _ENTRY))))
        return torch.cat([*entries, self._rest])[start - first * _ENTRY : stop - first * _ENTRY].long()

    def truncate(self, length: int) -> None:
        if length < self._length:
            self._rest, self._length = self.read(length - length % _ENTRY, length).to(_DTYPE), length
            self._entries.truncate(length // _ENTRY)

    def fork(self) -> "TokenIds":
        twin = copy(self)
        twin._entries = self._entries.fork()
        return twin

    def export(self) -> Tensor:
        self.settle()
        return torch.cat([*(piece.flatten() for piece in self._entries.pieces()), self._rest])

    def held(self) -> Iterator[Held]:
        return self._entries.held()

    def settle(self) -> None:
        """Bring the decoded tokens to the host. This waits for their device."""
        if self._waiting:
            ids = torch.cat([self._rest, torch.cat([own.to(self._waiting[0].device) for own in self._waiting]).cpu()])
            whole = len(ids) - len(ids) % _ENTRY
            self._entries.extend(ids[:whole].view(-1, _ENTRY))
            self._rest, self._waiting = ids[whole:].clone(), ()
