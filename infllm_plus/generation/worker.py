"""A loop on a thread of its own, for a program with several clients. No other thread touches the model."""

import gc
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import Any

from infllm_plus.engine.admission import admit
from infllm_plus.engine.heads import find_heads
from infllm_plus.generation.loop import Loop
from infllm_plus.generation.prefixes import Prefixes
from infllm_plus.generation.request import Request
from infllm_plus.generation.waiting import TooLargeError
from infllm_plus.plan.shape import Workload

_SECONDS_BETWEEN_CHECKS = 0.1


class Worker:
    """Any thread may call its methods, and count the `loop`'s runs, waiting requests and prefixes."""

    def __init__(
        self, model: Any, tokenizer: Any, prefixes: Prefixes, places: int, on_error: Callable[[Exception], Exception]
    ) -> None:
        self._on_error, self._has_failed = on_error, False
        self.loop = loop = Loop(model, tokenizer, prefixes, places, is_shared=True, on_error=self._note_failure)
        # Later, calibration would hold up every running request.
        find_heads(loop.patch, prefixes.setup, admit(loop.patch, prefixes.setup, Workload(((0, 1),))))
        self._inbox: SimpleQueue[tuple[Callable[[Request], None], Request] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="infllm-plus engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> None:
        self._inbox.put((self.loop.add, request))

    def cancel(self, request: Request) -> None:
        self._inbox.put((self.loop.end, request))

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    @property
    def share(self) -> int:
        """The replies that one call of `generate` runs at once: half of the places, so that other clients find some."""
        return max(1, self.loop.places // 2)

    def generate(self, requests: Iterable[Request], cancelled: threading.Event | None = None) -> Iterator[Request]:
        """As `Loop.generate`, but it submits a request only while fewer than `share` replies are under way.

        Once `cancelled` is set, it raises `InterruptedError`.
        """
        pending, requests = deque[Request](), iter(requests)
        try:
            while True:
                while sum(len(own.replies) for own in pending) < self.share and (request := next(requests, None)):
                    pending.append(request)
                    self.submit(request)
                if not pending:
                    return
                is_done = pending[0].done.wait(_SECONDS_BETWEEN_CHECKS)
                if (cancelled and cancelled.is_set()) or not self._thread.is_alive():
                    raise InterruptedError("The work was cancelled.")
                if is_done:
                    yield pending.popleft()
        finally:
            for request in pending:
                self.cancel(request)

    def _work(self) -> None:
        while self._take_messages():
            self.loop.step()
            if self._has_failed:
                self._has_failed = False
                gc.collect()  # A failed sequence and its error's traceback hold each other.

    def _take_messages(self) -> bool:
        """Wait for one if there is nothing else to do. Returns whether to go on."""
        while not self._inbox.empty() or not (self.loop.runs or self.loop.queue.waiting):
            if (message := self._inbox.get()) is None:
                return False
            message[0](message[1])
            del message  # Or its prompt would stay until the next one comes.
        return True

    def _note_failure(self, error: Exception) -> Exception:
        self._has_failed |= not isinstance(error, TooLargeError)  # That one never had a sequence.
        return self._on_error(error)
