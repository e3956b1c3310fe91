"""Let the contenders take short turns, so that a change in the machine's load falls on all of them alike."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from benchmark.speed.contenders import Contender, Measurement, Timing, Workload
from benchmark.speed.workers import ContenderFailed, Worker

# Idle OpenMP threads spin for a moment before they sleep, and would slow the next contender.
PAUSE_SECONDS = 0.01


@dataclass
class _Lane:
    worker: Worker
    result: Measurement

    def call(self, name: str) -> Any:
        """None once the contender has failed."""
        try:
            return None if self.result.error else self.worker.call(name)
        except ContenderFailed as failure:
            self.result.error = str(failure)
            self.worker.close()
            return None


def race(contenders: Sequence[Contender], workload: Workload) -> list[Measurement]:
    with ExitStack() as stack:
        lanes = [
            _Lane(
                stack.enter_context(closing(Worker(c, workload))),
                Measurement(c.setup.label, c.setup.method, workload.length),
            )
            for c in contenders
        ]
        for _ in range(workload.repeats):
            turns = [lane.call("begin") or 0 for lane in tqdm(lanes, "warming up", leave=False, disable=None)]
            reading = _take_turns(lanes, "read", turns)
            decoding = _take_turns(lanes, "decode", [workload.new_tokens] * len(lanes), workload.turn_tokens)
            for lane, read, decoded in zip(lanes, reading, decoding, strict=True):
                lane.result.reading.append(read)
                lane.result.decoding.append(decoded)
        for lane in lanes:
            lane.result.details = lane.call("details") or {}
        return [lane.result for lane in lanes]


def interleave(turns: Sequence[int]) -> list[int]:
    """Whose turn each is. Every contender's are spread evenly, so one that has a single turn gets the middle."""
    moments = [((turn + 0.5) / count, who) for who, count in enumerate(turns) for turn in range(count)]
    return [who for _, who in sorted(moments)]


def _take_turns(lanes: Sequence[_Lane], action: str, calls: Sequence[int], calls_per_turn: int = 1) -> list[Timing]:
    timings = [Timing() for _ in lanes]
    turns = interleave([math.ceil(count / calls_per_turn) for count in calls])
    for who in tqdm(turns, action, unit="turn", leave=False, disable=None):
        time.sleep(PAUSE_SECONDS if len(lanes) > 1 else 0)
        for _ in range(min(calls_per_turn, calls[who] - len(timings[who].wall_seconds))):
            if seconds := lanes[who].call(action):
                timings[who].wall_seconds.append(seconds[0])
                timings[who].cpu_seconds.append(seconds[1])
    return timings
