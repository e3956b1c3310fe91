"""A contiguous run of tokens on the device that grows at its end and is dropped from its start."""

from collections.abc import Iterator
from copy import copy

from torch import Tensor

from infllm_plus.memory.allocation import Held, allocate

_SMALLEST_CAPACITY = 64


def buffer_capacity(needed: int, most_tokens: int | None, slides: bool = False) -> int:
    """The room that a buffer takes for `needed` tokens. It does not depend on how they arrived."""
    capacity = _SMALLEST_CAPACITY if most_tokens is None else _with_slack(most_tokens)
    if most_tokens is not None and needed <= capacity:
        # Once old tokens are being dropped it takes its final size, so that memory no longer depends on the length.
        return capacity if slides else min(capacity, max(_SMALLEST_CAPACITY, 1 << (needed - 1).bit_length()))
    while capacity < needed:
        capacity = _with_slack(capacity)
    return capacity


def _with_slack(tokens: int) -> int:
    """A quarter more, so that sliding or growing moves the contents only now and then."""
    return tokens + max(1, tokens // 4)


class TokenBuffer:
    """Holds [heads, tokens, head_dim] for the positions `start` to `end`. `most_tokens` is its size when sliding.

    It grows past that for a long chunk, and shrinks again when the old tokens are dropped.
    """

    def __init__(self, most_tokens: int | None) -> None:
        self.start = 0
        self.end = 0
        self._most_tokens = most_tokens
        self._cap = 0 if most_tokens is None else _with_slack(most_tokens)
        self._origin = 0  # The position that index 0 of the data stands for.
        self._data: Tensor | None = None

    @property
    def like(self) -> Tensor:
        """A tensor from which to take the dtype, the device, and the sizes [heads, _, head_dim]."""
        assert self._data is not None
        return self._data

    def view(self, first: int | None = None, stop: int | None = None) -> Tensor:
        assert self._data is not None
        first = self.start if first is None else first
        stop = self.end if stop is None else stop
        return self._data.narrow(1, first - self._origin, max(0, stop - first))

    def address(self, position: int) -> tuple[int, int]:
        """The address of this token in head 0, and the stride between heads, in tokens. Cheaper than a view."""
        assert self._data is not None
        _, capacity, head_dim = self._data.shape
        return self._data.data_ptr() + (position - self._origin) * head_dim * self._data.itemsize, capacity

    def append(self, states: Tensor) -> None:
        self.extend(states.shape[1], states)
        self.view(self.end - states.shape[1]).copy_(states)

    def extend(self, count: int, like: Tensor) -> None:
        """Add tokens that the caller will write."""
        self._make_room(self.end + count, like)
        self.end += count

    def drop_before(self, position: int) -> None:
        if position > self.start:
            self.start = position
            if self.end - position <= self._cap != self.like.shape[1]:
                self._reallocate(self._cap, self.like)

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
        if self._data is None or capacity < needed or (self.start > 0 and capacity < self._cap):
            self._reallocate(buffer_capacity(needed, self._most_tokens, slides=self.start > 0), like)
        elif end - self._origin > capacity:
            self._reallocate(capacity, like)  # One copy, where moving within the buffer would take several.

    def _reallocate(self, capacity: int, like: Tensor) -> None:
        data = allocate((like.shape[0], capacity, like.shape[2]), like.dtype, like.device)
        if self.end > self.start:
            data.narrow(1, 0, self.end - self.start).copy_(self.view())
        self._data, self._origin = data, self.start


def planned_capacity(tokens: int, most_tokens: int | None, slides: bool = False, excess: int = 0) -> int:
    """A buffer's room once `tokens` have passed. `excess` is how far it may be overfilled between two drops."""
    held = tokens if most_tokens is None else min(tokens, most_tokens + excess)
    return buffer_capacity(held, most_tokens, slides) if held else 0
