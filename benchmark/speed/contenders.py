"""What to time, and what came of it. Nothing here imports torch."""

import math
from dataclasses import dataclass, field
from typing import Any

from benchmark.setups import Setup

FLOOR = "floor"
UNPATCHED = "unpatched"
OFFLOADED = "offloaded"
NO_CONTEXT = "no-context"
ALL_MISS = "all-miss"  # The default type, with its block cache emptied before every renewal.
NO_GRAPHS = "no-graphs"  # The default type with `cuda_graphs: false`, which changes only its decoding.


@dataclass(frozen=True)
class Contender:
    """With `decode_only`, reading is not timed: the unpatched model's cache is noise, and our types read two spans.

    `cudnn` puts cuDNN first among torch's attention kernels, or turns it off. None leaves the choice to torch.
    """

    setup: Setup
    decode_only: bool = False
    cudnn: bool | None = None


@dataclass(frozen=True)
class Workload:
    """`timeout` is the seconds that one contender may take, and `deadline` the `time.monotonic()` that ends all."""

    length: int
    new_tokens: int
    repeats: int
    haystack: str
    shape: str | None
    threads: int | None
    seed: int
    turn_tokens: int = 1
    in_one_call: bool = False
    decode_seconds: float = math.inf
    timeout: float = math.inf
    deadline: float = math.inf


@dataclass
class Timing:
    """One entry for each call of one repeat. CPU time is that of all the process's threads."""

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
    stack: str = ""  # Where it failed.
    is_refused: bool = False  # The error is one of our own, whose message names the remedy.
    seconds: float = 0.0  # All that it took, loading and warming up included.
    new_tokens: int | None = None  # Those asked for. A slow contender may be stopped after fewer.
