"""An index that is made from short, independent pieces of a text, so that no keys or values need be kept.

A piece is some whole blocks. The model reads it after the text's first tokens, on which attention likes to rest, and
after the tokens just before it. Attention is causal, so a block's keys do not depend on how far its piece is read.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from infllm_plus.config import Sizes
from infllm_plus.index.keys import KeyIndex
from infllm_plus.index.retriever import Retriever
from infllm_plus.memory.allocation import Held
from infllm_plus.memory.allocator import Allocator
from infllm_plus.memory.token_ids import TokenIds
from infllm_plus.ops.backends import Backend

_LONGEST_PIECE = 528  # With its lead and overlap.
_LEAD, _OVERLAP = 16, 32


class PieceSizes(NamedTuple):
    lead: int  # The text's first tokens.
    overlap: int  # Tokens of the piece before.
    blocks: int
    tokens: int  # All that the model reads for one piece.


def piece_sizes(sizes: Sizes) -> PieceSizes:
    longest = min(_LONGEST_PIECE, sizes.span)
    lead, overlap = min(_LEAD, sizes.n_init), min(_OVERLAP, longest // 8)
    blocks = max(1, (longest - lead - overlap) // sizes.block_size)
    return PieceSizes(lead, overlap, blocks, lead + overlap + blocks * sizes.block_size)


@dataclass
class IndexedLayer:
    """A layer with no keys but those of its index."""

    key_index: KeyIndex
    backend: Backend
    like: Tensor  # [heads, 0, head_dim], with the layer's dtype and device.

    def index(self) -> KeyIndex:
        return self.key_index

    def window_keys(self, before: int) -> Tensor:
        return self.like


class PieceIndex:
    def __init__(self, retriever: Retriever, allocator: Allocator, backend_for: Callable[[Tensor], Backend]) -> None:
        self._retriever, self._allocator, self._backend_for = retriever, allocator, backend_for
        self._sizes, self.piece = retriever.sizes, piece_sizes(retriever.sizes)
        self._indexes: dict[int, KeyIndex] = {}
        self.blocks = 0

    def next_rows(self, ids: TokenIds, blocks: int, most_tokens: int) -> Tensor:
        """The next pieces on the way to `blocks` blocks, as ids [pieces, tokens]. Short ones are padded at the end."""
        lead, start_of, rows = ids.read(0, self.piece.lead), self._sizes.block_start, []
        for first, stop in self._pieces(blocks, max(1, most_tokens // self.piece.tokens)):
            rows.append(torch.cat([lead, ids.read(self._context_start(first), start_of(stop))]))
        return pad_sequence(rows, batch_first=True)

    def extend(self, keys: Mapping[int, Tensor], blocks: int) -> None:
        """Add the keys of `next_rows`, which are [pieces, KV heads, tokens, head_dim] in each layer."""
        start_of, pieces = self._sizes.block_start, self._pieces(blocks, len(next(iter(keys.values()))))
        for layer, states in keys.items():
            if (index := self._index_of(layer)) is not None:
                parts = []
                for row, (first, stop) in zip(states, pieces, strict=True):
                    shift = self.piece.lead - self._context_start(first)
                    parts.append(row[:, start_of(max(first, self.blocks)) + shift : start_of(stop) + shift])
                new = torch.cat(parts, 1).unflatten(1, (-1, self._sizes.block_size)).transpose(0, 1)
                index.extend(new, self._backend_for(states))
        self.blocks = pieces[-1][1]

    def searchable(self, blocks: int, queries: Mapping[int, Tensor]) -> dict[int, IndexedLayer]:
        """The first `blocks` blocks, for `queries` [heads, tokens, head_dim] of each layer."""
        found = {}
        for layer in self._indexes.keys() & queries.keys():
            if blocks < len(index := self._indexes[layer]):
                (index := index.fork()).truncate(blocks)
            found[layer] = IndexedLayer(index, self._backend_for(queries[layer]), queries[layer][:, :0])
        return found

    def truncate(self, blocks: int) -> None:
        self.blocks = min(self.blocks, blocks)
        for index in self._indexes.values():
            index.truncate(blocks)

    def fork(self) -> "PieceIndex":
        twin = copy(self)
        twin._indexes = {layer: index.fork() for layer, index in self._indexes.items()}
        return twin

    def export(self) -> dict[str, Tensor]:
        own = self._indexes.items() if self.blocks else ()
        return {f"{layer}.{name}": part for layer, index in own for name, part in index.export().items()}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for layer in self._retriever.layers:
            own = {name.partition(".")[2]: part for name, part in tensors.items() if name.startswith(f"{layer}.")}
            if own and (index := self._index_of(layer)) is not None:
                index.load(own)
                self.blocks = len(index)

    def held(self) -> Iterator[Held]:
        for index in self._indexes.values():
            yield from index.held()

    def _index_of(self, layer: int) -> KeyIndex | None:
        """None where another rank has all of the layer's retrieval heads."""
        if layer not in self._indexes and (index := self._retriever.new_index(layer, self._allocator)) is not None:
            self._indexes[layer] = index
        return self._indexes.get(layer)

    def _pieces(self, blocks: int, most: int) -> Sequence[tuple[int, int]]:
        """The first and the stop block of each. A piece that was read in part is read again from its start."""
        size = self.piece.blocks
        return [(first, min(first + size, blocks)) for first in range(self.blocks // size * size, blocks, size)[:most]]

    def _context_start(self, block: int) -> int:
        return max(self.piece.lead, self._sizes.block_start(block) - self.piece.overlap)
