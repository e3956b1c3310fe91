"""The interface of an attention type, with all that the types share."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from itertools import chain
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from infllm_plus.config import Sizes
from infllm_plus.index.heads import Queries
from infllm_plus.index.index import Index
from infllm_plus.index.reader import Reader
from infllm_plus.index.retriever import Searchable
from infllm_plus.memory.allocation import Held
from infllm_plus.methods.chunked import ChunkedLayer
from infllm_plus.methods.context import Context, LayerSetup
from infllm_plus.methods.dense import DenseLayer
from infllm_plus.methods.layer import HeadShape, Layer, Stored
from infllm_plus.methods.recurrent import MixerLayer, RecurrentLayer
from infllm_plus.methods.step import Call, Chunk, Marks, Phase, Step

_TOKENS_BETWEEN_CHECKS = 64
AnyMethod = TypeVar("AnyMethod", bound="Method")


class Method:
    """One sequence's memory under one attention type. A subclass need only say how to `make_layer`."""

    # For a layer that the model lets attend to the whole text.
    make_layer: Callable[[Context, LayerSetup], Layer]
    index: Index | None = None  # Of a type that searches.
    is_bounded: ClassVar[bool] = True  # A step attends to no more than the span.
    has_one_span: ClassVar[bool] = False  # Each layer attends to one buffer, which the decoding kernel can address.
    stores_blocks: ClassVar[bool] = False
    selects_by_heads: ClassVar[bool] = False
    rereads: ClassVar[bool] = False  # It keeps no keys of a long text, and reads what a search finds afresh.
    selects_at_each_step: ClassVar[bool] = False  # Then steps cannot be joined, nor decoded tokens share one.
    # The settings that change what is stored, and so must match for a saved document to load.
    stored_settings: ClassVar[tuple[str, ...]] = ("n_init", "n_local", "block_size", "topk", "exc_block_size")

    def __init__(self, setup: Context) -> None:
        self.setup = setup
        self.layers = [self.layer_for(setup, layer) for layer in setup.layers]

    @classmethod
    def layer_for(cls, setup: Context, layer: LayerSetup) -> Layer:
        if layer.is_global:
            return cls.make_layer(setup, layer)
        if layer.attends:
            return (ChunkedLayer if layer.is_chunked else DenseLayer)(setup, layer)
        return RecurrentLayer(layer.number, layer.state) if layer.state else MixerLayer()

    @staticmethod
    def positions_used(sizes: Sizes) -> int:
        """The context length that the model must have been trained for: the greatest distance to a key, plus one."""
        return sizes.n_local

    @staticmethod
    def window_start(sizes: Sizes, question: range, marks: Marks) -> int:
        """Where the window of a question begins, or 0 if all before it is in view."""
        return sizes.window_at(question.start) if sizes.evicted_blocks(question.start) > sizes.topk else 0

    # For the plan: what a sequence holds once it has `tokens` tokens.

    @classmethod
    def planned_bytes(cls, setup: Context, layer: LayerSetup, shape: HeadShape, tokens: int) -> Stored:
        return cls.layer_for(setup, layer).planned_bytes(shape, tokens)

    @staticmethod
    def indexed_blocks(sizes: Sizes, tokens: int) -> int:
        return sizes.evicted_blocks(tokens)

    # The course of a call. `position` is the number of tokens that the layers hold.

    def check(self, call: Call) -> None:
        """Raise an error if the type cannot serve this call. Nothing has changed yet."""

    def needs_heads(self, call: Call) -> bool:
        """Whether the retrieval heads must be calibrated before this call."""
        return False

    def begin(self, call: Call, inputs: Tensor) -> Phase | None:
        """Returns the first phase. `inputs` are for a type that keeps them: ids [tokens], or embeddings."""
        return self._phase_at(call, call.start)

    def search(self, call: Call, position: int, reader: Reader) -> tuple[Phase | None, int]:
        """One turn of the phase `SEARCH`, for a type that has it. Returns the next phase and the position."""
        raise NotImplementedError

    def next_chunk(self, call: Call, phase: Phase, position: int, most_tokens: int) -> Chunk:
        """The steps from `position` on for the next pass. It changes nothing, so a failed pass can ask for fewer."""
        longest = self.setup.sizes.exc_block_size if self.is_bounded else most_tokens
        if phase is Phase.DECODE:
            longest = 1 if self.selects_at_each_step else longest
            return Chunk.of(phase, self._decoding_steps(call, position, call.stop, longest), most_tokens)
        stops = chain(range(position + longest, call.prompt_end, longest), [call.prompt_end])
        return Chunk.of(phase, self._prefill_steps(call, position, stops, most_tokens), most_tokens)

    def advance(self, call: Call, chunk: Chunk, queries: Mapping[int, Queries]) -> tuple[Phase | None, int]:
        """`chunk` has run. Returns the next phase, or None at the end of the call, and the position."""
        return self._phase_at(call, chunk.stop), chunk.stop

    def progress(self, position: int) -> int:
        """The tokens that have been read or indexed, for a progress bar."""
        return position

    def next_renewal(self, position: int) -> int | None:
        """The first decoded token after `position` that may need a new selection. A draft should end before it."""
        return None

    def may_wait_after(self, chunk: Chunk) -> bool:
        """Whether to look for NaN after these decoded tokens, which makes the host wait for the device."""
        return chunk.start // _TOKENS_BETWEEN_CHECKS != chunk.stop // _TOKENS_BETWEEN_CHECKS

    @property
    def searchable(self) -> Mapping[int, Searchable]:
        """The layers whose keys a selection can scan."""
        return {}

    @property
    def holds_selection(self) -> bool:
        return False

    @property
    def is_answering(self) -> bool:
        """Whether an answer is under way, so that a prompt of one token continues it and selects nothing."""
        return False

    def _phase_at(self, call: Call, position: int) -> Phase | None:
        return Phase.PREFILL if position < call.prompt_end else Phase.DECODE if position < call.stop else None

    def _prefill_steps(self, call: Call, start: int, stops: Iterable[int], most_tokens: int) -> Iterator[Step]:
        """Steps that end at `stops`. Those in the first `n_local` tokens are merged: all see the whole text anyway."""
        stop = start
        for following in stops:
            if stop > start and (following > self.setup.sizes.n_local or following - start > most_tokens):
                yield Step(call, start, stop - start, call.prompt_end)
                start = stop
            stop = following
        yield Step(call, start, stop - start, call.prompt_end)

    def _decoding_steps(self, call: Call, start: int, end: int, longest: int) -> Iterator[Step]:
        threshold = self.setup.rope_changes_after
        while start < end:
            stop = min(end, start + longest)
            if threshold is not None and stop > threshold and (start < self.setup.sizes.span or not self.is_bounded):
                stop = start + 1  # Under dynamic RoPE scaling, each further token changes the rotation.
            yield Step(call, start, stop - start, reach=stop)
            start = stop

    # Between calls.

    def crop_obstacle(self, length: int) -> str | None:
        return next(filter(None, (layer.crop_obstacle(length) for layer in self.layers)), None)

    def crop(self, length: int) -> None:
        for layer in self.layers:
            layer.crop(length)

    def fork(self: AnyMethod) -> AnyMethod:
        twin = copy(self)
        twin.layers = [layer.fork() for layer in self.layers]
        return twin

    def export(self) -> dict[str, Tensor]:
        return {f"{n}.{name}": tensor for n, layer in enumerate(self.layers) for name, tensor in layer.export().items()}

    def load(self, tensors: Mapping[str, Tensor], length: int, devices: Sequence[torch.device]) -> None:
        for number, (layer, device) in enumerate(zip(self.layers, devices, strict=True)):
            prefix = f"{number}."
            own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
            layer.load(own, length, device)

    def held(self) -> Iterator[Held]:
        for layer in self.layers:
            yield from layer.held()
