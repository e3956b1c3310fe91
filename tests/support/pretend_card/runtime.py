"""Stand-ins for torch.cuda and the CUDA runtime. Work is done at once, so streams and events only note waits."""

import sys
from contextlib import contextmanager, nullcontext
from functools import partialmethod
from types import SimpleNamespace

import pytest
import torch

from tests.support.pretend_card.card import DEVICE
from tests.support.pretend_card.pinning import Status

_NAME = "Pretend card"
_SHARED_BYTES = 99 << 10  # The least that a card with Triton gives a program.
# An H100's, in kHz and bits. transformers chooses how to run experts by them.
_BANDWIDTH = {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}


class Event:
    def __init__(self, card, *flags, **named_flags):
        self._card = card

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        """It is the stream that waits, and not the host."""

    def query(self):
        return True

    def synchronize(self):
        self._card.wait("event synchronize")


class Stream:
    device = DEVICE

    def __init__(self, card, device=None, priority=0):
        self._card, self._outer = card, []

    def __enter__(self):
        self._outer.append(self._card.thread.stream)
        self._card.thread.stream = self
        return self

    def __exit__(self, *error):
        self._card.thread.stream = self._outer.pop()

    def wait_stream(self, stream):
        """It is this stream that waits, and not the host."""

    def wait_event(self, event):
        """It is this stream that waits, and not the host."""

    def record_event(self, event=None):
        return event or Event(self._card)

    def query(self):
        return True

    def synchronize(self):
        self._card.wait("stream synchronize")


class Cudart:
    """What `torch.cuda.cudart()` gives. Its functions return an error and do not raise it."""

    cudaError = Status

    def __init__(self, card):
        self._card = card

    def cudaHostRegister(self, address, size, flags):
        return self._kept(self._card.pinned.register(address, size))

    def cudaHostUnregister(self, address):
        return self._kept(self._card.pinned.unregister(address))

    def cudaGetErrorString(self, status):
        return Status(status).text

    def _kept(self, status):
        if status != Status.success:
            self._card.thread.launch_error = status
        return status


@contextmanager
def stand_ins(card):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in _cuda_functions(card).items():
            patch.setattr(torch.cuda, name, value)
        patch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: card.flash)
        for name in ("is_available", "device_count", "synchronize", "memory_allocated", "memory_reserved"):
            patch.setattr(torch.accelerator, name, getattr(torch.cuda, name))
        patch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("cuda"))
        patch.setattr(torch.accelerator, "current_device_index", torch.cuda.current_device)
        patch.setattr(torch.Tensor, "record_stream", partialmethod(_record_stream, card), raising=False)
        # transformers may go to the Hub for CUDA binaries when it sees a card.
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        # Each release of torch has one of these two, or both.
        patch.setattr(torch.accelerator, "empty_host_cache", card.pinned.empty_cache, raising=False)
        patch.setattr(torch._C, "_host_emptyCache", card.pinned.empty_cache, raising=False)
        if card.triton:
            _interpret_triton(card, patch)
        else:
            for name in ("triton", "infllm_plus.ops.kernels"):
                patch.setitem(sys.modules, name, None)  # Python then finds no such module.
        # A replay runs no Python, so there is nothing here that could stand in for one.
        patch.setattr("infllm_plus.engine.graphs.obstacle", lambda decoder: "a pretend card records no graphs")
        yield


def _interpret_triton(card, patch):
    """tests/conftest.py has switched the interpreter on."""
    executor = pytest.importorskip("triton.runtime.interpreter").GridExecutor
    limits, interpret = {"multiprocessor_count": card.processors, "max_shared_mem": _SHARED_BYTES}, executor.__call__

    def launch(kernel, *args, **kwargs):
        if not all(card.holds(value) for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        with card.unwatched():
            return interpret(kernel, *args, **kwargs)

    driver = SimpleNamespace(active=SimpleNamespace(utils=SimpleNamespace(get_device_properties=lambda index: limits)))
    patch.setattr(executor, "__call__", launch)
    patch.setattr(sys.modules["triton.runtime"], "driver", driver)


def _record_stream(tensor, card, stream):
    if not card.holds(tensor):
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend.")


def _cuda_functions(card):
    default_stream, cudart, (major, minor) = Stream(card), Cudart(card), card.capability
    properties = SimpleNamespace(
        name=_NAME,
        major=major,
        minor=minor,
        total_memory=card.memory,
        multi_processor_count=card.processors,
        is_integrated=card.is_integrated,
        **_BANDWIDTH,
    )

    @contextmanager
    def on_stream(stream):
        outer, card.thread.stream = card.thread.stream, stream or card.thread.stream
        try:
            yield
        finally:
            card.thread.stream = outer

    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "device": lambda device: nullcontext(),
        "get_device_name": lambda device=None: _NAME,
        "get_device_capability": lambda device=None: card.capability,
        "get_device_properties": lambda device=None: properties,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or major >= 8,
        "mem_get_info": lambda device=None: (card.memory - card.allocated_bytes, card.memory),
        "memory_allocated": lambda device=None: card.allocated_bytes,
        "memory_reserved": lambda device=None: card.allocated_bytes,
        "max_memory_allocated": lambda device=None: card.peak_bytes,
        "max_memory_reserved": lambda device=None: card.peak_bytes,
        "reset_peak_memory_stats": lambda device=None: setattr(card, "peak_bytes", card.allocated_bytes),
        "synchronize": lambda device=None: card.wait("device synchronize"),
        "Stream": _bound(Stream, card),
        "Event": _bound(Event, card),
        "stream": on_stream,
        "default_stream": lambda device=None: default_stream,
        "current_stream": lambda device=None: card.thread.stream or default_stream,
        "is_current_stream_capturing": lambda: False,
        "cudart": lambda: cudart,
        "_cudart": cudart,  # torch.cuda.check_error reads it.
    }


def _bound(kind, card):
    """A class and not a function, since modules that are imported meanwhile write `torch.cuda.Stream | None`."""
    return type(kind.__name__, (kind,), {"__init__": partialmethod(kind.__init__, card)})
