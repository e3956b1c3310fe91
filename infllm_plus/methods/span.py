"""The layer of `inf-llm-plus`: causal attention over the initial tokens, the selected blocks and the window.

The span lies ready in one buffer. Window keys are rotated once, to their true positions, and the initial tokens and
the blocks to the positions just before them. Rotation is relative, so that equals numbering the span from zero.
Repositioning the top block changes only how keys are rotated, not where they lie in the buffer.
"""

from collections.abc import Iterator, Mapping
from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.index.keys import KeyIndex
from infllm_plus.memory.allocation import Held, Tally
from infllm_plus.memory.block_cache import BlockCache
from infllm_plus.memory.buffer import TokenBuffer, planned_capacity
from infllm_plus.memory.slabs import slabs_bytes
from infllm_plus.memory.tiers import Tiers, block_bytes, window_tokens
from infllm_plus.methods.context import Context, LayerSetup
from infllm_plus.methods.layer import HeadShape, Layer, Stored
from infllm_plus.methods.step import Step
from infllm_plus.ops.backends import Backend
from infllm_plus.ops.partial import Partial, Scoring, with_sinks
from infllm_plus.ops.rope import Rope
from infllm_plus.ops.span import Span, token_addresses
from infllm_plus.ops.steps import Stairs, attend_step, concatenate, with_initial_tokens
from infllm_plus.search.blocks import Choice, Reposition

_BLOCKS_INDEXED_AT_ONCE = 64


class _Layout(NamedTuple):
    """What the span buffer holds, and at which positions."""

    rope: Rope
    start: int
    choice: Choice | None

    @property
    def reposition(self) -> Reposition | None:
        return self.choice.reposition if self.choice else None


