"""`inf-llm` (Xiao et al. 2024, arXiv 2402.04617): at every step, each layer selects blocks for itself.

A block is represented by the mean key of its `repr_topk` most attended tokens, [blocks, heads, head_dim]. The step's
mean query ranks the blocks by those. Its queries, [heads, tokens, head_dim], then attend to the window at true
distances, and to the initial tokens and the best `topk` blocks all at the distance `n_local - 1`.
"""

from collections.abc import Iterator, Mapping
from copy import copy

import torch
from torch import Tensor

from infllm_plus.memory.allocation import Held
from infllm_plus.memory.block_cache import BlockCache
from infllm_plus.memory.buffer import TokenBuffer, planned_capacity
from infllm_plus.memory.slabs import Slabs, slabs_bytes
from infllm_plus.memory.tiers import Tiers, block_bytes, window_tokens
from infllm_plus.methods.context import Context, LayerSetup
from infllm_plus.methods.far import at_distance
from infllm_plus.methods.layer import HeadShape, Layer, Stored
from infllm_plus.methods.method import Method
from infllm_plus.methods.representatives import best_blocks, similarities
from infllm_plus.methods.step import Step
from infllm_plus.ops.partial import Band, Group, Scoring


class InfLLM(Method):
    stores_blocks = selects_at_each_step = True
    stored_settings = (*Method.stored_settings, "kv_dtype", "repr_topk", "perhead")

    @staticmethod
    def make_layer(setup: Context, layer: LayerSetup) -> Layer:
        return InfLLMLayer(setup, layer)


