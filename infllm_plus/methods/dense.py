"""Plain causal attention over a buffer of rotated keys and of values, each [KV heads, tokens, head_dim].

It serves `origin`, the view of `reread`, and under every type the layers that have a sliding window of their own.
"""

from collections.abc import Iterator, Mapping
from copy import copy

import torch
from torch import Tensor

from infllm_plus.memory.allocation import Held
from infllm_plus.memory.buffer import TokenBuffer, planned_capacity
from infllm_plus.methods.context import Context, LayerSetup
from infllm_plus.methods.layer import HeadShape, Layer, Stored
from infllm_plus.methods.step import Step
from infllm_plus.ops.groups import FEW_TOKENS
from infllm_plus.ops.partial import Partial, Scoring, with_sinks
from infllm_plus.ops.rope import Rope
from infllm_plus.ops.span import Span, token_addresses

# Tokens kept behind a window, so that a crop can take back this many although older ones are dropped.
CROP_MARGIN = 64


class DenseLayer(Layer):
    def __init__(self, setup: Context, layer: LayerSetup) -> None:
        self._setup = setup
        self._layer = layer
        self._window = window = layer.window
        self._kept = None if window is None else window + min(window, CROP_MARGIN)
        most_tokens = None if self._kept is None else self._kept + setup.longest_step
        self._keys = TokenBuffer(most_tokens)  # Rotated to their true positions.
        self._values = TokenBuffer(most_tokens)

    @property
    def like(self) -> Tensor:
        return self._keys.like

    def attend(self, step: Step, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        rope = self._layer.rope_for(step.reach)
        if step.cuts or step.count > FEW_TOKENS:
            return with_sinks(self.attend_near(step, rope, queries, keys, values, scoring), scoring).output
        output = self._setup.backend(queries).span_output(self._span(step, keys, rope), queries, keys, values, scoring)
        self.finish(step)
        return output

    def attend_near(
        self, step: Step, rope: Rope, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Partial:
        backend, span = self._setup.backend(queries), self._span(step, keys, rope)
        if step.cuts and self._window is not None:  # Step by step, little of what is computed is masked.
            stairs = step.stairs([0] * len(step.starts), keys.device)._replace(window=self._window)
            queries = backend.append(span, queries, keys, values)
            near = backend.attend_steps(queries, span.keys, span.values, stairs, scoring)
        else:
            near = backend.attend_span(span, queries, keys, values, scoring)
        self.finish(step)
        return near

    def begin_token(self, step: Step) -> tuple[Rope, list[int]]:
        """Make room for a decoded token, and say where the decoding kernel finds the buffers. Then call `finish`."""
        rope, first = self._layer.rope_for(step.reach), self._make_room(step, self.like)
        table = step.table(rope, self.like.device, step.start, 1)
        keys, values = self._keys.address(first), self._values.address(first)
        return rope, token_addresses(keys, values, None, table, step.start - first)

    def _span(self, step: Step, like: Tensor, rope: Rope) -> Span:
        first, table = self._make_room(step, like), step.table(rope, like.device, step.start, step.count)
        return Span(self._keys.view(first), self._values.view(first), rope, table, window=self._window)

    def _make_room(self, step: Step, like: Tensor) -> int:
        """Extend the buffers by the step's tokens. Returns the first position that it sees."""
        self._keys.extend(step.count, like)
        self._values.extend(step.count, like)
        return self._first_seen(step.start)

    def _first_seen(self, position: int) -> int:
        return 0 if self._window is None else max(0, position - self._window + 1)

    def finish(self, step: Step) -> None:
        if step.evicts and self._kept is not None:
            settled = step.stop if step.call.undo_from is None else min(step.stop, step.call.undo_from)
            self._keys.drop_before(settled - self._kept)
            self._values.drop_before(settled - self._kept)

    def crop_obstacle(self, length: int) -> str | None:
        if self._window is None or self._keys.start <= max(0, length - self._window + 1):
            return None
        spare = self._keys.end - (self._keys.start + self._window - 1)
        return f"layer {self._layer.number} stores nothing behind its window, and can take back only {spare} tokens"

    def crop(self, length: int) -> None:
        self._keys.truncate(length)
        self._values.truncate(length)

    def fork(self) -> "DenseLayer":
        twin = copy(self)
        twin._keys, twin._values = self._keys.fork(), self._values.fork()
        return twin

    def export(self) -> dict[str, Tensor]:
        return {"rotated_keys": self._keys.view().clone(), "values": self._values.view().clone()}

    def load(self, tensors: Mapping[str, Tensor], length: int, device: torch.device) -> None:
        first = length - tensors["values"].shape[1]
        self._keys.refill(tensors["rotated_keys"].to(device), first)
        self._values.refill(tensors["values"].to(device), first)

    def held(self) -> Iterator[Held]:
        yield from self._keys.held()
        yield from self._values.held()

    def planned_bytes(self, shape: HeadShape, tokens: int, question: int = 0) -> Stored:
        """A probe pass must be undone, so the window holds the whole `question` meanwhile."""
        if self._kept is None:
            return Stored(2 * planned_capacity(tokens, None) * shape.key_bytes)
        step = self._setup.longest_step
        capacity = planned_capacity(tokens, self._kept + step, tokens > self._kept, excess=max(0, question - step))
        return Stored(2 * capacity * shape.key_bytes)