class SpanLayer(Layer):
    def __init__(self, setup: Context, layer: LayerSetup) -> None:
        sizes = setup.sizes
        self._setup = setup
        self._layer = layer
        self._tiers = Tiers(sizes, setup.allocator, setup.config.kv_dtype, lead=sizes.lead)
        self._span_keys = TokenBuffer(sizes.span)
        self._layout: _Layout | None = None
        self._cache = self._empty_cache()
        self._index: KeyIndex | None = None

    @property
    def like(self) -> Tensor:
        return self._tiers.keys.like

    def attend(self, step: Step, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        if step.cuts:
            return self._attend_joined(step, queries, keys, values, scoring)
        output = self._setup.backend(queries).span_output(self._span(step, keys), queries, keys, values, scoring)
        self.finish(step)
        return output

    def _attend_joined(self, step: Step, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Write all the steps' tokens, offload all that will be due, and then let the span slide over them."""
        tiers, backend, span = self._tiers, self._setup.backend(queries), self._span(step, keys)
        queries = backend.append(span, queries, keys, values)
        # Before the attention, which may overwrite the values that have slid out of view.
        entries = tiers.offload(backend, step.call.final_length) if tiers.must_evict else None
        stairs = self._stairs(step, span.rope)
        if entries is not None and tiers.rounds:
            result = self._attend_while_rounding(step, span, stairs, entries, queries, scoring)
        else:
            result = backend.attend_steps(queries, span.keys, span.values, stairs, scoring)
        if entries is not None:
            self._finish_eviction(step, span.rope, entries)
        return with_sinks(result, scoring).output

    def _attend_while_rounding(
        self, step: Step, span: Span, stairs: Stairs, entries: Tensor, queries: Tensor, scoring: Scoring
    ) -> Partial:
        """Under `kv_dtype`, a step sees the blocks that were evicted before it as they are stored."""
        attend, evicted, results = self._setup.backend(queries).attend, self._setup.sizes.evicted_blocks, []
        first = rounded = evicted(step.start)
        for due, stair in zip(map(evicted, step.starts), with_initial_tokens(stairs, *span[:2]), strict=True):
            self._place_rounded(step, span.rope, entries[rounded - first : due - first], due)
            results.append(attend_step(attend, queries, span.keys, span.values, stair, span.window, scoring))
            rounded = due
        return concatenate(results)

    def _stairs(self, step: Step, rope: Rope) -> Stairs:
        sizes, tiers, device = self._setup.sizes, self._tiers, self.like.device
        firsts = tuple(max(0, sizes.block_start(sizes.evicted_blocks(start)) - sizes.lead) for start in step.starts)
        stairs = step.stairs([first - firsts[0] for first in firsts], device)._replace(window=self._layer.window)
        if tiers.initial is None or not sizes.n_init or firsts[0] == firsts[-1]:
            return stairs
        _, kv_heads, _, head_dim = tiers.initial.shape
        initial = tiers.initial.new_empty(2, kv_heads, len(firsts) * sizes.n_init, head_dim)
        target = Span(initial[0], initial[1], rope, step.table_of_runs(rope, device, firsts, sizes.n_init))
        self._setup.backend(initial).place(target, tiers.initial.unsqueeze(2).expand(-1, -1, len(firsts), -1, -1), None)
        return stairs._replace(initial=initial)

    def begin_token(self, step: Step) -> tuple[Rope, list[int]]:
        """Make room for a decoded token, and say where the decoding kernel finds the buffers. Then call `finish`."""
        tiers, rope, window = self._tiers, self._make_room(step, self.like), self._layer.window
        first = tiers.values.start if window is None else max(tiers.values.start, step.stop - window)
        buffers = self._span_keys.address(first), tiers.values.address(first), tiers.keys.address(step.start)
        return rope, token_addresses(*buffers, step.table(rope, self.like.device, step.start, 1), step.start - first)

    def _span(self, step: Step, like: Tensor) -> Span:
        tiers, rope = self._tiers, self._make_room(step, like)
        table, unrotated = step.table(rope, like.device, step.start, step.count), tiers.keys.view(step.start)
        return Span(self._span_keys.view(), tiers.values.view(), rope, table, unrotated, self._layer.window)

    def _make_room(self, step: Step, like: Tensor) -> Rope:
        """Arrange what the step sees, with room at the end for its own tokens."""
        tiers, rope = self._tiers, self._layer.rope_for(min(step.reach, self._setup.sizes.span))
        self._arrange(step, _Layout(rope, tiers.values.start, step.choice))
        for buffer in (self._span_keys, tiers.keys, tiers.values):
            buffer.extend(step.count, like)
        return rope

    def finish(self, step: Step) -> None:
        """Evict the blocks that are due."""
        assert self._layout is not None
        if step.evicts and self._tiers.must_evict:
            self._finish_eviction(step, self._layout.rope, self._tiers.offload(self.backend, step.call.final_length))

    def _finish_eviction(self, step: Step, rope: Rope, entries: Tensor) -> None:
        tiers = self._tiers
        tiers.drop_stored()
        self._span_keys.drop_before(tiers.values.start)
        if tiers.rounds:
            self._place_rounded(step, rope, entries, len(tiers.store))
        self._cache.reserve(tiers.store, self.like.device)
        self._update_index(entries)

    def _place_rounded(self, step: Step, rope: Rope, entries: Tensor, stop_block: int) -> None:
        """Under `kv_dtype`, overwrite the evicted blocks that stay in view with their rounded form, as if fetched."""
        sizes = self._setup.sizes
        kept, stop = entries[max(0, len(entries) - sizes.topk) :], sizes.block_start(stop_block)
        self._place(step, rope, stop - len(kept) * sizes.block_size, stop, kept.movedim(0, 2))

    @property
    def backend(self) -> Backend:
        return self._setup.backend(self.like)

    def index(self) -> KeyIndex:
        self._update_index()
        assert self._index is not None
        return self._index

    def window_keys(self, before: int) -> Tensor:
        return self._tiers.keys.view(max(self._tiers.keys.start, self._setup.sizes.n_init), before)

    def evicted_keys(self, blocks: int) -> Iterator[Tensor]:
        return map(self._tiers.keys_of, self._tiers.store.pieces(blocks))

    def _update_index(self, newest: Tensor | None = None) -> None:
        """Index the stored blocks that are not indexed yet. `newest` are the last of them, still on the device.

        Blocks that were evicted before the heads were known, or loaded from a file, come back from the store.
        """
        if self._index is None:
            self._index = self._setup.retriever.new_index(self._layer.number, self._setup.allocator)
        index, store = self._index, self._tiers.store
        if index is None or len(index) == len(store):
            return
        is_enough = newest is not None and len(index) + len(newest) == len(store)
        for entries in (
            [newest] if newest is not None and is_enough else store.pieces(_BLOCKS_INDEXED_AT_ONCE, first=len(index))
        ):
            index.extend(self._tiers.keys_of(entries), self.backend)

    def _arrange(self, step: Step, wanted: _Layout) -> None:
        """Bring the span before the step up to date. Nothing is done between one eviction or selection and the next."""
        previous, self._layout, tiers = self._layout, wanted, self._tiers
        if wanted == previous or not step.start:
            return
        if previous is None or previous.rope is not wanted.rope:
            previous = None
        if previous is None or previous.reposition != wanted.reposition:
            self._rotate_window(step, wanted)
        if tiers.initial is None:
            return
        first_block = wanted.start + self._setup.sizes.n_init
        self._place(step, wanted.rope, wanted.start, first_block, tiers.initial.unsqueeze(2))
        # While the span only slides, its blocks already lie where they were as part of the window.
        if previous is None or previous.choice or wanted.choice:
            pool, slots = self._load(step, is_new=previous is None or previous.choice != wanted.choice)
            moved, before = wanted.reposition or (0, 0)
            staying, window = len(slots) - moved, tiers.keys.start
            edge = window - moved * self._setup.sizes.block_size
            self._place(step, wanted.rope, first_block, edge, pool, slots[:staying])
            self._place(step, wanted.rope, edge, window, pool, slots[staying:], forward=max(0, before - window))

    def _rotate_window(self, step: Step, layout: _Layout) -> None:
        keys = self._tiers.keys
        self._span_keys.refill(step.rotate(layout.rope, keys.view(), keys.start), keys.start, start=layout.start)
        if layout.reposition and (passed := keys.view(stop=layout.reposition.before)).shape[1]:
            first = keys.start - layout.reposition.blocks * self._setup.sizes.block_size
            self._span_keys.view(keys.start, layout.reposition.before).copy_(step.rotate(layout.rope, passed, first))

    def _place(
        self,
        step: Step,
        rope: Rope,
        first: int,
        stop: int,
        entries: Tensor,
        slots: Tensor | None = None,
        forward: int = 0,
    ) -> None:
        """Write `entries` [2, KV heads, slots, block size, head_dim] to the span's tokens from `first` to `stop`.

        Their keys are rotated to the positions from `first + forward` on.
        """
        if first < stop:
            table = step.table(rope, entries.device, first + forward, stop - first)
            span = Span(self._span_keys.view(first, stop), self._tiers.values.view(first, stop), rope, table)
            self._setup.backend(self.like).place(span, entries, slots)

    def _load(self, step: Step, is_new: bool) -> tuple[Tensor, Tensor]:
        store, fetched = self._tiers.store, Tally()
        blocks = step.choice.blocks if step.choice else range(max(0, len(store) - self._setup.sizes.topk), len(store))
        pool, slots = self._cache.load(store, blocks, self.like.device, fetched)
        step.call.tally.misses += fetched.misses
        if is_new:  # After an eviction the same blocks are only written again, which counts as no hit.
            step.call.tally.hits += fetched.hits
            if step.choice:
                self._cache.table.credit(step.choice.blocks, step.choice.scores)
        return pool, slots

    def forget_cached_blocks(self) -> None:
        """So that a benchmark can time a selection whose every block is a miss."""
        self._cache.table.forget_from(0)

    def _empty_cache(self) -> BlockCache:
        return BlockCache(self._setup.sizes.max_cached_block, self._setup.config, self._setup.host)

    def crop(self, length: int) -> None:
        if not self._tiers.crop(length):
            self._span_keys.truncate(min(length, self._span_keys.end))
            return
        self._layout = None
        self._span_keys = TokenBuffer(self._setup.sizes.span)
        self._cache.table.forget_from(len(self._tiers.store))
        if self._index is not None:
            self._index.truncate(len(self._tiers.store))

    def fork(self) -> "SpanLayer":
        twin = copy(self)
        twin._tiers, twin._span_keys, twin._cache = self._tiers.fork(), self._span_keys.fork(), self._empty_cache()
        twin._index = None if self._index is None else self._index.fork()
        return twin

    def export(self) -> dict[str, Tensor]:
        return self._tiers.export()

    def load(self, tensors: Mapping[str, Tensor], length: int, device: torch.device) -> None:
        self._tiers.load(tensors, device)
        self._update_index()

    def held(self) -> Iterator[Held]:
        for part in (self._tiers, self._span_keys, self._cache, self._index):
            if part is not None:
                yield from part.held()

    def planned_bytes(self, shape: HeadShape, tokens: int) -> Stored:
        """Without the index, which depends on the heads of all layers."""
        sizes, blocks = self._setup.sizes, self._setup.sizes.evicted_blocks(tokens)
        keys = planned_capacity(tokens, window_tokens(sizes), slides=blocks > 0)
        values = planned_capacity(tokens, window_tokens(sizes) + sizes.lead, slides=blocks > sizes.topk)
        rotated = planned_capacity(tokens, sizes.span, slides=blocks > sizes.topk)
        block = block_bytes(sizes, shape.kv_heads * shape.head_dim, shape.dtype, self._setup.config.kv_dtype)
        window = (keys + values + rotated + 2 * sizes.n_init * (blocks > 0)) * shape.key_bytes
        return Stored(window, sizes.max_cached_block * block if blocks else 0, 0, slabs_bytes(blocks, block))
