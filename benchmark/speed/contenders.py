"""What to time, and what came of it. Nothing here imports torch."""

from dataclasses import dataclass, field
from typing import Any

from benchmark.setups import Setup

FLOOR = "floor"
UNPATCHED = "unpatched"
OFFLOADED = "offloaded"
NO_CONTEXT = "no-context"
ALL_MISS = "all-miss"  # The default type, with its block cache emptied before every renewal.


@dataclass(frozen=True)
class Contender:
    """With `decode_only`, reading is not timed: the unpatched model's cache is noise, and the floor reads two spans."""

    setup: Setup
    decode_only: bool = False


@dataclass(frozen=True)
class Workload:
    length: int
    new_tokens: int
    repeats: int
    haystack: str
    shape: str | None
    threads: int | None
    seed: int
    turn_tokens: int = 1


@dataclass
class Timing:
    """One entry for each chunk or token of one repeat. CPU time is that of all the process's threads."""

    wall_seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)


@dataclass
class Measurement:
    """`reading` and `decoding` have one entry for each repeat. `details` holds the config, dtype and memory."""

    label: str
    method: str
    length: int
    reading: list[Timing] = field(default_factory=list)
    decoding: list[Timing] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
