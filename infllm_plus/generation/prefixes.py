"""The prefix cache: sequences that have read the start of some prompt, found again by their tokens.

They only ever read whole steps, counted from one fixed place. So what one holds depends on its tokens alone, and a
reply does not depend on what was cached.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from infllm_plus.engine.sequence import Sequence
from infllm_plus.generation.ids import Ids
from infllm_plus.hf.cache import MemoryCache, require_state
from infllm_plus.text.tokens import int_array


@dataclass(eq=False)
class Prefix:
    ids: Ids
    sequence: Sequence
    worth: int = 0  # len(ids) + the floor at its last use.


class Match(NamedTuple):
    """`prefix` can supply `length` tokens. `shared` is more where a cache has them, but cannot go back that far."""

    prefix: Prefix | None
    length: int
    shared: int


class Prefixes:
    """`origin` is empty, or has read the start of a document's `ids`. It is never changed or dropped.

    Of the others, at most `most` are kept, by the GreedyDual rule: the one of least worth goes, and its worth becomes
    the floor for those that come later. So a few short chats do not push out a text that took an hour to read, and
    yet one that nobody asks about goes in the end.
    """

    def __init__(self, origin: MemoryCache, ids: array | None = None, most: int = 0) -> None:
        state = require_state(origin)
        self.origin, self.setup, self.most = origin, state.setup, most
        self._read = Ids.of(ids or int_array([])).first(state.columns)
        self.document = Prefix(self._read, state.sequences[0]) if state.columns else None
        self.idle: list[Prefix] = []  # The least recently used first.
        self._floor = 0

    def edges(self, ids: Ids) -> Callable[[int], int]:
        """A function from a position to the last place up to it at which the reading of the prompt `ids` may be cut.

        Steps are counted from the document's end if the prompt goes on from there, and otherwise from 0.
        """
        setup, document_end = self.setup, len(self._read) if ids.starts_with(self._read) else 0

        def edge_before(position: int) -> int:
            first = document_end if position >= document_end else 0
            edge = position - (position - first) % setup.sizes.exc_block_size
            # Scaled RoPE rotates a call's tokens by where the call ends, until that is past the span.
            is_too_early = self._is_scaled(ids) and (not setup.method.is_bounded or edge < setup.sizes.span)
            return first if is_too_early else edge

        return edge_before

    def find(self, ids: Ids, end: int) -> Match:
        """The best start for reading `ids` up to `end`."""
        best, most_shared, edge_before = Match(None, 0, 0), 0, self.edges(ids)
        for prefix in filter(None, [self.document, *self.idle]):
            if prefix is self.document or self._is_scaled(prefix.ids) == self._is_scaled(ids):
                shared = edge_before(min(end, prefix.ids.shared_with(ids)))
                most_shared = max(most_shared, shared)
                if shared > best.length and self._can_supply(prefix, shared):
                    best = Match(prefix, shared, 0)
        if best.prefix in self.idle:
            best.prefix.worth = self._floor + len(best.prefix.ids)
            self.idle.sort(key=lambda prefix: prefix is best.prefix)
        return best._replace(shared=most_shared)

    def of_document(self, ids: Ids) -> int:
        """How many of `ids` the document holds."""
        return ids.shared_with(self._read)

    def can_go_anywhere(self, sequence: Sequence) -> bool:
        """Whether it can go back to its first step, and so stands in for every shorter cache."""
        return self._can_go_back(sequence, min(self.setup.sizes.exc_block_size, sequence.length))

    def holds(self, ids: Ids) -> bool:
        return any(len(prefix.ids) == len(ids) and ids.starts_with(prefix.ids) for prefix in self.idle)

    def drop_starts_of(self, ids: Ids, sequence: Sequence) -> None:
        """Those that `sequence`, which has read `ids`, makes needless."""
        if self.can_go_anywhere(sequence):
            self.idle = [
                prefix
                for prefix in self.idle
                if not ids.starts_with(prefix.ids) or self._is_scaled(prefix.ids) != self._is_scaled(ids)
            ]

    def add(self, ids: Ids, sequence: Sequence) -> None:
        if len(self.idle) >= self.most:
            self.idle.remove(least := min(self.idle, key=lambda prefix: prefix.worth))
            self._floor = least.worth
        self.idle.append(Prefix(ids, sequence, self._floor + len(ids)))

    def drop_oldest(self, but: Prefix | None) -> bool:
        """To free memory, of which a longer text also holds more. Returns whether there was one to drop."""
        if oldest := next((prefix for prefix in self.idle if prefix is not but), None):
            self.idle.remove(oldest)
        return oldest is not None

    def _can_supply(self, prefix: Prefix, length: int) -> bool:
        if prefix is self.document:  # It is always there, so what it gives is the same each time, also if rounded.
            return prefix.sequence.crop_obstacle(length) is None
        return self._can_go_back(prefix.sequence, length)

    def _can_go_back(self, sequence: Sequence, length: int) -> bool:
        """Under `kv_dtype` a crop is allowed but not exact: blocks come back into the window rounded."""
        setup, evicted = self.setup, self.setup.sizes.evicted_blocks
        rounds = setup.config.kv_dtype and setup.method.stores_blocks and evicted(length) < evicted(sequence.length)
        return not rounds and sequence.crop_obstacle(length) is None

    def _is_scaled(self, ids: Ids) -> bool:
        setup, threshold = self.setup, self.setup.rope_changes_after
        if threshold is None or (setup.method.is_bounded and setup.sizes.span <= threshold):
            return False
        return len(ids) > threshold