class InfLLMLayer(Layer):
    def __init__(self, setup: Context, layer: LayerSetup) -> None:
        self._setup = setup
        self._layer = layer
        self._tiers = Tiers(setup.sizes, setup.allocator, setup.config.kv_dtype)
        self._scores = TokenBuffer(window_tokens(setup.sizes))  # The attention received: [heads, tokens, 1].
        self._representatives = Slabs(setup.allocator, is_index=True)  # Entries are [heads, head_dim].
        self._caches: list[BlockCache] = []
        self._scores_before: dict[int, tuple[int, Tensor]] = {}  # For each draft token, so that it can be undone.

    def attend(self, step: Step, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        sizes, tiers, backend = self._setup.sizes, self._tiers, self._setup.backend(queries)
        rope, distance = self._layer.rope_for(sizes.n_local), sizes.n_local - 1
        self._remember_scores(step)
        tiers.append(keys, values)
        self._scores.append(queries.new_zeros(queries.shape[0], step.count, 1, dtype=torch.float32))

        first = max(0, step.start - distance)
        near_queries = step.rotate(rope, queries, step.start)
        near_keys = step.rotate(rope, tiers.keys.view(first), first)
        near_band = Band(step.start - first, sizes.n_local)
        groups = [Group(near_queries, near_keys, tiers.values.view(first), near_band, scoring)]

        selection = None
        if step.stop > sizes.n_local:
            far_queries = step.rotate_against_unrotated(rope, queries, distance)
            far = [self._far_on_device(step)]
            if sizes.topk and len(tiers.store):
                selection = self._select(step, far_queries)
                block_keys, block_values = self._fetch(step, selection, keys).unbind()
                far.insert(0, (block_keys, block_values, Band(block_keys.shape[1])))
            groups += [at_distance(far_queries, *group, scoring, distance) for group in far]

        credited = selection if self._setup.config.cache_strategy == "lru-s" else None
        output, masses = backend.attend_and_score(groups, scored=2 if credited else 1)
        self._scores.view(first).add_(masses[0].unsqueeze(-1))
        if credited:
            self._credit(credited, masses[1])
        self._evict(step)
        return output

    def _far_on_device(self, step: Step) -> tuple[Tensor, Tensor, Band]:
        """The initial tokens, and those that have left the window but are not yet evicted."""
        tiers, n_local = self._tiers, self._setup.sizes.n_local
        keys, values = tiers.keys.view(stop=step.stop - n_local), tiers.values.view(stop=step.stop - n_local)
        if tiers.initial is not None:
            keys, values = torch.cat([tiers.initial[0], keys], 1), torch.cat([tiers.initial[1], values], 1)
        return keys, values, Band(keys.shape[1] + n_local - step.count, nearest=n_local)

    def _select(self, step: Step, far_queries: Tensor) -> list[list[int]]:
        """The blocks for each query head under `perhead`, and otherwise one list for all."""
        similarity = similarities(self._representatives, far_queries.mean(1, dtype=torch.float32))
        if not self._setup.config.perhead:
            similarity = self._setup.sum_over_ranks(similarity.sum(0, keepdim=True))
        selection = best_blocks(similarity, self._setup.sizes.topk)
        if step.call.report:
            for blocks, scores in zip(selection, similarity, strict=True):
                ranges = self._setup.sizes.ranges(blocks)
                step.call.report(step.start, self._layer.number, ranges, scores[blocks].tolist(), None)
        return selection

    def _fetch(self, step: Step, selection: list[list[int]], like: Tensor) -> Tensor:
        fetched = [
            cache.fetch(self._tiers.store, blocks, like, step.call.tally)
            for cache, blocks in zip(self._caches_for(len(selection)), selection, strict=True)
        ]
        return fetched[0] if len(fetched) == 1 else torch.cat(fetched, 1)

    def _caches_for(self, selectors: int) -> list[BlockCache]:
        """The cache for each list of selected blocks. Under `perhead`, the heads of one KV head share theirs."""
        if not self._caches:
            setup, kv_heads = self._setup, self._tiers.store.like.shape[1]
            parts = [slice(head, head + 1) for head in range(kv_heads)] if setup.config.perhead else [slice(None)]
            self._caches = [BlockCache(setup.sizes.max_cached_block, setup.config, setup.host, part) for part in parts]
        return [self._caches[selector * len(self._caches) // selectors] for selector in range(selectors)]

    def _credit(self, selection: list[list[int]], mass: Tensor) -> None:
        masses = mass.view(len(selection), -1, len(selection[0]), self._setup.sizes.block_size).sum((1, 3)).tolist()
        by_cache: dict[BlockCache, tuple[list[int], list[float]]] = {cache: ([], []) for cache in self._caches}
        for cache, blocks, block_masses in zip(self._caches_for(len(selection)), selection, masses, strict=True):
            by_cache[cache][0].extend(blocks)
            by_cache[cache][1].extend(block_masses)
        for cache, credits in by_cache.items():
            cache.table.credit(*credits)

    def _evict(self, step: Step) -> None:
        if not self._tiers.must_evict:
            return
        backend = self._setup.backend(self._tiers.keys.like)
        keys = self._tiers.keys_of(self._tiers.evict(backend, step.call.final_length))
        blocks, kv_heads, block_size, head_dim = keys.shape
        stop = self._tiers.keys.start
        scores = self._scores.view(stop - blocks * block_size, stop).view(-1, blocks, block_size).transpose(0, 1)
        best = scores.topk(self._setup.sizes.repr_topk).indices.reshape(blocks, kv_heads, -1, 1)
        chosen = keys.gather(2, best.expand(-1, -1, -1, head_dim)).view(blocks, scores.shape[1], -1, head_dim)
        self._representatives.extend(chosen.float().mean(2).to(keys.dtype))
        self._scores.drop_before(stop)
        for cache in self._caches_for(scores.shape[1]):
            cache.reserve(self._tiers.store, keys.device)

    def _remember_scores(self, step: Step) -> None:
        undo_from = step.call.undo_from
        if undo_from is None or step.start < undo_from:
            self._scores_before = {}
        elif step.start:
            kept = {position: saved for position, saved in self._scores_before.items() if position >= undo_from}
            self._scores_before = kept | {step.start: (self._scores.start, self._scores.view().clone())}

    def crop_obstacle(self, length: int) -> str | None:
        if length in self._scores_before:
            return None
        return "inf-llm has added those tokens' attention to its scores, and cannot take it back"

    def crop(self, length: int) -> None:
        first, scores = self._scores_before[length]
        self._scores_before = {position: saved for position, saved in self._scores_before.items() if position < length}
        self._scores.refill(scores, first)
        self._tiers.crop(length)
        self._representatives.truncate(len(self._tiers.store))
        for cache in self._caches:
            cache.table.forget_from(len(self._tiers.store))

    def fork(self) -> "InfLLMLayer":
        twin = copy(self)
        twin._tiers, twin._scores, twin._caches = self._tiers.fork(), self._scores.fork(), []
        twin._representatives = self._representatives.fork()
        return twin

    def export(self) -> dict[str, Tensor]:
        tensors = self._tiers.export() | {"scores": self._scores.view().clone()}
        if len(self._representatives):
            tensors["representatives"] = torch.cat(list(self._representatives.pieces()))
        return tensors

    def load(self, tensors: Mapping[str, Tensor], length: int, device: torch.device) -> None:
        self._tiers.load(tensors, device)
        self._scores.refill(tensors["scores"].to(device), self._tiers.keys.start)
        if len(self._tiers.store):
            self._representatives.extend(tensors["representatives"].to(device))

    def held(self) -> Iterator[Held]:
        for part in (self._tiers, self._scores, self._representatives):
            yield from part.held()
        for cache in self._caches:
            yield from cache.held()
        yield from (Held(scores, on_device=True) for _, scores in self._scores_before.values())

    def planned_bytes(self, shape: HeadShape, tokens: int) -> Stored:
        sizes, blocks = self._setup.sizes, self._setup.sizes.evicted_blocks(tokens)
        waiting = planned_capacity(tokens, window_tokens(sizes), slides=blocks > 0)
        block = block_bytes(sizes, shape.kv_heads * shape.head_dim, shape.dtype, self._setup.config.kv_dtype)
        return Stored(
            2 * (waiting + sizes.n_init * (blocks > 0)) * shape.key_bytes
            + waiting * shape.heads * torch.float32.itemsize,
            sizes.max_cached_block * block if blocks else 0,
            slabs_bytes(blocks, shape.heads * shape.head_dim * shape.dtype.itemsize, is_index=True),
            slabs_bytes(blocks, block),
        )
