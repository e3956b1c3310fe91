"""The queries of the initial tokens, kept on the host for a prompt whose question comes first."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.errors import CacheError
from infllm_plus.memory.allocation import Held
from infllm_plus.methods.step import Ballot

_SUFFIX = ".opening"


class Opening(NamedTuple):
    """Each piece is a first position, and the voting layers' queries from there. Forks share it."""

    pieces: tuple[tuple[int, dict[int, Tensor]], ...] = ()

    def extended(self, start: int, ballots: Mapping[int, Ballot], stop: int) -> "Opening":
        own = {layer: ballot.queries[:, : stop - start].to("cpu", copy=True) for layer, ballot in ballots.items()}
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
        if not self.pieces or any(layer not in own for _, own in self.pieces):
            raise CacheError(
                f"question_first needs the initial tokens' queries in layer {layer}, and this cache has none. Read the "
                "text again with question_first and these retrieval_layers, in calls of more than one token."
            )
        return torch.cat([own[layer] for _, own in self.pieces], 1)

    def export(self) -> dict[str, Tensor]:
        return {f"{layer}{_SUFFIX}": self.queries(layer) for layer in self.pieces[0][1]} if self.pieces else {}

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor]) -> "Opening":
        own = {int(name.removesuffix(_SUFFIX)): tensor for name, tensor in tensors.items() if name.endswith(_SUFFIX)}
        return cls(((0, own),) if own else ())

    def held(self) -> Iterator[Held]:
        for _, own in self.pieces:
            yield from (Held(queries, on_device=False) for queries in own.values())
