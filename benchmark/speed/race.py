"""Let the contenders take short turns, so that a change in the machine's load falls on all of them alike."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

from tqdm import tqdm

from benchmark.speed.children import ChildFailed
from benchmark.speed.contenders import Contender, Measurement, Timing, Workload
from benchmark.speed.workers import Worker

# Idle OpenMP threads spin for a moment before they sleep, and would slow the next contender.
PAUSE_SECONDS = 0.01
ACTIONS = {"begin": "loading and warming up", "read": "reading", "decode": "decoding", "details": "summing up"}


@dataclass
class _Lane:
    worker: Worker
    result: Measurement
    on_end: Callable[[Measurement], None]

    def call(self, name: str) -> Any:
        """None once the contender has failed."""
        if self.result.error:
            return None
        try:
            return self.worker.call(name)
        except ChildFailed as failure:
            self.result.stack, self.result.is_refused = failure.stack, failure.is_refusal
            self.result.error = str(failure) if failure.is_refusal else f"{failure} (while {ACTIONS[name]})"
            self.end()
            return None

    def end(self) -> None:
        self.result.seconds = self.worker.seconds
        self.on_end(self.result)


def race(
    contenders: Sequence[Contender], workload: Workload, on_end: Callable[[Measurement], None] = lambda _: None
) -> list[Measurement]:
    """`on_end` is given each result as soon as its contender has finished or failed."""
    results = [
        Measurement(c.setup.label, c.setup.method, workload.length, new_tokens=workload.new_tokens) for c in contenders
    ]
    if time.monotonic() >= workload.deadline:
        for result in results:
            result.error = "it was not run, since the time was up"
            on_end(result)
        return results
    # Each turn ends with a wait for the device. With no one to take turns with, a model may run ahead of it instead.
    workload = replace(workload, in_one_call=len(contenders) == 1)
    with ExitStack() as stack:
        lanes = [
            _Lane(stack.enter_context(closing(Worker(contender, workload))), result, on_end)
            for contender, result in zip(contenders, results, strict=True)
        ]
        for _ in range(workload.repeats):
            turns = [lane.call("begin") or 0 for lane in tqdm(lanes, "warming up", leave=False, disable=None)]
            for result, timing in zip(results, _take_turns(lanes, "read", turns), strict=True):
                result.reading.append(timing)
            tokens = [workload.new_tokens] * len(lanes)
            decoding = _take_turns(lanes, "decode", tokens, workload.turn_tokens, workload.decode_seconds)
            for result, timing in zip(results, decoding, strict=True):
                result.decoding.append(timing)
        for lane in lanes:
            if details := lane.call("details"):
                lane.result.details = details
                lane.end()
    return results


def interleave(turns: Sequence[int]) -> list[int]:
    """Whose turn each is. Every contender's are spread evenly, so one that has a single turn gets the middle."""
    moments = [((turn + 0.5) / count, who) for who, count in enumerate(turns) for turn in range(count)]
    return [who for _, who in sorted(moments)]


def _take_turns(
    lanes: Sequence[_Lane], action: str, calls: Sequence[int], calls_per_turn: int = 1, enough: float = math.inf
) -> list[Timing]:
    """A contender gets no further call once its calls have taken `enough` seconds."""
    timings, spent = [Timing() for _ in lanes], [0.0] * len(lanes)
    turns = interleave([math.ceil(count / calls_per_turn) for count in calls])
    for who in tqdm(turns, action, unit="turn", leave=False, disable=None):
        time.sleep(PAUSE_SECONDS if len(lanes) > 1 else 0)
        for _ in range(min(calls_per_turn, calls[who] - len(timings[who].wall_seconds))):
            if spent[who] < enough and (seconds := lanes[who].call(action)):
                spent[who] += seconds[0]
                timings[who].wall_seconds.append(seconds[0])
                timings[who].cpu_seconds.append(seconds[1])
    return timings
