"""Offloading to memory that is not pinned, without making the model wait.

A GPU copies into a pinned piece, and a thread carries the pieces on in batches. The page faults fall to that thread.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock, current_thread

import torch
from torch import Tensor

from infllm_plus.memory.allocation import allocate

BATCH_BYTES = 1 << 26
MOST_BATCHES = 3  # The one that is being filled, and those that the thread is copying.
_THREAD_NAME = "infllm-plus-staging"


class StagingBuffer:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._carrier = ThreadPoolExecutor(1, _THREAD_NAME)
        self._lock = Lock()
        self._filling: list[tuple[Tensor, Tensor]] = []
        self._filled_bytes = 0
        self._under_way: list[Future] = []

    def send(self, target: Tensor, source: Tensor) -> None:
        """Start to copy `source` to `target`. Call it with this buffer's stream as the current one."""
        piece = allocate(source.shape, source.dtype, torch.device("cpu"), pinned=True).copy_(source, non_blocking=True)
        with self._lock:
            self._filling.append((target, piece))
            self._filled_bytes += piece.nbytes
            if self._filled_bytes >= BATCH_BYTES:
                self._dispatch(leaving=MOST_BATCHES - 1)

    def drain(self) -> None:
        if current_thread().name.startswith(_THREAD_NAME):
            return  # The garbage collector has dropped a cache on the carrying thread, which cannot wait for itself.
        with self._lock:
            self._dispatch(leaving=0)

    def _dispatch(self, leaving: int) -> None:
        if self._filling:
            self._under_way.append(self._carrier.submit(_carry, self._stream.record_event(), self._filling))
            self._filling, self._filled_bytes = [], 0
        while len(self._under_way) > leaving:
            self._under_way[0].result()
            del self._under_way[0]


@torch.inference_mode()
def _carry(arrived: torch.cuda.Event, batch: list[tuple[Tensor, Tensor]]) -> None:
    arrived.synchronize()
    targets, pieces = zip(*batch, strict=True)
    torch._foreach_copy_(targets, pieces)  # One call, so that this thread takes the GIL only once.
    batch.clear()  # The pool keeps its arguments for a moment after the result, and the pieces must be free by then.
