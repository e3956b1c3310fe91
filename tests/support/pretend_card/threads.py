"""Sending every thread's torch calls to the pretend card. torch keeps its modes for each thread apart."""

from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import thread as pools
from contextlib import contextmanager
from functools import partial
from threading import Thread
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from tests.support.pretend_card import calls, operators

# A thread may outlive the card under which it started. Its modes then do nothing, or serve the next card.
_card = None


class _Calls(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        card = _card
        if card is None or not card.thread.is_watched:
            return function(*args, **(kwargs or {}))
        return calls.call(card, function, args, kwargs or {})


class _Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled here, and shielding each operator from the compiler is slow.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        card, kwargs = _card, kwargs or {}
        with torch._C.DisableTorchFunction():
            if card is None or not card.thread.is_watched:
                return operator(*args, **kwargs)
            if operators.is_composite(operator):
                with _pushed(self):
                    return operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            return operators.run(card, operator, args, kwargs)


@contextmanager
def on_every_thread(card):
    """That is this thread, those that start inside the block, and the tasks that any pool is given there."""
    global _card
    start, submit = Thread.start, ThreadPoolExecutor.submit

    def start_watched(thread):
        if getattr(thread, "_target", None) is not pools._worker:
            thread.run = partial(_watched, thread.run)
        start(thread)

    def submit_watched(pool, task, /, *args, **kwargs):
        return submit(pool, _watched, task, *args, **kwargs)

    _card = card
    try:
        with (
            patch.object(Thread, "start", start_watched),
            patch.object(ThreadPoolExecutor, "submit", submit_watched),
            _Calls(),
            _pushed(_Operators()),
        ):
            yield
    finally:
        _card = None


def _watched(task, /, *args, **kwargs):
    with _Calls(), _pushed(_Operators()):
        return task(*args, **kwargs)


@contextmanager
def _pushed(mode):
    """`with mode` also saves and restores global flags, which threads that overlap would leave wrong."""
    _push_mode(mode)
    try:
        yield
    finally:
        _pop_mode()
