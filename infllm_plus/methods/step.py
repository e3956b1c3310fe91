"""The units of work: a call is cut into chunks, and a chunk into steps.

With `chunk_size` 1,024 and `exc_block_size` 256, a `Call` of 3,000 tokens goes through the model as three `Chunk`s.
In each layer a chunk attends as four `Step`s, between which the window slides.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infllm_plus.config import Config, Sizes
from infllm_plus.index.heads import Queries
from infllm_plus.index.sentences import Spelling
from infllm_plus.memory.allocation import Tally
from infllm_plus.memory.transfers import numbers_on
from infllm_plus.ops.rope import Rope, Table
from infllm_plus.ops.steps import Stair, Stairs
from infllm_plus.search.blocks import Choice
from infllm_plus.search.pack import Segment
from infllm_plus.search.question import Question

# Gets a selection's position and layer, its ranges of tokens, their scores, and the focus of any reranking.
Report = Callable[[int, int | None, Sequence[tuple[int, int]], Sequence[float], float | None], None]


class Phase(Enum):
    PREFILL = auto()
    PROBE = auto()  # The question runs only for its queries, and leaves no trace.
    DECODE = auto()
    SEARCH = auto()  # `reread` indexes or searches. It runs the model through a `Reader`, and has no chunk.


class Marks(NamedTuple):
    """Where the parts of a chat lie among a sequence's tokens. The ranges hold no token of the chat template.

    The first `opening_end` tokens are the template's opening, with the system prompt and the tools. `reread` keeps
    all of them in view. If there is an `opening`, it shows those ids in their place, so that a text which was read
    under one system prompt can be asked about under another.
    """

    question: range = range(0)  # The last message: the user's own words, or a tool's result.
    previous_message: range = range(0)  # The user's message before that.
    previous_answer: range = range(0)  # The model's answer to that message, without its reasoning.
    opening_end: int = 0
    opening: tuple[int, ...] | None = None
    text_end: int = 0  # Where the document ends and the conversation about it begins, if there is a document.
    is_tool_result: bool = False  # Whether the last message is one.
    topic: range = range(0)  # If the previous message was a follow-up too, the user's last one that was not.
    reply_opening: int = 0  # This many of the reply's first tokens stay in view for as long as the question does.


class SearchOnly(NamedTuple):
    """Asks for the best `tokens` among those `within`, in place of an answer. The sequence is of no use afterwards."""

    within: range
    tokens: int
    found: list[Segment]  # They are added to this, best first.


@dataclass(frozen=True)
class Call:
    """What a sequence is to take in: a prompt from position `start` on, and then decoded tokens up to `stop`.

    A prompt's last tokens may select the blocks that its earlier ones see.
    A decoded token never changes an earlier one's output.
    """

    start: int
    prompt_end: int
    stop: int
    is_decoding: bool = False  # It is one of an answer's many short calls, which must not wait for the device.
    tally: Tally = field(default_factory=Tally)
    read_only: bool = False
    question_tokens: int | None = None
    undo_from: int | None = None  # Draft tokens start here, and a crop may take them back.
    report: Report | None = None
    report_queries: Callable[[Mapping[int, Queries]], None] | None = None  # It is given the probe pass's queries.
    final_length: int = 0  # The sequence is known to reach this many tokens, in this call or in the next ones.
    ends_text: bool = False  # It is known that questions come next, and no more text.
    wanted_from: int | None = None  # The caller needs the hidden states from this position on.
    is_embedded: bool = False  # Its inputs are embeddings, not ids.
    spelling: Spelling | None = None  # If the caller has a tokenizer.
    search_only: SearchOnly | None = None
    marks: Marks = Marks()  # If the caller built the prompt from messages. A reply's decoding calls have them too.

    def question(self, tokens: range, within: range, config: Config, sizes: Sizes) -> Question:
        """The prompt's last `tokens`, as a search of those `within` takes them."""
        marks, is_marked = self.marks, self.question_tokens is not None
        opening = range(sizes.n_init if config.question_first and not is_marked else 0)
        turns = (marks.question, marks.previous_message, marks.previous_answer, marks.topic)
        return Question(tokens, within, is_marked, *turns, opening, marks.is_tool_result)


@dataclass
class Step:
    """The `count` queries from position `start`, which attend together. All layers share this object.

    Steps that only read can be joined, so that a layer writes, evicts and offloads once for all of them.
    """

    call: Call
    start: int
    count: int
    reach: int  # The sequence length that the unpatched model would see, on which dynamic RoPE scaling depends.
    choice: Choice | None = None  # With none, the most recently evicted blocks.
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
        """Describe a joined step for `attend_steps`. Its part `i` sees the buffer from the key `first_keys[i]` on."""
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


class Chunk(NamedTuple):
    """One sequence's steps that go through the model at once."""

    phase: Phase
    steps: list[Step]
    query_positions: range = range(0)  # The method wants the queries of these tokens, in these layers.
    query_layers: Collection[int] = ()
    # Under `reread`, the layers may first have to read this many earlier tokens, which may take several chunks.
    repeated: int = 0
    ids: Tensor | None = None  # Then these are all of the chunk's tokens.

    @classmethod
    def of(cls, phase: Phase, steps: Iterable[Step], most_tokens: int) -> "Chunk":
        """A chunk of the first of `steps`, and of as many more as fit `most_tokens`."""
        taken: list[Step] = []
        for step in steps:
            if taken and step.stop - taken[0].start > most_tokens:
                break
            taken.append(step)
        return cls(phase, taken)

    @property
    def call(self) -> Call:
        return self.steps[0].call

    @property
    def start(self) -> int:
        return self.steps[0].start

    @property
    def stop(self) -> int:
        return self.steps[-1].stop

    @property
    def own_inputs(self) -> slice:
        """Those of the call's inputs that it holds. They are its last tokens."""
        first = self.start + self.repeated
        return slice(first - self.call.start, max(first, self.stop) - self.call.start)

    @property
    def is_final(self) -> bool:
        """Whether it yields hidden states that the caller asked for."""
        return self.phase is not Phase.PROBE and self.start + self.repeated < self.stop

    def keeping_queries(self, start: int, stop: int, layers: Collection[int]) -> "Chunk":
        """Have the pass return the queries of `layers`, for those of its tokens that lie from `start` to `stop`."""
        positions = range(max(start, self.start), min(stop, self.stop))
        return self._replace(query_positions=positions, query_layers=layers) if positions else self

    def joined_steps(self) -> list[Step]:
        """Join the steps under a sliding span. Each query still sees what it would have seen in its own step."""
        joined = self.steps[:1]
        for step in self.steps[1:]:
            if (last := joined[-1]).reach == step.reach and not step.choice and self.phase is not Phase.PROBE:
                joined[-1] = replace(last, count=last.count + step.count, cuts=(*last.cuts, step.start), _tables={})
            else:
                joined.append(step)
        return joined
