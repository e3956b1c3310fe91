"""The queries of the initial tokens, kept on the host for a prompt whose question comes first."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.memory.allocation import Held
from infllm_plus.methods.step import Ballot

_NAME = ".opening."  # Between a layer and a first position.


class Opening(NamedTuple):
    """Each piece is a first position, and the voting layers' queries from there. Forks share it."""

    pieces: tuple[tuple[int, dict[int, Tensor]], ...] = ()

    def extended(self, start: int, ballots: Mapping[int, Ballot]) -> "Opening":
        own = {layer: ballot.queries.cpu() for layer, ballot in ballots.items()}
        return Opening((*self.pieces, (start, own)))

    def cropped(self, length: int) -> "Opening":
        return Opening(
            tuple(
                (start, {layer: queries[:, : length - start] for layer, queries in own.items()})
                for start, own in self.pieces
                if start < length
            )
        )

    def queries(self, layer: int) -> Tensor:
        return torch.cat([own[layer] for _, own in self.pieces], 1)

    def export(self) -> dict[str, Tensor]:
        return {f"{layer}{_NAME}{start}": queries for start, own in self.pieces for layer, queries in own.items()}

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor]) -> "Opening":
        pieces: dict[int, dict[int, Tensor]] = {}
        for name, queries in tensors.items():
            if _NAME in name:
                layer, start = map(int, name.split(_NAME))
                pieces.setdefault(start, {})[layer] = queries
        return cls(tuple(sorted(pieces.items())))

    def held(self) -> Iterator[Held]:
        for _, own in self.pieces:
            yield from (Held(queries, on_device=False) for queries in own.values())
