"""One row of a batch: its memory in every layer, and the selections that it has held."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy

import torch
from torch import Tensor

from infllm_plus.memory.allocation import Held
from infllm_plus.methods.dense import DenseLayer
from infllm_plus.methods.inf_llm import InfLLMLayer
from infllm_plus.methods.inf_llm_plus import SpanLayer
from infllm_plus.methods.setup import LayerSetup, Setup
from infllm_plus.methods.step import Layer
from infllm_plus.methods.streaming import StreamingLayer
from infllm_plus.retrieval.selector import Selector


class Row:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.length = 0
        self.layers = [_make_layer(setup, layer) for layer in setup.layers]
        self.selector = Selector(setup.retriever, setup.ledger)
        setup.ledger.enter(self)

    def crop_obstacle(self, length: int) -> str | None:
        if length in (0, self.length):
            return None
        return next(filter(None, (layer.crop_obstacle(length) for layer in self.layers)), None)

    def crop(self, length: int) -> None:
        if length == self.length:
            return
        if length:
            for layer in self.layers:
                layer.crop(length)
        else:
            self.layers = [_make_layer(self.setup, layer) for layer in self.setup.layers]
        self.selector.crop(length)
        self.length = length

    def fork(self) -> "Row":
        twin = copy(self)
        twin.layers, twin.selector = [layer.fork() for layer in self.layers], self.selector.fork()
        self.setup.ledger.enter(twin)
        return twin

    def export(self) -> dict[str, Tensor]:
        return self.selector.initial_queries.export() | {
            f"{number}.{name}": tensor
            for number, layer in enumerate(self.layers)
            for name, tensor in layer.export().items()
        }

    def restore(self, tensors: Mapping[str, Tensor], length: int, devices: Sequence[torch.device]) -> None:
        for number, (layer, device) in enumerate(zip(self.layers, devices, strict=True)):
            prefix = f"{number}."
            own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
            layer.restore(own, length, device)
        self.length = length
        self.selector.initial_queries = self.selector.initial_queries.restored(tensors, self.setup.retriever)

    def held(self) -> Iterator[Held]:
        for layer in self.layers:
            yield from layer.held()
        yield from self.selector.held()


def _make_layer(setup: Setup, layer: LayerSetup) -> Layer:
    if not layer.retrieves:
        return DenseLayer(setup, layer, layer.window)
    if setup.config.type == "inf-llm-plus":
        return SpanLayer(setup, layer)
    if setup.config.type == "inf-llm":
        return InfLLMLayer(setup, layer)
    return StreamingLayer(setup, layer)
