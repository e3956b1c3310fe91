"""A line on a terminal that counts the seconds of a wait whose length is not known."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm import tqdm


@contextmanager
def waiting(what: str) -> Iterator[Callable[[], None]]:
    """Yields a function that takes the line away, to be called before anything else is printed."""
    line, has_ended = tqdm(desc=what, bar_format="{desc} ... {elapsed}", leave=False, disable=None), threading.Event()

    def count() -> None:
        while not has_ended.wait(1):
            line.refresh()

    def end() -> None:
        has_ended.set()
        counter.join()
        line.close()

    (counter := threading.Thread(target=count, daemon=True)).start()
    try:
        yield end
    finally:
        end()


@contextmanager
def waiting_between(what: str, show: Callable[[Any], object]) -> Iterator[Callable[[Any], None]]:
    """Yields `show`, which prints a result, made to take the line away and to bring it back."""
    with ExitStack() as stack:

        def show_and_wait(result: Any) -> None:
            stack.close()
            show(result)
            stack.enter_context(waiting(what))

        stack.enter_context(waiting(what))
        yield show_and_wait
