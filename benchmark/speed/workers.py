"""A `Runner` in another process, which works only when it is called."""

import time
from dataclasses import dataclass
from typing import Any

from benchmark.speed.children import Child
from benchmark.speed.contenders import Contender, Workload

PRELOAD = ["benchmark.speed.runner"]


class Worker(Child):
    def __init__(self, contender: Contender, workload: Workload) -> None:
        super().__init__(_LazyRunner(contender, workload), PRELOAD)
        self._workload = workload
        self.seconds = 0.0  # Only its own calls count, not the turns of others.

    def call(self, name: str) -> Any:
        """Run `Runner.<name>()`, or raise `ChildFailed`. The first call loads the model and warms it up."""
        self.send(name, seconds=min(self._workload.timeout - self.seconds, self._workload.deadline - time.monotonic()))
        try:
            return self.receive()
        finally:
            self.seconds += self.elapsed


@dataclass
class _LazyRunner:
    """It is sent to the child empty, so that the parent never holds a model."""

    contender: Contender
    workload: Workload
    runner: Any = None

    def __call__(self, name: str) -> Any:
        if self.runner is None:
            from transformers.utils.logging import disable_progress_bar

            from benchmark.speed.runner import Runner

            disable_progress_bar()
            self.runner = Runner(self.contender, self.workload)
        return getattr(self.runner, name)()
