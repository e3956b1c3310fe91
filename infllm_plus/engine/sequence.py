"""One sequence of tokens: its length, its phase, its memory and selection, and its failure."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any, NamedTuple

from torch import Tensor

from infllm_plus.engine.finite import NanWatch
from infllm_plus.index.heads import Queries
from infllm_plus.index.reader import Reader
from infllm_plus.methods.setup import Setup
from infllm_plus.methods.step import Call, Chunk, Phase


class Output(NamedTuple):
    """One sequence's share of a pass."""

    sequence: "Sequence"
    chunk: Chunk
    states: list[Any]  # Each [tokens, hidden]: the decoder's output, and then each layer's if they were asked for.
    states_class: Any  # The stock decoder's output class.
    queries: dict[int, Queries]
    samples: list[Tensor] | None  # For finding the layer that made a NaN.

    def without_repeated(self) -> "Output":
        """Without the states of the earlier tokens that `reread` read again."""
        skipped = self.chunk.repeated
        return self._replace(states=[own if own is None else own[skipped:] for own in self.states]) if skipped else self


class Sequence:
    """Between calls it has no phase, and may be forked or cropped. Once it has an error, it is of no further use."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.method = setup, setup.method(setup)
        self.length = 0
        self.phase: Phase | None = None
        self.error: Exception | None = None
        self.watch = NanWatch()
        self._work: tuple[Call, Tensor] | None = None
        setup.allocator.enter(self)

    def start(self, call: Call, inputs: Tensor) -> None:
        """`inputs` are the call's ids [tokens] or embeddings [tokens, hidden]."""
        with self.failing_alone():
            if not call.is_decoding:
                self.check_decoded()
            self.phase = self.method.begin(call, inputs)
            self._work, self.length = ((call, inputs), call.start) if self.phase else (None, call.stop)

    @property
    def progress(self) -> int:
        """Its `length`, or more while `reread` indexes a call's tokens."""
        return self.method.progress(self.length)

    def search(self, reader: Reader) -> None:
        """Take one turn of the phase `SEARCH`: a pass of indexing, or a whole search."""
        assert self._work is not None
        self.check_decoded()  # Now, since the search may drop the layers that show where a NaN came from.
        self._go_on(*self.method.search(self._work[0], self.length, reader))

    def next_chunk(self, most_tokens: int) -> tuple[Chunk, Tensor]:
        assert self._work is not None and self.phase is not None
        call, inputs = self._work
        chunk = self.method.next_chunk(call, self.phase, self.length, most_tokens)
        return chunk, inputs[chunk.own_inputs] if chunk.ids is None else chunk.ids

    def advance(self, output: Output) -> None:
        assert self._work is not None
        with self.failing_alone():
            # A selection would stumble over a NaN, and could not say where it came from.
            self.watch.add(output.states[0], output.samples, is_urgent=bool(output.queries))
            if output.samples is None and self.method.may_wait_after(output.chunk):
                self.check_decoded()
            self._go_on(*self.method.advance(self._work[0], output.chunk, output.queries))

    def _go_on(self, phase: Phase | None, length: int) -> None:
        self.phase, self.length = phase, length
        if phase is None:
            self._work = None
            self.watch.check()

    def fail(self, error: Exception) -> None:
        self.error, self.phase, self._work = self.error or error, None, None

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)

    def check_decoded(self, head: Callable[[Tensor], Tensor] | None = None) -> None:
        self.watch.check_decoded(self.method.layers, head)

    def crop_obstacle(self, length: int) -> str | None:
        return None if length in (0, self.length) else self.method.crop_obstacle(length)

    def crop(self, length: int) -> None:
        if not length:
            self.method = self.setup.method(self.setup)
        elif length < self.length:
            self.method.crop(length)
        self.length, self.watch = length, NanWatch()

    def fork(self) -> "Sequence":
        twin = copy(self)
        twin.method, twin.watch = self.method.fork(), copy(self.watch)
        self.setup.allocator.enter(twin)
        return twin
