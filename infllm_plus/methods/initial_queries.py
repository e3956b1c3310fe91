"""The queries of the initial tokens, kept on the host for a prompt whose question comes first."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.index.retriever import Retriever
from infllm_plus.memory.allocation import Held
from infllm_plus.memory.allocator import Allocator, Slab

_NAME = ".initial_queries."  # In an exported tensor's name, it stands between the layer and the first position.


class InitialQueries(NamedTuple):
    """Each piece is a first position, and each layer's [heads, tokens, head_dim] from there. Forks share it."""

    allocator: Allocator
    pieces: tuple[tuple[int, dict[int, Slab]], ...] = ()

    def extended(self, start: int, queries: Mapping[int, Tensor]) -> "InitialQueries":
        kept = {layer: self.allocator.keep(states) for layer, states in queries.items()}
        return self._replace(pieces=(*self.pieces, (start, kept)))

    def cropped(self, length: int) -> "InitialQueries":
        kept = self._replace(pieces=tuple(piece for piece in self.pieces if piece[0] < length))
        if not kept.pieces:
            return kept
        *earlier, (start, last) = kept.pieces
        if all(start + slab.tensor.shape[1] <= length for slab in last.values()):
            return kept
        shorter = {layer: slab.tensor[:, : length - start] for layer, slab in last.items()}
        return self._replace(pieces=tuple(earlier)).extended(start, shorter)

    def of_layer(self, layer: int) -> Tensor:
        return torch.cat([own[layer].tensor for _, own in self.pieces], 1)

    def export(self) -> dict[str, Tensor]:
        return {f"{layer}{_NAME}{start}": slab.tensor for start, own in self.pieces for layer, slab in own.items()}

    def restored(self, tensors: Mapping[str, Tensor], retriever: Retriever) -> "InitialQueries":
        pieces: dict[int, dict[int, Slab]] = {}
        for name in (name for name in tensors if _NAME in name):
            layer, start = map(int, name.split(_NAME))
            own = pieces.setdefault(start, {})
            if layer in retriever.ropes:
                own[layer] = self.allocator.borrowed(tensors[name])
        return self._replace(pieces=tuple(sorted(pieces.items())))

    def held(self) -> Iterator[Held]:
        for _, own in self.pieces:
            yield from (slab.held(is_index=False) for slab in own.values())
