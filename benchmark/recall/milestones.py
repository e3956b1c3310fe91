"""Time and memory by position, noted while a text is read."""

import time
from dataclasses import asdict
from typing import Any

import psutil

from infllm_plus.hf.cache import MemoryCache

STRETCHES = 10


class Milestones:
    """Called after every piece of a text of `tokens`. It takes a note at the end of each tenth."""

    def __init__(self, tokens: int) -> None:
        self.notes: list[dict[str, Any]] = []
        self._tokens = tokens
        self._clocks = time.perf_counter(), time.process_time()

    def __call__(self, cache: MemoryCache) -> None:
        if cache.get_seq_length() * STRETCHES < (len(self.notes) + 1) * self._tokens:
            return
        (wall, cpu), self._clocks = self._clocks, (time.perf_counter(), time.process_time())
        self.notes.append(
            {
                **asdict(cache.stats()),
                "seconds": self._clocks[0] - wall,
                "cpu_seconds": self._clocks[1] - cpu,
                "resident_bytes": psutil.Process().memory_info().rss,
            }
        )
