"""The selections that a sequence has held, kept so that a crop can go back to any of them."""

from collections.abc import Iterator, Mapping
from copy import copy
from typing import NamedTuple

from infllm_plus.index.heads import Queries, join_queries
from infllm_plus.memory.allocation import Held
from infllm_plus.memory.allocator import Allocator, Slab
from infllm_plus.search.blocks import Choice, TopBlock
from infllm_plus.search.scoring import Centres


class SelectionState(NamedTuple):
    """The selection in force from position `start` on. With no `choice`, the latest evicted blocks are in view."""

    start: int
    choice: Choice | None = None
    renew_at: int | None = None
    prompt_end: int = 0
    prompt_scores: Slab | None = None  # The question's score for each block: [blocks].
    centres: Centres | None = None
    top_block: TopBlock | None = None


class _Past(NamedTuple):
    """A state, and the decoded queries (from position `first` on) that it replaced. A crop needs them again."""

    state: SelectionState
    first: int = 0
    queries: Mapping[int, tuple[Slab, float]] = {}


class History:
    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._past = [_Past(SelectionState(-1))]
        # The decoded steps whose queries will take part in the next renewal, each with its first position.
        self._waiting: tuple[tuple[int, Mapping[int, Queries]], ...] = ()

    @property
    def current(self) -> SelectionState:
        return self._past[-1].state

    def begin(self, state: SelectionState) -> None:
        # Joined first, since each copy to the host waits for the device.
        kept = {layer: (self._allocator.keep(own.states), own.scale) for layer, own in self.waiting().items()}
        self._past.append(_Past(state, self._waiting[0][0] if kept else 0, kept))
        self._waiting = ()

    def add_waiting(self, start: int, queries: Mapping[int, Queries]) -> None:
        self._waiting += ((start, queries),)

    def waiting(self) -> dict[int, Queries]:
        layers = self._waiting[-1][1] if self._waiting else ()
        return {layer: join_queries(own[layer] for _, own in self._waiting) for layer in layers}

    def crop(self, length: int) -> None:
        while self.current.start >= length:
            _, first, kept = self._past.pop()
            queries = {layer: Queries(slab.tensor, scale) for layer, (slab, scale) in kept.items()}
            self._waiting = ((first, queries),) if kept else ()
        self._waiting = tuple(
            (
                start,
                {layer: Queries(states[:, : length - start], scale) for layer, (states, scale, _) in queries.items()},
            )
            for start, queries in self._waiting
            if start < length
        )

    def fork(self) -> "History":
        twin = copy(self)
        twin._past = list(self._past)
        return twin

    def held(self) -> Iterator[Held]:
        """Host memory. The few queries that still wait count as activations."""
        for state, _, kept in self._past:
            slabs = [state.prompt_scores, *(slab for slab, _ in kept.values())]
            yield from (slab.held(is_index=False) for slab in slabs if slab is not None)
