"""Processes that do not wait for torch and transformers: they are forked from a server that has imported both."""

import multiprocessing
from contextlib import contextmanager

from benchmark.speed.workers import PRELOAD


@contextmanager
def started(function, *arguments):
    """A process that calls `function`. It is killed when the block ends."""
    multiprocessing.set_forkserver_preload(PRELOAD)  # There is one server, which the speed benchmark's tests share.
    process = multiprocessing.get_context("forkserver").Process(target=function, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()
