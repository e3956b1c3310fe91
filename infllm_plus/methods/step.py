"""A step, and what every kind of layer does with one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from infllm_plus.memory.allocation import Held, Tally
from infllm_plus.memory.transfers import numbers_on
from infllm_plus.ops.partial import Scoring
from infllm_plus.ops.steps import Stair, Stairs
from infllm_plus.retrieval.heads import Queries
from infllm_plus.retrieval.selection import Choice
from infllm_plus.retrieval.selector import Report
from infllm_plus.rope import Rope, Table


@dataclass(frozen=True)
class Call:
    """One row's part in a forward call: `prompt` tokens, then `decoded` ones."""

    prompt: int
    decoded: int
    tally: Tally
    read_only: bool = False
    question_tokens: int | None = None
    undo_from: int | None = None  # Draft tokens start here, and a crop may take them back.
    report: Report | None = None
    report_queries: Callable[[Mapping[int, Queries]], None] | None = None  # Those of a question.
    final_length: int = 0  # The row is known to reach this many tokens, in this call or in the next ones.


@dataclass
class Step:
    """The `count` queries from position `start`, which attend together. All layers share this object.

    Steps that only read can be joined, so that a layer writes, evicts and offloads once for all of them.
    """

    call: Call
    start: int
    count: int
    reach: int  # Positions that the unpatched model would have in use.
    choice: Choice | None = None  # With none, the most recently evicted blocks.
    ballots: dict[int, Queries] | None = None  # Where the retrieving layers leave their queries.
    is_trial: bool = False  # It runs only to vote, and is then cropped away.
    evicts: bool = True
    cuts: tuple[int, ...] = ()  # In a joined step, the positions at which the second and later ones start.
    _tables: dict[tuple, Any] = field(default_factory=dict)

    @property
    def stop(self) -> int:
        return self.start + self.count

    @property
    def starts(self) -> tuple[int, ...]:
        return (self.start, *self.cuts)

    def stairs(self, first_keys: Sequence[int], device: torch.device) -> Stairs:
        """For a joined step whose parts each see the buffer from one of `first_keys` on."""
        key = (device, tuple(first_keys))
        if key not in self._tables:
            edges = pairwise(edge - self.start for edge in (*self.starts, self.stop))
            steps = tuple(Stair(*queries, first) for queries, first in zip(edges, first_keys, strict=True))
            self._tables[key] = Stairs(steps, numbers_on(device, steps))
        return self._tables[key]

    def table_of_runs(self, rope: Rope, device: torch.device, firsts: tuple[int, ...], count: int) -> Table:
        return self._table(rope, device, rope.table_of_runs, firsts, count)

    def table(self, rope: Rope, device: torch.device, first: int, count: int) -> Table:
        return self._table(rope, device, rope.table, first, count)

    def rotate(self, rope: Rope, states: Tensor, first: int) -> Tensor:
        """Rotate to consecutive positions from `first`."""
        return rope.rotate(states, self.table(rope, states.device, first, states.shape[1]))

    def rotate_all_to(self, rope: Rope, queries: Tensor, position: int) -> Tensor:
        return rope.rotate(queries, self.table(rope, queries.device, position, 1))

    def rotate_against_unrotated(self, rope: Rope, queries: Tensor, distance: int) -> Tensor:
        return rope.rotate(queries, self._table(rope, queries.device, rope.table_against_unrotated, distance))

    def _table(self, rope: Rope, device: torch.device, make: Callable[..., Table], *where: object) -> Table:
        key = (rope, device, *where)
        if key not in self._tables:
            self._tables[key] = make(*where, device)
        return self._tables[key]


class Layer(Protocol):
    """One row's memory in one layer."""

    def attend(self, step: Step, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Take in the step's unrotated states, and return its attention output."""

    def crop_obstacle(self, length: int) -> str | None:
        """Why the layer cannot go back to `length` tokens, if it cannot."""

    def crop(self, length: int) -> None: ...

    def fork(self) -> "Layer": ...

    def export(self) -> dict[str, Tensor]: ...

    def restore(self, tensors: Mapping[str, Tensor], length: int, device: torch.device) -> None: ...

    def held(self) -> Iterator[Held]: ...
