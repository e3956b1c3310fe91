"""Pinned host memory for slabs, which a card reads and writes without the host's help.

torch's own pinned memory does not suit a large store: it is rounded up to a power of two, it stays locked when its
tensor is deleted, and allocating it holds up the model's launches. So a slab is mapped like any other, and threads
fault its pages in and register them with CUDA while the model works.
"""

import mmap
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import torch
from torch import Tensor

_THREADS = 4  # The system clears each new page, and one thread cannot keep up with a card that way.
_FOR_EVERY_CARD = 1  # cudaHostRegisterPortable


class PinnablePages(mmap.mmap):
    """Mapped memory that lives as long as any tensor that views it, and is unpinned just before it is unmapped."""

    unpin: Callable[[], None] | None = None

    def __del__(self) -> None:
        if self.unpin is not None:
            self.unpin()


class Pinner:
    """`finish_copies` waits until no card reads or writes host memory any more."""

    def __init__(self, finish_copies: Callable[[], None]) -> None:
        self._finish_copies = finish_copies
        self._threads = ThreadPoolExecutor(_THREADS, "infllm-plus-pinner")

    def pin(self, pages: PinnablePages, device: torch.device) -> "Future[str | None]":
        """Start to pin `pages`, and write nothing to them until the future is done. It gives any cause of a refusal."""
        return self._threads.submit(self._pin, pages, device)

    def _pin(self, pages: PinnablePages, device: torch.device) -> str | None:
        # Huge pages are far quicker to fault in and to lock. A forked process would have to copy locked pages.
        for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
            with suppress(AttributeError, OSError):  # Only Linux has them, and not every kernel.
                pages.madvise(getattr(mmap, advice))
        content: Tensor = torch.frombuffer(pages, dtype=torch.uint8)
        content[:: mmap.PAGESIZE] = 0  # Otherwise CUDA faults them in, while it holds a lock that launches need.
        runtime, address, owner = torch.cuda.cudart(), content.data_ptr(), os.getpid()
        on_the_card = torch.cuda.device(device)  # A thread starts on the first card, and would open a context there.
        with on_the_card:
            status = runtime.cudaHostRegister(address, len(pages), _FOR_EVERY_CARD)
        if status != runtime.cudaError.success:
            return runtime.cudaGetErrorString(status)
        finish_copies = self._finish_copies

        def unpin() -> None:
            if os.getpid() == owner and not sys.is_finalizing():
                with on_the_card:
                    finish_copies()
                    runtime.cudaHostUnregister(address)

        pages.unpin = unpin
        return None


def release_staging_memory() -> None:
    """torch keeps the pinned memory of deleted tensors, and the system counts it as used."""
    (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()
