"""`inf-llm-plus`: ordinary causal attention over the initial tokens, the selected blocks and the window.

The span lies ready in one buffer. Window keys are rotated once, to their true positions, and the initial tokens and
the blocks to the positions just before them. Rotation is relative, so that equals numbering the span from zero.
"""

from collections.abc import Iterator, Mapping
from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.memory.allocation import Held, Tally
from infllm_plus.memory.block_cache import BlockCache
from infllm_plus.memory.buffer import TokenBuffer
from infllm_plus.memory.encoding import decode
from infllm_plus.memory.index import TokenIndex
from infllm_plus.memory.tiers import Tiers
from infllm_plus.methods.setup import LayerSetup, Setup
from infllm_plus.methods.step import Ballot, Choice, Step
from infllm_plus.ops.partial import Band, Scoring, with_sinks
from infllm_plus.rope import Rope

_BLOCKS_INDEXED_AT_ONCE = 64


class _Layout(NamedTuple):
    """What the span buffer holds before the window."""

    rope: Rope
    start: int
    choice: Choice | None


class SpanLayer:
    def __init__(self, setup: Setup, layer: LayerSetup) -> None:
        sizes = setup.sizes
        self._setup = setup
        self._layer = layer
        self._tiers = Tiers(sizes, setup.ledger, setup.config.kv_dtype, lead=sizes.lead)
        self._span_keys = TokenBuffer(sizes.span)
        self._layout: _Layout | None = None
        self._cache = self._empty_cache()
        self.index = TokenIndex(setup.ledger) if layer.votes else None

    def attend(self, step: Step, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        sizes, tiers = self._setup.sizes, self._tiers
        rope = self._layer.rope_for(min(step.reach, sizes.span))
        self._arrange(step, _Layout(rope, tiers.values.start, step.choice))
        tiers.append(keys, values)
        self._span_keys.append(step.rotate(rope, keys, step.start))

        result = self._setup.backend(queries).attend(
            step.rotate(rope, queries, step.start),
            self._span_keys.view(),
            tiers.values.view(),
            Band(step.start - tiers.values.start, self._layer.window),
            scoring,
        )
        if step.ballots is not None and self.index is not None:
            voters = step.rotate_against_unrotated(rope, queries, sizes.n_local - 1)
            step.ballots[self._layer.number] = Ballot(voters.clone(), scoring.scale)

        if step.evicts and (evicted_keys := tiers.evict()) is not None:
            if tiers.rounds:
                rounded = evicted_keys.movedim(0, 1).flatten(1, 2)
                first = tiers.keys.start - rounded.shape[1]
                self._span_keys.view(first, tiers.keys.start).copy_(step.rotate(rope, rounded, first))
            self._span_keys.drop_before(tiers.values.start)
            self._cache.reserve(tiers.store, keys.device)
            if self.index is not None:
                self.index.extend(evicted_keys)
        return with_sinks(result, scoring).output

    def block_products(self, queries: Tensor) -> Iterator[Tensor]:
        """For each KV head, every evicted block's best product: [blocks, the heads that share it, queries]."""
        assert self.index is not None
        queries = queries.to(self._tiers.keys.view().device)
        return self.index.block_logits(queries, self._setup.backend(queries))

    def stored(self) -> tuple[int, Tiers]:
        """The layer's number and its tokens, for a user's block scorer to read."""
        return self._layer.number, self._tiers

    def _arrange(self, step: Step, wanted: _Layout) -> None:
        """Bring the span before the step up to date. Nothing is done between one eviction or vote and the next."""
        previous, self._layout, tiers = self._layout, wanted, self._tiers
        if wanted == previous or not step.start:
            return
        if previous is None or previous.rope is not wanted.rope:
            previous = None
            window = step.rotate(wanted.rope, tiers.keys.view(), tiers.keys.start)
            self._span_keys.refill(window, tiers.keys.start, start=wanted.start)
        if tiers.initial is None:
            return
        far = tiers.initial
        # While the span only slides, its blocks already lie where they were as part of the window.
        if previous is None or previous.choice or wanted.choice:
            far = torch.cat([far, self._fetch(step, is_new=previous is None or previous.choice != wanted.choice)], 2)
        stop = wanted.start + far.shape[2]
        self._span_keys.view(stop=stop).copy_(step.rotate(wanted.rope, far[0], wanted.start))
        tiers.values.view(stop=stop).copy_(far[1])

    def _fetch(self, step: Step, is_new: bool) -> Tensor:
        store, fetched = self._tiers.store, Tally()
        blocks = step.choice.blocks if step.choice else range(max(0, len(store) - self._setup.sizes.topk), len(store))
        states = self._cache.fetch(store, blocks, self._tiers.keys.view(), fetched)
        step.call.tally.misses += fetched.misses
        if is_new:  # Moving a held selection along is no new use of its blocks.
            step.call.tally.hits += fetched.hits
            if step.choice:
                self._cache.table.credit(*step.choice)
        return states

    def _empty_cache(self) -> BlockCache:
        return BlockCache(self._setup.sizes.max_cached_block, self._setup.config, self._setup.host)

    def crop_obstacle(self, length: int) -> str | None:
        return None

    def crop(self, length: int) -> None:
        if not self._tiers.crop(length):
            self._span_keys.truncate(min(length, self._span_keys.end))
            return
        self._layout = None
        self._span_keys = TokenBuffer(self._setup.sizes.span)
        self._cache.table.forget_from(len(self._tiers.store))
        if self.index is not None:
            self.index.truncate(len(self._tiers.store))

    def fork(self) -> "SpanLayer":
        twin = copy(self)
        twin._tiers, twin._span_keys, twin._cache = self._tiers.fork(), self._span_keys.fork(), self._empty_cache()
        twin.index = self.index and self.index.fork()
        return twin

    def export(self) -> dict[str, Tensor]:
        return self._tiers.export()

    def restore(self, tensors: Mapping[str, Tensor], length: int, device: torch.device) -> None:
        self._tiers.restore(tensors, device)
        if self.index is not None:
            for blocks in self._tiers.store.pieces(_BLOCKS_INDEXED_AT_ONCE):
                self.index.extend(decode(blocks[:, 0].to(device), self._tiers.dtype))

    def held(self) -> Iterator[Held]:
        for part in (self._tiers, self._span_keys, self._cache, self.index):
            if part is not None:
                yield from part.held()
