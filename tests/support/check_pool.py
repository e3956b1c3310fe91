"""Run checks in several processes, and print a line of Markdown for each as it ends."""

import math
import time
from collections import deque
from contextlib import ExitStack, closing

from benchmark.speed.children import Child, ChildFailed, first_to_end
from benchmark.speed.outcomes import list_item


def run_checks(function, calls, workers, timeout=math.inf, deadline=math.inf, preload=()):
    """Call `function` with the arguments that `calls` has for each name. Returns whether all passed.

    A worker goes on after a pass, since starting CUDA takes seconds. After anything else a new one takes its place.
    """
    started, waiting, idle, running, failed = time.monotonic(), deque(calls), [], {}, []
    with ExitStack() as stack:
        while True:
            while waiting and len(running) < workers and time.monotonic() < deadline:
                child = idle.pop() if idle else stack.enter_context(closing(Child(function, preload)))
                name = running[child] = waiting.popleft()
                child.send(*calls[name], seconds=min(timeout, deadline - time.monotonic()))
            if not running:
                break
            child = first_to_end(list(running))
            name, seconds = running.pop(child), child.elapsed
            try:
                child.receive()
            except ChildFailed as failure:
                failed.append(name)
                print(list_item(name, False, seconds, str(failure), failure.stack), flush=True)
            else:
                idle.append(child)
                print(list_item(name, True, seconds), flush=True)
        passed = len(calls) - len(failed) - len(waiting)
        print(f"\n{passed} of {len(calls)} checks passed, in {time.monotonic() - started:.0f} s.", flush=True)
        for heading, names in (("These failed", failed), ("The time was up before these began", waiting)):
            if names:
                print(f"\n{heading}: {'; '.join(names)}.", flush=True)
        for child in idle:  # Leaving a card takes a moment, so they all leave at once.
            child.process.kill()
    return passed == len(calls)
