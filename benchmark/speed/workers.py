"""A `Runner` in another process, which works only when it is called."""

import multiprocessing
import signal
from multiprocessing.connection import Connection
from typing import Any

from benchmark.speed.contenders import Contender, Workload
from infllm_plus.errors import InfLLMError


class ContenderFailed(Exception):
    """It ran out of memory, or its process died. The other contenders go on."""


class Worker:
    def __init__(self, contender: Contender, workload: Workload) -> None:
        # Forking from a server that has imported torch, but never used it, saves each worker that slow import.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["benchmark.speed.runner"])
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, contender, workload), daemon=True)
        self.process.start()
        theirs.close()

    def call(self, name: str) -> Any:
        """Run `Runner.<name>()`. The first call loads the model and warms it up."""
        try:
            self._pipe.send(name)
            result = self._pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            hint = ", probably for lack of memory" if self.process.exitcode == -signal.SIGKILL else ""
            raise ContenderFailed(f"its process ended with status {self.process.exitcode}{hint}") from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self._pipe.close()
        self.process.join(timeout=2)
        self.process.kill()
        self.process.join()


def _serve(pipe: Connection, contender: Contender, workload: Workload) -> None:
    import torch
    from transformers.utils.logging import disable_progress_bar

    from benchmark.speed.runner import Runner

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.
    disable_progress_bar()
    runner = None
    while True:
        try:
            name = pipe.recv()
        except EOFError:
            return
        try:
            runner = runner or Runner(contender, workload)
            result = getattr(runner, name)()
        except (MemoryError, torch.OutOfMemoryError) as error:
            result = ContenderFailed(f"out of memory: {str(error)[:200]}")
        except InfLLMError as error:
            result = error
        pipe.send(result)
