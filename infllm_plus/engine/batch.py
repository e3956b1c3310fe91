"""One pass of the stock decoder, over the chunks of several sequences laid end to end."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from infllm_plus.engine.finite import sample
from infllm_plus.engine.patch import Patch
from infllm_plus.engine.sequence import Sequence
from infllm_plus.index.heads import Queries
from infllm_plus.methods.recurrent import Mixer, MixerLayer
from infllm_plus.methods.step import Chunk, Phase, Step
from infllm_plus.ops.partial import Scoring


@dataclass
class Part:
    """One sequence's share of a batch."""

    sequence: Sequence
    chunk: Chunk
    inputs: Tensor
    tokens: slice  # Where they lie in the pass.
    snapshots: list[Any] | None = field(default_factory=list)  # One for each layer reached; None if it cannot undo.

    @cached_property
    def steps(self) -> list[Step]:
        return self.chunk.steps if self.sequence.method.selects_at_each_step else self.chunk.joined_steps()


class BatchAttention:
    """What the attention hook calls in each layer. It hands each sequence's states to that sequence's own layer."""

    def __init__(self, patch: Patch, batch: list[Part]) -> None:
        self._patch, self._batch = patch, batch
        self.layers_seen = 0
        self.queries: list[dict[int, Queries]] = [{} for _ in batch]
        is_decoding = all(part.chunk.call.is_decoding for part in batch)
        self.samples: list[Tensor] | None = None if is_decoding else []

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """From [heads, the pass's tokens, head_dim] to [tokens, heads, head_dim]."""
        if self.samples is not None:
            self.samples.append(sample(keys, values))
        scoring, device = self._patch.with_slopes(scoring, queries), queries.device.type
        if not queries.dtype == keys.dtype == values.dtype:  # Norms under autocast return float32.
            queries, keys = queries.to(values.dtype), keys.to(values.dtype)
        self.keep_queries(layer, queries, scoring.scale, keys)
        states = (queries, keys, values)
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            results = [result for part in self._batch for result in _attend(part, layer, states, scoring)]
        self.layers_seen += 1
        return (results[0].contiguous() if len(results) == 1 else torch.cat(results)).type_as(queries)

    def mix(self, layer: int, inputs: Tensor, mixer: Mixer) -> Tensor:
        if self.samples is not None:
            self.samples.append(sample(inputs[None], inputs[None]))
        results = [_mix(part, layer, inputs[part.tokens], mixer) for part in self._batch]
        self.layers_seen += 1
        return results[0] if len(results) == 1 else torch.cat(results)

    def keep_queries(self, layer: int, queries: Tensor, scale: float, keys: Tensor | None = None) -> None:
        for part, kept in zip(self._batch, self.queries, strict=True):
            if layer in part.chunk.query_layers:
                wanted, shift = part.chunk.query_positions, part.tokens.start - part.chunk.start
                own = slice(wanted.start + shift, wanted.stop + shift)
                is_unmarked = part.chunk.phase is Phase.PROBE and part.chunk.call.question_tokens is None
                own_keys = keys[:, own].clone() if is_unmarked and keys is not None else None
                kept[layer] = Queries(queries[:, own].clone(), scale, own_keys)


def _mix(part: Part, number: int, inputs: Tensor, mixer: Mixer) -> Tensor:
    """Run a recurrent layer for one sequence. An error leaves its state as it was, so the pass can be tried again."""
    if part.sequence.error is not None or part.snapshots is None:
        return torch.zeros_like(inputs)
    layer = cast(MixerLayer, part.sequence.method.layers[number])
    part.snapshots.append(layer.snapshot(part.chunk.start))
    return layer.mix(part.chunk, inputs, mixer)


def _attend(part: Part, number: int, states: tuple[Tensor, ...], scoring: Scoring) -> list[Tensor]:
    """[tokens, heads, head_dim] for each step. A sequence that has failed gets zeros, so that the others can go on."""
    layer, shift, results = part.sequence.method.layers[number], part.tokens.start - part.chunk.start, []
    try:
        if part.sequence.error is None and part.snapshots is not None:
            part.snapshots.append(layer.snapshot(part.chunk.start))
            for step in part.steps:
                is_all, first = step.count == states[0].shape[1], step.start + shift
                queries, keys, values = states if is_all else (own.narrow(1, first, step.count) for own in states)
                results.append(layer.attend(step, queries, keys, values, scoring).transpose(0, 1))
            return results
    except Exception as error:
        part.sequence.fail(error)
    return [torch.zeros_like(states[0][:, part.tokens]).transpose(0, 1)]
