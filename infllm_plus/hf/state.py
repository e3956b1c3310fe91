"""What lies behind a `MemoryCache`: the rows of a batch, and where their padding stood."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from infllm_plus.engine.sequence import Sequence
from infllm_plus.errors import CacheError
from infllm_plus.index.heads import Queries
from infllm_plus.index.sentences import Spelling
from infllm_plus.memory.allocation import Tally
from infllm_plus.methods.setup import Setup
from infllm_plus.methods.step import Marks

Padding = tuple[range, ...]  # The columns of a row that hold no token.


@dataclass(frozen=True)
class Selection:
    """Blocks chosen for `row` from token `position` on, as (start, end) tokens. `layer` is None when all share them."""

    row: int
    layer: int | None
    position: int
    ranges: list[tuple[int, int]]
    scores: list[float]
    focus: float | None = None  # Under `reread`, the share of the reranking attention in its densest few tokens.


class Generation(NamedTuple):
    """What a running `generate()` knows, and its forward calls cannot see."""

    prompt_end: int
    question_tokens: int | None
    repeats_cached_tokens: bool  # Its input is the whole sequence, not only what is new.


class Admitted(NamedTuple):
    """What the last check against the budgets covered, and the chunk that it allowed."""

    columns: int = 0
    rows: int = 0
    chunk: int = 0


@dataclass
class BatchState:
    setup: Setup
    model_identity: object
    sequences: list[Sequence] = field(default_factory=list)  # For each row. Rows that are still alike share one.
    padding: list[Padding] = field(default_factory=list)
    columns: int = 0
    placement: str | None = None
    tally: Tally = field(default_factory=Tally)
    traces: list[list[Selection]] = field(default_factory=list)
    report_queries: Callable[[Mapping[int, Queries]], None] | None = None
    generation: Generation | None = None
    undo_from: int | None = None  # The column back to which drafts may be cropped.
    admitted: Admitted = Admitted()
    largest_chunk: int | None = None  # Since a larger one ran out of memory.
    is_whole: bool = True
    spelling: Spelling | None = None
    marks: Marks = Marks()
    announced: int | None = None  # Tokens that a reader in several calls has yet to send after this one.

    @property
    def is_generating(self) -> bool:
        """Whether generate() is past its prompt."""
        return self.generation is not None and self.columns >= self.generation.prompt_end

    def fork(self) -> "BatchState":
        self.check_whole()
        forks = {sequence: sequence.fork() for sequence in dict.fromkeys(self.sequences)}
        sequences = [forks[sequence] for sequence in self.sequences]
        twin = replace(self, sequences=sequences, tally=copy(self.tally), traces=[], generation=None, undo_from=None)
        twin.admitted, twin.announced = Admitted(), None
        return twin

    def crop(self, columns: int) -> None:
        self.check_whole()
        padding = [
            tuple(range(run.start, min(run.stop, columns)) for run in runs if run.start < columns)
            for runs in self.padding
        ]
        lengths = {
            sequence: columns - sum(map(len, runs)) for sequence, runs in zip(self.sequences, padding, strict=True)
        }
        for sequence, length in lengths.items():
            if obstacle := sequence.crop_obstacle(length):
                raise CacheError(
                    f"Cannot crop to {columns} tokens: {obstacle}. The cache is unchanged. "
                    "Keep a fork() from before those tokens instead."
                )
        with self.changing():
            for sequence, length in lengths.items():
                sequence.crop(length)
            self.columns, self.padding = columns, padding
        if self.undo_from is not None:
            self.undo_from = columns

    def spell_with(self, spelling: Spelling) -> None:
        """Index words and not token ids from here on, and bring each sequence's word index up to date."""
        self.spelling = spelling
        for sequence in self.sequences:
            if sequence.method.index is not None:
                sequence.method.index.index_words(spelling)

    def keep_rows(self, numbers: list[int]) -> None:
        self.sequences, self.padding = [self.sequences[n] for n in numbers], [self.padding[n] for n in numbers]

    def report(
        self,
        rows: Iterable[int],
        position: int,
        layer: int | None,
        ranges: Iterable[tuple[int, int]],
        scores: Iterable[float],
        focus: float | None,
    ) -> None:
        for trace in self.traces:
            for row in rows:
                trace.append(Selection(row, layer, position, list(ranges), list(scores), focus))

    @contextmanager
    def changing(self) -> Iterator[None]:
        self.is_whole = False
        yield
        self.is_whole = True

    @contextmanager
    def announcing(self, tokens: int) -> Iterator[None]:
        """Say that `tokens` more will follow the call inside the block, so that their memory can be pinned ahead."""
        self.announced = tokens
        try:
            yield
        finally:
            self.announced = None

    @contextmanager
    def spoilt_if_advanced(self) -> Iterator[None]:
        """Refuse further use if the head fails after the cache took the tokens in, or they would be fed twice."""
        columns = self.columns
        try:
            yield
        except BaseException:
            self.is_whole &= self.columns == columns
            raise

    def check_decoded(self, head: Callable[[torch.Tensor], torch.Tensor] | None = None) -> None:
        with self.changing():
            for sequence in self.sequences:
                sequence.check_decoded(head)

    def check_whole(self) -> None:
        if not self.is_whole:
            raise CacheError(
                "An error or an interrupt left this cache half updated. Use a new MemoryCache, a fork() from before, "
                "or reset() this one."
            )
