"""Runs a chunk through the stock decoder with the model's own attention, for a type that only watches it."""

from collections.abc import Callable, Collection
from contextlib import suppress

import torch
from torch import Tensor

from infllm_plus.engine.batch import Part
from infllm_plus.engine.finite import sample
from infllm_plus.engine.patch import Patch
from infllm_plus.engine.sequence import Output
from infllm_plus.index.heads import Queries
from infllm_plus.methods.reread import Reread
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.models.own_attention import decode_as_stock, rotated_first
from infllm_plus.models.placement import input_device

# Gets a layer's number, its unrotated queries and keys, each [rows, heads, tokens, head_dim], and its scale.
Listener = Callable[[int, Tensor, Tensor, float], None]


class DeepEnough(Exception):
    """Ends a pass, since later layers cannot change what the earlier ones saw."""


class StockRunner:
    """The model's own cache holds one sequence, so a batch has one part."""

    def __init__(self, patch: Patch, every_layer: bool) -> None:
        self._patch, self._every_layer = patch, every_layer

    def run(self, batch: list[Part]) -> list[Output]:
        [part] = batch
        return [self._watch(part) if part.chunk.query_layers else self._read(part)]

    def _watch(self, part: Part) -> Output:
        chunk, seen = part.chunk, dict[int, Queries]()
        assert chunk.rows is not None

        def keep(layer: int, queries: Tensor, keys: Tensor, scale: float) -> None:
            first = chunk.query_positions.start
            seen[layer] = (
                Queries(keys, scale) if chunk.wants_keys else Queries(queries[0, :, first:], scale, keys[0, :, first:])
            )

        samples = watch_layers(self._patch, chunk.rows, chunk.query_layers, keep)
        return Output(part.sequence, chunk, [seen[max(seen)].states], None, seen, samples)

    def _read(self, part: Part) -> Output:
        patch, chunk, method = self._patch, part.chunk, part.sequence.method
        assert isinstance(method, Reread)
        is_own = chunk.rows is None  # Otherwise the cache only catches up with earlier tokens.
        inputs = (part.inputs[None] if chunk.rows is None else chunk.rows).to(input_device(patch.decoder))
        samples: list[Tensor] | None = None if is_own and chunk.call.is_decoding else []

        def observe(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> None:
            if samples is not None:
                samples.append(sample(*(states[0, :, -queries.shape[2] :] for states in (keys, values))))

        cache, cached = method.cache.take()
        result = decode_as_stock(patch.stock, patch.decoder, inputs, observe, cache, True, self._every_layer and is_own)
        method.cache.stock, method.cache.length = result[CACHE_ARGUMENT], cached + inputs.shape[1]
        states = [None if own is None else own[0] for own in (result.last_hidden_state, *(result.hidden_states or ()))]
        return Output(part.sequence, chunk, states, type(result), {}, samples)


def watch_layers(patch: Patch, rows: Tensor, layers: Collection[int], listener: Listener) -> list[Tensor]:
    """Run ids [rows, tokens] as far as the last of `layers`. Returns each layer's samples, for finding a NaN."""
    decoder, samples, last = patch.decoder, [], max(layers)

    def observe(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> None:
        samples.append(sample(*(states[:, 0].flatten(0, 1)[None] for states in (keys, values))))
        if layer in layers:
            with torch.autocast(queries.device.type, enabled=False):
                rope = patch.setup.layers[layer].rope_for(1)
                queries, keys = (rope.unrotate(rotated_first(decoder.config, own)) for own in (queries, keys))
                listener(layer, queries.to(values.dtype), keys.to(values.dtype), scale)
        if layer == last:
            raise DeepEnough

    with suppress(DeepEnough):
        decode_as_stock(patch.stock, decoder, rows.to(input_device(decoder)), observe)
    return samples
