"""Passes that hold one decoded token of each sequence. Their shapes never change, so they can be compiled and replayed.

All bookkeeping comes before or after the decoder. Inside it, a layer is one backend op that finds its spans by address.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from infllm_plus.engine.batch import BatchAttention, Part
from infllm_plus.engine.patch import Patch
from infllm_plus.index.heads import Queries
from infllm_plus.memory.transfers import numbers_on
from infllm_plus.methods.dense import DenseLayer
from infllm_plus.methods.span import SpanLayer
from infllm_plus.models.attention_hook import decode_with
from infllm_plus.models.families import is_listed
from infllm_plus.ops.cards import is_nvidia
from infllm_plus.ops.partial import Scoring
from infllm_plus.ops.rope import Rope

_Layers = Sequence[SpanLayer | DenseLayer]


def decode_tokens(patch: Patch, batch: list[Part], ids: Tensor, positions: Tensor, attention: BatchAttention) -> Any:
    replays, decoder = patch.replays, patch.decoder
    decode: Callable[..., Any] = partial(decode_with, patch.stock, decoder)
    if patch.config.compile_decoding:
        from infllm_plus.engine.compiled import compile_decoder  # It registers an op with torch.

        decode = patch.compiled_decoder = patch.compiled_decoder or compile_decoder(patch.stock, decoder)
    work = [(cast(_Layers, part.sequence.method.layers), part.chunk.steps[0]) for part in batch]
    if not (all(step.start for _, step in work) and _can_be_addressed(patch, work[0][0], ids.device)):
        return decode(ids, positions, attention)

    spans = []
    for part, (layers, step) in zip(batch, work, strict=True):
        part.snapshots = [layer.snapshot(step.start) for layer in layers]
        with part.sequence.failing_alone():
            spans.append([layer.begin_token(step) for layer in layers])
        if part.sequence.error is not None:
            raise part.sequence.error  # The others are restored, and run again without it.
    for part in batch:
        part.snapshots = None  # The kernel writes straight into the buffers, so from here the pass cannot be undone.
    inputs = ids, positions, numbers_on(ids.device, [[addresses for _, addresses in own] for own in spans])

    def through_the_decoder(ids: Tensor, positions: Tensor, addresses: Tensor) -> tuple[Any, _Addressed]:
        attender = _Addressed(patch, [rope for rope, _ in spans[0]], addresses)
        return decode(ids, positions, attender), attender

    may_replay = is_nvidia(ids.device) and patch.config.cuda_graphs and is_listed(decoder.config)
    with replays.lock if may_replay else nullcontext():
        if may_replay:
            output, attender = replays.run(decoder, through_the_decoder, inputs)
        else:
            output, attender = through_the_decoder(*inputs)
        for part, (layers, step) in zip(batch, work, strict=True):
            with part.sequence.failing_alone():
                for layer in layers:
                    layer.finish(step)
        for number, queries in attender.queries.items():
            attention.keep_queries(number, *queries)
        attention.layers_seen = attender.layers_seen
        return type(output)(last_hidden_state=output.last_hidden_state.clone())


class _Addressed:
    """Attention by `addresses` [sequences, layers, fields]. A graph keeps this, so it must hold nothing of a cache."""

    def __init__(self, patch: Patch, ropes: Sequence[Rope], addresses: Tensor) -> None:
        self._patch, self._ropes, self._addresses = patch, ropes, addresses
        self.queries: dict[int, Queries] = {}
        self.layers_seen = 0
        retriever = patch.setup.retriever
        renewing = () if patch.setup.method.rereads else retriever.layers  # `reread` computes its queries anew.
        self._query_layers = retriever.ropes if patch.setup.initial_queries else renewing

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        setup, scoring = self._patch.setup, self._patch.with_slopes(scoring, queries)
        self.layers_seen += 1
        if layer in self._query_layers:
            self.queries[layer] = Queries(queries.clone(), scoring.scale)
        attend = setup.backend(queries).attend_tokens
        assert attend is not None
        return attend(queries, keys, values, self._addresses[:, layer], self._ropes[layer], scoring).transpose(0, 1)


def _can_be_addressed(patch: Patch, layers: _Layers, device: torch.device) -> bool:
    """Whether the decoding kernel can serve every layer: each keeps one buffer, on the device that has that kernel."""
    if not patch.setup.method.has_one_span or torch.is_autocast_enabled(device.type):
        return False
    if not all(layer.attends for layer in patch.setup.layers):  # A recurrent state has no fixed address.
        return False
    likes = {layer.like.shape[-1]: layer.like for layer in layers}.values()
    has_kernel = all(patch.setup.backend(like).attend_tokens is not None for like in likes)
    return has_kernel and all(layer.like.device == device for layer in layers)
