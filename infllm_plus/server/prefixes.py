"""Idle caches: sequences that have read the start of some prompt, found again by their tokens.

They only ever read whole steps, counted from one fixed place. So what one holds depends on its tokens alone, and a
reply does not depend on what was cached.
"""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

from infllm_plus.engine.sequence import Sequence
from infllm_plus.methods.setup import Setup
from infllm_plus.text.prompt import shared_length


@dataclass(eq=False)
class Prefix:
    ids: array
    sequence: Sequence
    worth: int = 0  # Its tokens, above the floor as that was at its last use.


class Match(NamedTuple):
    """`prefix` can supply `length` tokens. `shared` is more where a cache has them, but cannot go back that far."""

    prefix: Prefix | None
    length: int
    shared: int


class Prefixes:
    """`document` is never dropped. Of the others, at most `most` are kept.

    For a place among them, the one of least worth goes, and that worth becomes the floor (GreedyDual). So a few short
    chats do not push out a text that took an hour to read, and yet one that nobody asks about goes in the end.
    """

    def __init__(self, setup: Setup, most: int, document: Prefix | None) -> None:
        self._setup, self.most, self.document = setup, most, document
        self.idle: list[Prefix] = []  # The least recently used first.
        self._floor = 0

    def edge(self, ids: array, position: int) -> int:
        """The last place up to `position` at which the reading of the prompt `ids` may be cut."""
        setup, first = self._setup, len(self.document.ids) if self.document else 0
        if self.document is None or position < first or ids[:first] != self.document.ids:
            first = 0
        edge = position - (position - first) % setup.sizes.exc_block_size
        # Scaled RoPE rotates a call's tokens by where the call ends, until that is past the span.
        is_too_early = self._is_scaled(ids) and (not setup.method.is_bounded or edge < setup.sizes.span)
        return first if is_too_early else edge

    def find(self, ids: array, end: int) -> Match:
        """The best start for reading `ids` up to `end`."""
        best, most_shared = Match(None, 0, 0), 0
        for prefix in filter(None, [self.document, *self.idle]):
            if prefix is self.document or self._is_scaled(prefix.ids) == self._is_scaled(ids):
                shared = self.edge(ids, min(end, shared_length(prefix.ids, ids)))
                most_shared = max(most_shared, shared)
                if shared > best.length and self.can_go_back(prefix.sequence, shared):
                    best = Match(prefix, shared, 0)
        if best.prefix in self.idle:
            best.prefix.worth = self._floor + len(best.prefix.ids)
            self.idle.sort(key=lambda prefix: prefix is best.prefix)
        return best._replace(shared=most_shared)

    def can_go_back(self, sequence: Sequence, length: int) -> bool:
        """Under `kv_dtype` a crop is allowed but not exact: blocks come back into the window rounded."""
        setup, evicted = self._setup, self._setup.sizes.evicted_blocks
        rounds = setup.config.kv_dtype and setup.method.stores_blocks and evicted(length) < evicted(sequence.length)
        return not rounds and sequence.crop_obstacle(length) is None

    def can_go_anywhere(self, sequence: Sequence) -> bool:
        """Whether it can go back to its first step, and so stands in for every shorter cache."""
        return self.can_go_back(sequence, min(self._setup.sizes.exc_block_size, sequence.length))

    def holds(self, ids: array) -> bool:
        return any(prefix.ids == ids for prefix in self.idle)

    def drop_starts_of(self, ids: array, sequence: Sequence) -> None:
        """Those that `sequence`, which has read `ids`, makes needless."""
        if self.can_go_anywhere(sequence):
            self.idle = [
                prefix
                for prefix in self.idle
                if ids[: len(prefix.ids)] != prefix.ids or self._is_scaled(prefix.ids) != self._is_scaled(ids)
            ]

    def add(self, ids: array, sequence: Sequence) -> None:
        if len(self.idle) >= self.most:
            self.idle.remove(least := min(self.idle, key=lambda prefix: prefix.worth))
            self._floor = least.worth
        self.idle.append(Prefix(ids, sequence, self._floor + len(ids)))

    def drop_oldest(self, but: Prefix | None) -> bool:
        """To free memory, of which a longer text also holds more. Returns whether there was one to drop."""
        if oldest := next((prefix for prefix in self.idle if prefix is not but), None):
            self.idle.remove(oldest)
        return oldest is not None

    def _is_scaled(self, ids: array) -> bool:
        setup, threshold = self._setup, self._setup.rope_changes_after
        if threshold is None or (setup.method.is_bounded and setup.sizes.span <= threshold):
            return False
        return len(ids) > threshold
