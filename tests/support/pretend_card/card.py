"""What the pretend card is, which tensors lie on it, and who has waited for it."""

import sys
import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tests.support.pretend_card.pinning import PinnedMemory

DEVICE = torch.device("cuda", 0)
_PLUMBING = ("torch.", "tests.support.pretend_card.", "contextlib.")


class Wait(NamedTuple):
    """`module` and `function` name the innermost caller outside torch."""

    cause: str
    module: str
    function: str


class _ThreadState(threading.local):
    is_watched = True
    stream = None
    launch_error = None  # CUDA keeps a failed call's error for each thread, and torch finds it after its next kernel.


@dataclass(eq=False)
class Card:
    capability: tuple[int, int] = (9, 0)
    memory: int = 24 << 30  # Tensors beyond it raise torch.OutOfMemoryError.
    processors: int = 132
    flash: bool = True  # Whether torch has its flash kernel. Windows wheels do not.
    triton: bool = False  # Whether Triton can be imported. Its kernels then run in its slow interpreter.
    pin_limit: int | None = None  # Pinning fails beyond this many bytes, as it may under WSL.
    is_integrated: bool = False  # Whether it works in the host's memory, as a Jetson's does.

    def __post_init__(self):
        self.waits = []  # Those of the thread that made the card, which is taken to run the model.
        self.background_waits = []
        self.launches = 0  # Operators that would start a kernel on it. Views and empty tensors start none.
        self.pinned = PinnedMemory(self.pin_limit)
        self.peak_bytes = self.allocated_bytes = 0
        self.thread = _ThreadState()
        self._owner = threading.current_thread()
        self._storages = {}
        self._lock = threading.RLock()  # A storage may be freed while this thread holds the lock.

    def holds(self, tensor):
        """The tag is on the storage, so views and parameters share it."""
        return tensor.layout == torch.strided and id(tensor.untyped_storage()) in self._storages

    def take(self, tensor):
        """Tag a new tensor as lying on the card."""
        storage = tensor.untyped_storage()
        key, size = id(storage), storage.nbytes()
        if key in self._storages or tensor.is_meta:
            return tensor
        with self._lock:
            if self.allocated_bytes + size > self.memory:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
            self._storages[key] = weakref.ref(storage, lambda _: self._free(key, size))
            self.allocated_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
        return tensor

    def wait(self, cause):
        frame = sys._getframe(1)
        while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_PLUMBING):
            frame = frame.f_back
        waits = self.waits if threading.current_thread() is self._owner else self.background_waits
        waits.append(Wait(cause, frame.f_globals.get("__name__", ""), frame.f_code.co_name))

    def note_copy(self, on_host, to_card, non_blocking):
        """A copy runs beside the host only if that was asked for and the host's end of it is pinned."""
        if on_host.numel() and not (non_blocking and self.pinned.covers(on_host)):
            self.wait("copy to the card" if to_card else "copy to the host")

    @contextmanager
    def unwatched(self):
        """Inside, this thread sees plain CPU tensors."""
        before, self.thread.is_watched = self.thread.is_watched, False
        try:
            yield
        finally:
            self.thread.is_watched = before

    def _free(self, key, size):
        with self._lock:
            del self._storages[key]
            self.allocated_bytes -= size


def is_card(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device.type == "cuda"
