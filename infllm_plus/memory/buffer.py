"""A contiguous run of tokens on the device that grows at its end and is dropped from its start."""

from collections.abc import Iterator
from copy import copy

from torch import Tensor

from infllm_plus.memory.allocation import Held, allocate

_SMALLEST_CAPACITY = 64


def capacity_for(tokens: int) -> int:
    """Room for `tokens`, and a quarter more so that sliding moves the contents only now and then."""
    return tokens + max(1, tokens // 4)


class TokenBuffer:
    """Holds [heads, tokens, features] for the positions `start` to `end`. `most_tokens` is its size when sliding."""

    def __init__(self, most_tokens: int | None) -> None:
        self.start = 0
        self.end = 0
        self._cap = None if most_tokens is None else capacity_for(most_tokens)
        self._origin = 0  # The position that index 0 of the data stands for.
        self._data: Tensor | None = None

    def view(self, first: int | None = None, stop: int | None = None) -> Tensor:
        assert self._data is not None
        first = self.start if first is None else first
        stop = self.end if stop is None else stop
        return self._data[:, first - self._origin : stop - self._origin]

    def append(self, states: Tensor) -> None:
        end = self.end + states.shape[1]
        self._make_room(end, states)
        self.view(self.end, end).copy_(states)
        self.end = end

    def drop_before(self, position: int) -> None:
        if position > self.start:
            self.start = position
            self._make_room(self.end, self.view())

    def truncate(self, end: int) -> None:
        self.end = end

    def refill(self, states: Tensor, first: int, start: int | None = None) -> None:
        """Hold only `states`, from position `first`. Positions from `start` up to there are left for the caller."""
        self.start = self.end = self._origin = first if start is None else start
        self._make_room(first + states.shape[1], states)
        self.end = first
        self.append(states)

    def fork(self) -> "TokenBuffer":
        twin = copy(self)
        if self._data is not None:
            twin._reallocate(self._data.shape[1], self._data)
        return twin

    def held(self) -> Iterator[Held]:
        if self._data is not None:
            yield Held(self._data, on_device=True)

    def _make_room(self, end: int, like: Tensor) -> None:
        needed = end - self.start
        capacity = 0 if self._data is None else self._data.shape[1]
        # Once it slides it takes its final size, so that memory is the same at every length from there on.
        least = self._cap if self._cap is not None and self.start > 0 else 0
        if self._data is None or capacity < max(needed, least):
            if self._cap is None or needed > self._cap:
                capacity = capacity_for(needed) + _SMALLEST_CAPACITY
            else:
                capacity = max(least, min(self._cap, max(2 * needed, _SMALLEST_CAPACITY)))
            self._reallocate(capacity, like)
        elif end - self._origin > capacity:
            self._move_to_front(self._data)

    def _reallocate(self, capacity: int, like: Tensor) -> None:
        data = allocate((like.shape[0], capacity, like.shape[2]), like.dtype, like.device)
        if self.end > self.start:
            data[:, : self.end - self.start] = self.view()
        self._data, self._origin = data, self.start

    def _move_to_front(self, data: Tensor) -> None:
        shift, count = self.start - self._origin, self.end - self.start
        for first in range(0, count, shift):  # In pieces that do not overlap their targets.
            stop = min(first + shift, count)
            data[:, first:stop] = data[:, first + shift : stop + shift]
        self._origin = self.start
