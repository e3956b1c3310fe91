"""Which block sits in which slot of the device block cache. No tensors here."""

from collections.abc import Sequence

from infllm_plus.config.schema import CacheStrategy


class SlotTable:
    def __init__(self, slots: int, strategy: CacheStrategy, score_decay: float) -> None:
        self._strategy = strategy
        self._score_decay = score_decay
        self._free = list(reversed(range(slots)))
        self._slots: dict[int, int] = {}  # In order of arrival under fifo, and of last use otherwise.
        self._scores: dict[int, float] = {}

    def place(self, blocks: Sequence[int]) -> tuple[list[int], list[int]]:
        """Give every block a slot. Returns the slots, and the blocks that must be copied in."""
        missing = [block for block in blocks if block not in self._slots]
        if len(missing) > len(self._free):
            wanted = set(blocks)
            idle = [block for block in self._slots if block not in wanted]
            if self._strategy == "lru-s":
                idle.sort(key=lambda block: self._scores.get(block, 0.0))
            self._release(idle[: len(missing) - len(self._free)])
        for block in blocks:
            if block not in self._slots:
                self._slots[block] = self._free.pop()
            elif self._strategy != "fifo":
                self._slots[block] = self._slots.pop(block)
        return [self._slots[block] for block in blocks], missing

    def slot_of(self, block: int) -> int:
        return self._slots[block]

    def credit(self, blocks: Sequence[int], masses: Sequence[float]) -> None:
        """Age every score, then add the attention mass that the blocks just received."""
        self._scores = {block: score * self._score_decay for block, score in self._scores.items()}
        for block, mass in zip(blocks, masses, strict=True):
            self._scores[block] = self._scores.get(block, 0.0) + mass

    def forget_from(self, first_block: int) -> None:
        self._release([block for block in self._slots if block >= first_block])

    def _release(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._free.append(self._slots.pop(block))
            self._scores.pop(block, None)
