"""`stream-llm` (Xiao et al. 2023) and `infinite-lm` (Han et al. 2023): a window and the initial tokens, no more.

Attention likes to rest on a text's first tokens, and a sliding window breaks down once it drops them. So a layer keeps
their keys and values, [KV heads, n_init, head_dim], beside the window's, [KV heads, n_local, head_dim], and forgets
the rest. The two types differ only in the positions that the initial tokens get.
"""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from infllm_plus.config import Sizes
from infllm_plus.memory.allocation import Held
from infllm_plus.memory.buffer import TokenBuffer, planned_capacity
from infllm_plus.methods.context import Context, LayerSetup
from infllm_plus.methods.dense import DenseLayer
from infllm_plus.methods.far import at_distance
from infllm_plus.methods.layer import HeadShape, Layer, Stored
from infllm_plus.methods.method import Method
from infllm_plus.methods.step import Step
from infllm_plus.ops.partial import Band, Partial, Scoring, merge, with_sinks
from infllm_plus.ops.rope import Rope


class StreamLLM(Method):
    """The initial tokens stand in order, just before the window."""

    @staticmethod
    def make_layer(setup: Context, layer: LayerSetup) -> Layer:
        return StreamingLayer(setup, layer, keeps_order=True)

    @staticmethod
    def positions_used(sizes: Sizes) -> int:
        return sizes.n_local + sizes.n_init


class InfiniteLM(Method):
    """The initial tokens all stand at the distance `n_local - 1`."""

    @staticmethod
    def make_layer(setup: Context, layer: LayerSetup) -> Layer:
        return StreamingLayer(setup, layer, keeps_order=False)


class StreamingLayer(Layer):
    def __init__(self, setup: Context, layer: LayerSetup, keeps_order: bool) -> None:
        self._setup = setup
        self._rope_for = layer.rope_for
        self._keeps_order = keeps_order
        self._window = DenseLayer(setup, replace(layer, window=setup.sizes.n_local))
        self._initial_keys = TokenBuffer(setup.sizes.n_init)
        self._initial_values = TokenBuffer(setup.sizes.n_init)

    def attend(self, step: Step, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        sizes = self._setup.sizes
        rope = self._rope_for(sizes.n_init + sizes.n_local)
        if step.start < sizes.n_init:
            initial = keys[:, : sizes.n_init - step.start]
            self._initial_keys.append(step.rotate(rope, initial, step.start) if self._keeps_order else initial)
            self._initial_values.append(values[:, : initial.shape[1]])
        result = self._window.attend_near(step, rope, queries, keys, values, scoring)
        if sizes.n_init and step.stop > sizes.n_local:
            result = merge(result, self._attend_initial(step, rope, queries, scoring))
        return with_sinks(result, scoring).output

    def _attend_initial(self, step: Step, rope: Rope, queries: Tensor, scoring: Scoring) -> Partial:
        sizes, backend = self._setup.sizes, self._setup.backend(queries)
        keys, values = self._initial_keys.view(), self._initial_values.view()
        band = Band(step.start, nearest=sizes.n_local)
        if not self._keeps_order:
            queries = step.rotate_against_unrotated(rope, queries, sizes.n_local - 1)
            return backend.attend_group(at_distance(queries, keys, values, band, scoring, sizes.n_local - 1))

        position = sizes.n_local + sizes.n_init - 1
        if scoring.slopes is None:
            return backend.attend(step.rotate_all_to(rope, queries, position), keys, values, band, scoring)
        # Every query should stand at `position`, but the op puts query i at `band.offset + i`. Under ALiBi that
        # lowers all its logits by `slope * excess`, which adding that to the log-sum-exp undoes.
        band = band._replace(offset=min(step.start, position))
        output, lse = backend.attend(queries, keys, values, band, scoring)
        excess = torch.arange(step.count, device=lse.device) + (band.offset - position)
        return Partial(output, lse + scoring.slopes[:, None] * excess)

    def crop_obstacle(self, length: int) -> str | None:
        return self._window.crop_obstacle(length)

    def crop(self, length: int) -> None:
        self._window.crop(length)
        for buffer in (self._initial_keys, self._initial_values):
            buffer.truncate(min(length, buffer.end))

    def fork(self) -> "StreamingLayer":
        twin = copy(self)
        twin._window = self._window.fork()
        twin._initial_keys, twin._initial_values = self._initial_keys.fork(), self._initial_values.fork()
        return twin

    def export(self) -> dict[str, Tensor]:
        tensors = self._window.export()
        if self._initial_keys.end:
            tensors["initial"] = torch.stack([self._initial_keys.view(), self._initial_values.view()])
        return tensors

    def load(self, tensors: Mapping[str, Tensor], length: int, device: torch.device) -> None:
        self._window.load(tensors, length, device)
        if self._setup.sizes.n_init:
            keys, values = tensors["initial"].to(device)
            self._initial_keys.append(keys)
            self._initial_values.append(values)

    def held(self) -> Iterator[Held]:
        for part in (self._window, self._initial_keys, self._initial_values):
            yield from part.held()

    def planned_bytes(self, shape: HeadShape, tokens: int) -> Stored:
        initial = 2 * planned_capacity(tokens, self._setup.sizes.n_init) * shape.key_bytes
        return Stored(self._window.planned_bytes(shape, tokens).window + initial)
