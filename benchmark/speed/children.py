"""A function that is called in another process, so that its error, crash or hang costs the caller nothing else."""

import faulthandler
import gc
import math
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from infllm_plus.errors import InfLLMError

# A child ends itself when its time is up, after writing its stacks. One that has not done so by then is killed.
GRACE_SECONDS = 3
LINES_OF_A_THREAD = 30


class ChildFailed(Exception):
    """`stack` says where, if that is known. A refusal is one of our own errors, whose message names the remedy."""

    def __init__(self, message: str, stack: str = "", is_refusal: bool = False) -> None:
        super().__init__(message)
        self.stack, self.is_refusal = stack.strip(), is_refusal


class Child:
    """It is forked from a server that has imported the modules in `preload`, which saves every child that wait.

    A call that fails closes the child, since an error on a card can spoil all later work in the same process.
    """

    def __init__(self, function: Callable[..., Any], preload: Sequence[str]) -> None:
        # A process that has started CUDA cannot pass it on to a fork, and torch's usual test for a card starts it.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(list(preload))
        self._stacks = tempfile.NamedTemporaryFile("r")  # noqa: SIM115  (It lives as long as the child.)
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, function, self._stacks.name))
        self.process.start()
        theirs.close()

    def send(self, *arguments: Any, seconds: float = math.inf) -> None:
        """Begin a call that may take `seconds`."""
        self._allowed, self._sent = seconds, time.monotonic()
        with suppress(ConnectionError):  # `receive` says what became of the child.
            self._pipe.send((arguments, seconds))

    @property
    def elapsed(self) -> float:
        """Seconds since the last call began."""
        return time.monotonic() - self._sent

    def receive(self) -> Any:
        """Wait for the call's result, or raise `ChildFailed`."""
        first_to_end([self])
        try:
            result = self._pipe.recv() if self._pipe.poll() else self._cause_of_silence()
        except (EOFError, ConnectionError):
            result = self._cause_of_silence()
        if isinstance(result, ChildFailed):
            self.close()
            raise result
        return result

    def close(self) -> None:
        """Return once the process is gone, and with it what it held on a card."""
        self._pipe.close()
        self._end(patience=2)
        self._stacks.close()

    def _end(self, patience: float) -> None:
        self.process.join(patience)
        self.process.kill()
        self.process.join()

    def _cause_of_silence(self) -> ChildFailed:
        is_late = self.elapsed >= self._allowed
        self._end(patience=0 if is_late else GRACE_SECONDS)
        # Each thread has a paragraph, which starts with its innermost call.
        threads = self._stacks.read().split("\n\n")
        stack = "\n\n".join("\n".join(thread.splitlines()[:LINES_OF_A_THREAD]) for thread in threads)
        if is_late:
            return ChildFailed("it timed out", stack)
        status = self.process.exitcode or 0
        cause = f" ({signal.strsignal(-status)})" if status < 0 else ""
        hint = ", probably for lack of memory" if status == -signal.SIGKILL else ""
        return ChildFailed(f"its process ended with status {status}{cause}{hint}", stack)


def first_to_end(children: Sequence[Child]) -> Child:
    """Wait until one of them has answered, died or run out of time."""
    left = {child: child._allowed + GRACE_SECONDS - child.elapsed for child in children}
    soonest = min(left, key=left.__getitem__)
    owners: dict[Any, Child] = {end: child for child in children for end in (child._pipe, child.process.sentinel)}
    ready = wait(list(owners), None if math.isinf(left[soonest]) else max(0, left[soonest]))
    return owners[ready[0]] if ready else soonest


def _serve(pipe: Connection, function: Callable[..., Any], stacks_path: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its children.
    gc.freeze()  # Each collection would otherwise visit, and so copy, the million objects of the server's imports.
    with open(stacks_path, "w") as stacks, suppress(EOFError, ConnectionError):
        faulthandler.enable(stacks, all_threads=False)
        while True:
            arguments, seconds = pipe.recv()
            if not math.isinf(seconds):
                # Its timer is a C thread, so it fires even if Python is stuck in a driver, or the parent is gone.
                faulthandler.dump_traceback_later(max(seconds, 1e-3), exit=True, file=stacks)
            result = _attempt(function, arguments)
            faulthandler.cancel_dump_traceback_later()
            pipe.send(result)


def _attempt(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    try:
        return function(*arguments)
    except InfLLMError as error:
        return ChildFailed(str(error), traceback.format_exc(), is_refusal=True)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return ChildFailed(f"{type(error).__name__}: {first_line[:200]}".removesuffix(": "), traceback.format_exc())
