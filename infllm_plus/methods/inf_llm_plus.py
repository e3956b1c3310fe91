"""`inf-llm-plus`: all layers attend to the initial tokens, one shared selection of blocks, and the window.

A text is prefilled under a sliding window. Its question then runs twice: a probe pass yields the queries that select
the blocks, the layers are restored, and the question runs again with those blocks in view.

The blocks in host memory, each [2, KV heads, block size, head_dim], come from InfLLM (arXiv 2402.04617). Selecting
once for all layers, by the queries [tokens, head_dim] of a few retrieval heads, comes from QRHead (arXiv 2506.09944).
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from infllm_plus.config import Sizes
from infllm_plus.index.heads import Queries, join_queries
from infllm_plus.index.index import Index
from infllm_plus.memory.allocation import Held
from infllm_plus.methods.context import Context
from infllm_plus.methods.method import Method
from infllm_plus.methods.selector import Selector
from infllm_plus.methods.span import SpanLayer
from infllm_plus.methods.step import Call, Chunk, Phase, Step
from infllm_plus.search.search import search_stored


class InfLLMPlus(Method):
    make_layer = SpanLayer
    has_one_span = stores_blocks = selects_by_heads = True
    stored_settings = (*Method.stored_settings, "kv_dtype")

    def __init__(self, setup: Context) -> None:
        super().__init__(setup)
        self.index: Index = Index(setup.retriever, setup.allocator, setup.backend)
        self.selector = Selector(setup.retriever, setup.allocator)
        # During a probe pass: the layers as they were before it, and its queries so far.
        self._snapshots: tuple[Any, ...] = ()
        self._probed: tuple[Mapping[int, Queries], ...] = ()

    @staticmethod
    def positions_used(sizes: Sizes) -> int:
        return sizes.span

    def check(self, call: Call) -> None:
        if self.setup.config.question_first and not call.question_tokens and self._probe_start(call) < call.prompt_end:
            self.selector.check_initial_queries(call.start)

    def needs_heads(self, call: Call) -> bool:
        renews = call.stop > call.prompt_end and self.selector.must_choose(call.stop)
        return renews or self._probe_start(call) < call.prompt_end or call.final_length > self.setup.sizes.span

    def begin(self, call: Call, inputs: Tensor) -> Phase | None:
        self.index.extend(inputs)
        if not call.is_decoding:
            self.index.index_words(call.spelling or self.setup.spelling)
        if call.start < (probe := self._probe_start(call)):
            self.selector.slide(call.start)
            if probe == call.prompt_end and not call.read_only:
                self.selector.slide(self._question_start(call), call.prompt_end)
        return self._enter(call, call.start)

    def next_chunk(self, call: Call, phase: Phase, position: int, most_tokens: int) -> Chunk:
        selector, retriever = self.selector, self.setup.retriever
        if phase is Phase.DECODE:
            chunk = Chunk.of(phase, self._steps_under_selection(call, position), most_tokens)
            first, renew_at = selector.first_renewing_token, selector.state.renew_at
            renews = first is not None and renew_at is not None and selector.must_choose(renew_at)
            return chunk.keeping_queries(first or 0, chunk.stop, retriever.layers) if renews else chunk
        if position < (probe := self._probe_start(call)):
            steps = self._prefill_steps(call, position, self._step_ends(call, position, probe), most_tokens)
            # The initial tokens may be read before the heads are known, so every layer that could hold one keeps them.
            return Chunk.of(phase, steps, most_tokens).keeping_queries(0, self.setup.initial_queries, retriever.ropes)
        own = replace(call, undo_from=probe) if phase is Phase.PROBE else call
        question = [
            Step(own, start, stop - start, call.prompt_end, selector.state.choice)
            for start, stop in pairwise([position, *self._step_ends(call, position, call.prompt_end)])
        ]
        question[-1].evicts = phase is not Phase.PROBE
        chunk = Chunk.of(phase, question, most_tokens)
        return chunk.keeping_queries(probe, call.prompt_end, retriever.layers) if phase is Phase.PROBE else chunk

    def advance(self, call: Call, chunk: Chunk, queries: Mapping[int, Queries]) -> tuple[Phase | None, int]:
        if chunk.phase is Phase.PROBE:
            self._probed += (queries,)
            return (Phase.PROBE, chunk.stop) if chunk.stop < call.prompt_end else self._select(call)
        if chunk.phase is Phase.DECODE and self.may_wait_after(chunk):
            self.index.ids.settle()
        if queries and chunk.phase is Phase.DECODE:
            self.selector.history.add_waiting(chunk.query_positions.start, queries)
        elif queries:
            states = {layer: own.states for layer, own in queries.items()}
            self.selector.initial_queries = self.selector.initial_queries.extended(chunk.start, states)
        return self._enter(call, chunk.stop), chunk.stop

    def next_renewal(self, position: int) -> int | None:
        renew_at = self.selector.state.renew_at
        return renew_at and max(renew_at, position + 1)

    def may_wait_after(self, chunk: Chunk) -> bool:
        """Only after the first token under a new selection, for which the host has just had to wait anyway."""
        state = self.selector.state
        return state.start == chunk.start if state.choice and state.renew_at else super().may_wait_after(chunk)

    @property
    def searchable(self) -> dict[int, SpanLayer]:
        return {number: layer for number, layer in enumerate(self.layers) if isinstance(layer, SpanLayer)}

    @property
    def holds_selection(self) -> bool:
        return bool(self.selector.state.choice)

    @property
    def is_answering(self) -> bool:
        return bool(self.selector.state.choice or self.selector.state.renew_at)

    def _enter(self, call: Call, position: int) -> Phase | None:
        """Do what is due before the token at `position`."""
        if position < call.prompt_end and position == self._probe_start(call):
            self._snapshots = tuple(layer.snapshot(position) for layer in self.layers)
            return Phase.PROBE
        if call.prompt_end <= position < call.stop and position == self.selector.state.renew_at:
            self.selector.renew(self.searchable, position, call.report)
        return self._phase_at(call, position)

    def _select(self, call: Call) -> tuple[Phase | None, int]:
        """Undo the probe pass, and select by its queries. The question then runs again from its start."""
        for layer, snapshot in zip(self.layers, self._snapshots, strict=True):
            layer.restore(snapshot)
        queries = {layer: join_queries(own[layer] for own in self._probed) for layer in self._probed[0]}
        self._snapshots = self._probed = ()
        if call.report_queries:
            call.report_queries(queries)
        wanted, start = call.search_only, self._probe_start(call)
        within = wanted.within if wanted else range(start)
        question = call.question(range(start, call.prompt_end), within, self.setup.config, self.setup.sizes)
        if wanted:
            wanted.found.extend(search_stored(self.index, queries, self.searchable, question, wanted.tokens))
            return None, call.stop
        self.selector.select(self.index, queries, self.searchable, question, call.report)
        return Phase.PREFILL, start

    def _question_start(self, call: Call) -> int:
        length = 0 if call.read_only else call.question_tokens or self.setup.sizes.exc_block_size
        return max(call.start, call.prompt_end - length)

    def _probe_start(self, call: Call) -> int:
        """The start of the question's first step that cannot see all blocks; with none, the prompt's end."""
        start = self._question_start(call)
        if call.search_only:
            return start
        edges = [start, *self._step_ends(call, start, call.prompt_end)]
        return next((edge for edge in edges if self.selector.must_choose(edge)), call.prompt_end)

    def _step_ends(self, call: Call, position: int, end: int) -> Iterator[int]:
        """Steps are counted back from the question's start and from the prompt's end, so both lie on an edge."""
        question, size = self._question_start(call), self.setup.sizes.exc_block_size
        while position < end:
            position += ((question if position < question else call.prompt_end) - position - 1) % size + 1
            yield position

    def _steps_under_selection(self, call: Call, start: int) -> Iterator[Step]:
        """Decoded tokens share a step until a block is evicted, so that each sees what it would see alone."""
        sizes, state = self.setup.sizes, self.selector.state
        end = min(call.stop, state.renew_at or call.stop)
        while start < end:
            stop = min(end, sizes.block_start(sizes.evicted_blocks(start) + 1) + sizes.n_local)
            for step in self._decoding_steps(call, start, stop, sizes.exc_block_size):
                step.choice = state.choice
                yield step
            start = stop

    def crop(self, length: int) -> None:
        super().crop(length)
        self.index.truncate(length)
        self.selector.crop(length)

    def fork(self) -> "InfLLMPlus":
        twin = super().fork()
        twin.index, twin.selector = self.index.fork(), self.selector.fork()
        return twin

    def export(self) -> dict[str, Tensor]:
        return self.index.export() | self.selector.initial_queries.export() | super().export()

    def load(self, tensors: Mapping[str, Tensor], length: int, devices: Sequence[torch.device]) -> None:
        super().load(tensors, length, devices)
        self.index.load(tensors, length)
        self.selector.initial_queries = self.selector.initial_queries.restored(tensors, self.setup.retriever)

    def held(self) -> Iterator[Held]:
        yield from super().held()
        yield from self.index.held()
        yield from self.selector.held()
