"""The layers of a hybrid model that do not attend: recurrent and convolution layers, and bare MLPs.

The model's own module computes them. This file only keeps each sequence's state from one chunk to the next.
"""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.memory.allocation import Held
from infllm_plus.methods.context import StateSize
from infllm_plus.methods.layer import HeadShape, Layer, Stored
from infllm_plus.methods.step import Chunk, Phase, Step
from infllm_plus.ops.partial import Scoring

State = Mapping[str, Tensor]  # Empty before the first token. Its tensors are never written to.
Mixer = Callable[[Tensor, State], tuple[Tensor, State]]  # From inputs [tokens, hidden] to outputs, and the next state.

# A state cannot be run backwards. To let a crop take back this many tokens, a layer also keeps an earlier state and
# its inputs since then, and runs them again.
CROP_MARGIN = 32


class _Memory(NamedTuple):
    """All that a recurrent layer remembers. It is replaced and never changed, so snapshots and forks can share it."""

    first: int = 0
    earlier: State = {}  # After `first` tokens.
    inputs: Tensor | None = None  # [tokens, hidden] from `first` on. Rows past `length` mean nothing.
    length: int = 0
    latest: State | None = {}  # After `length` tokens. A crop leaves None, and the next chunk works it out.


class MixerLayer(Layer):
    """This base class serves a layer that is only an MLP, and remembers nothing."""

    def attend(self, step: Step, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        raise TypeError("This layer has no attention.")

    def mix(self, chunk: Chunk, inputs: Tensor, mixer: Mixer) -> Tensor:
        """Take in the chunk's hidden states, [tokens, hidden], and return the outputs of `mixer` for them."""
        return mixer(inputs, {})[0]

    def crop(self, length: int) -> None:
        pass

    def fork(self) -> "MixerLayer":
        return copy(self)

    def export(self) -> dict[str, Tensor]:
        return {}

    def load(self, tensors: Mapping[str, Tensor], length: int, device: torch.device) -> None:
        pass

    def held(self) -> Iterator[Held]:
        yield from ()

    def planned_bytes(self, shape: HeadShape, tokens: int) -> Stored:
        return Stored()


class RecurrentLayer(MixerLayer):
    def __init__(self, number: int, size: StateSize) -> None:
        self._number, self._size = number, size
        self._memory = _Memory()

    def mix(self, chunk: Chunk, inputs: Tensor, mixer: Mixer) -> Tensor:
        first, earlier, kept, length, latest = self._memory
        kept = inputs[:0] if kept is None else kept[: length - first]
        if latest is None:
            latest = mixer(kept, earlier)[1] if len(kept) else earlier
        edge, outputs, rest = max(first, _furthest_crop(chunk)), [], inputs
        if edge > length:
            output, latest = mixer(inputs[: edge - length], latest)
            outputs, rest = [output], inputs[edge - length :]
        if edge >= length:
            earlier = latest
        elif edge > first:
            earlier = mixer(kept[: edge - first], earlier)[1]
        if len(rest):
            output, latest = mixer(rest, latest)
            outputs.append(output)
        # The spare rows keep the memory the same at every length.
        spare = inputs.new_zeros(max(0, 2 * CROP_MARGIN - (chunk.stop - edge)), inputs.shape[1])
        self._memory = _Memory(edge, earlier, torch.cat([kept[edge - first :], rest, spare]), chunk.stop, latest)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def snapshot(self, length: int) -> _Memory:
        return self._memory

    def can_restore(self, snapshot: _Memory) -> bool:
        return True

    def restore(self, snapshot: _Memory) -> None:
        self._memory = snapshot

    def crop_obstacle(self, length: int) -> str | None:
        if length >= self._memory.first:
            return None
        spare = self._memory.length - self._memory.first
        return f"layer {self._number} keeps a running state, and can take back only {spare} tokens"

    def crop(self, length: int) -> None:
        self._memory = self._memory._replace(length=length, latest=None)

    def export(self) -> dict[str, Tensor]:
        first, earlier, inputs, length, latest = self._memory
        assert inputs is not None
        states = {"earlier": earlier, "latest": latest or {}}
        tensors = {f"{when}.{name}": own for when, state in states.items() for name, own in state.items()}
        return {name: own.clone() for name, own in (tensors | {"inputs": inputs[: length - first]}).items()}

    def load(self, tensors: Mapping[str, Tensor], length: int, device: torch.device) -> None:
        states: dict[str, dict[str, Tensor]] = {"earlier": {}, "latest": {}}
        for name in tensors.keys() - {"inputs"}:
            when, _, kind = name.partition(".")
            states[when][kind] = tensors[name].to(device, copy=True)
        count = len(tensors["inputs"])
        inputs = torch.nn.functional.pad(tensors["inputs"].to(device), (0, 0, 0, max(0, 2 * CROP_MARGIN - count)))
        self._memory = _Memory(length - count, states["earlier"], inputs, length, states["latest"] or None)

    def held(self) -> Iterator[Held]:
        _, earlier, inputs, _, latest = self._memory
        for tensor in (*earlier.values(), *(latest or {}).values(), inputs):
            if tensor is not None:
                yield Held(tensor, on_device=True)

    def planned_bytes(self, shape: HeadShape, tokens: int) -> Stored:
        size, itemsize = self._size, shape.dtype.itemsize
        state = size.state_bytes(itemsize)
        return Stored((2 if tokens >= 2 * CROP_MARGIN else 1) * state + 2 * CROP_MARGIN * size.hidden * itemsize)


def _furthest_crop(chunk: Chunk) -> int:
    """The position that a crop must be able to reach after the call. It moves only every `CROP_MARGIN` tokens."""
    call = chunk.call
    if chunk.phase is Phase.PROBE:  # A snapshot undoes it.
        return chunk.stop
    settled = call.stop if call.undo_from is None else min(call.stop, call.undo_from)
    return min(chunk.stop, (settled // CROP_MARGIN - 1) * CROP_MARGIN)
