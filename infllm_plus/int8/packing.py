"""Pack the kernels' weights in other threads, while the loader reads on. Packing takes half the time of loading."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from infllm_plus.int8.kernels import Kernel


class Packer:
    """Until `finish`, it uses as many threads as torch does. After that it packs in the caller's thread."""

    def __init__(self) -> None:
        self._threads = torch.get_num_threads()
        self._pool = ThreadPoolExecutor(self._threads) if self._threads > 1 else None
        self._running: deque[Future] = deque()

    def pack(self, kernel: Kernel) -> None:
        if self._pool is None:
            return kernel.pack()
        if len(self._running) > self._threads:  # A matrix is held twice until it is packed, so few may wait.
            self._running.popleft().result()
        return self._running.append(self._pool.submit(kernel.pack))

    def finish(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = None
        while self._running:
            self._running.popleft().result()
