"""The retrieval heads' keys for a text that is read in short, independent pieces, so that nothing else need be kept.

A piece is some whole blocks. The model reads it after the text's first 16 tokens, on which attention likes to rest, and
after the 32 tokens just before it. Attention is causal, so a block's keys do not depend on how far its piece is read.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.config import Sizes
from infllm_plus.errors import CacheError
from infllm_plus.index.keys import KeyIndex, as_blocks
from infllm_plus.index.reader import Reader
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
    """A layer's index in the form that scoring expects (`Indexed`). It has no window of keys beside the index."""

    key_index: KeyIndex
    backend: Backend
    like: Tensor  # [heads, 0, head_dim], with the layer's dtype and device.

    def index(self) -> KeyIndex:
        return self.key_index

    def window_keys(self, before: int) -> Tensor:
        return self.like


class PieceKeys:
    """A `KeyIndex` for each layer that has a retrieval head. Each holds the text's first `blocks` blocks."""

    def __init__(self, retriever: Retriever, allocator: Allocator, backend_for: Callable[[Tensor], Backend]) -> None:
        self._retriever, self._allocator, self._backend_for = retriever, allocator, backend_for
        self._sizes, self.piece = retriever.sizes, piece_sizes(retriever.sizes)
        self._indexes: dict[int, KeyIndex] = {}
        self.blocks = 0

    def read_ahead(self, reader: Reader, ids: TokenIds, blocks: int) -> None:
        """Read one pass of pieces on the way to `blocks` blocks. One that was read in part is read again whole."""
        size, start_of = self.piece.blocks, self._sizes.block_start
        firsts = range(self.blocks // size * size, blocks, size)[: max(1, reader.most_tokens // self.piece.tokens)]
        self._add(reader, ids, [range(start_of(first), start_of(min(first + size, blocks))) for first in firsts])

    def read_rest(self, reader: Reader, ids: TokenIds, stop: int) -> None:
        """Read the few tokens that are left before `stop`, which may end inside a block. No text may follow them."""
        if rest := range(self._sizes.block_start(self.blocks), stop):
            self._add(reader, ids, [rest])

    def searchable(self, before: int, queries: Mapping[int, Tensor]) -> dict[int, IndexedLayer]:
        """The blocks that start before the token `before`, for `queries` [heads, tokens, head_dim] of each layer."""
        found, blocks = {}, self._sizes.begun_blocks(before)
        for layer in self._indexes.keys() & queries.keys():
            if blocks < len(index := self._indexes[layer]):
                (index := index.fork()).truncate(blocks)
            found[layer] = IndexedLayer(index, self._backend_for(queries[layer]), queries[layer][:, :0])
        return found

    def truncate(self, blocks: int) -> None:
        self.blocks = min(self.blocks, blocks)
        for index in self._indexes.values():
            index.truncate(self.blocks)

    def fork(self) -> "PieceKeys":
        twin = copy(self)
        twin._indexes = {layer: index.fork() for layer, index in self._indexes.items()}
        return twin

    def export(self) -> dict[str, Tensor]:
        """Names are such as `17.codes`, and `heads` lists the [layer, number] of the heads that they serve."""
        if not self.blocks:
            return {}
        parts = {f"{n}.{name}": part for n, index in self._indexes.items() for name, part in index.export().items()}
        return {"heads": torch.tensor(self._heads(), device="cpu")} | parts

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        if "heads" not in tensors or not self._retriever.ropes:  # With nothing read ahead, a search needs no keys.
            return
        if (saved := [tuple(head) for head in tensors["heads"].tolist()]) != self._heads():
            then, now = (", ".join(f"{layer}.{head}" for layer, head in own) for own in (saved, self._heads()))
            raise CacheError(
                f"The saved index was made with the retrieval heads {then}, and this model selects with {now}. "
                f"Set retrieval_heads to [{then}], or read the document again."
            )
        for layer in self._retriever.layers:
            own = {name.partition(".")[2]: part for name, part in tensors.items() if name.startswith(f"{layer}.")}
            if own and (index := self._index_of(layer)) is not None:
                index.load(own)
                self.blocks = len(index)

    def held(self) -> Iterator[Held]:
        for index in self._indexes.values():
            yield from index.held()

    def _add(self, reader: Reader, ids: TokenIds, pieces: Sequence[range]) -> None:
        """Read consecutive `pieces` of tokens in one pass, and index those that are not indexed yet."""
        self.truncate(self.blocks)  # A pass that ran out of memory may have reached only some of the layers.
        lead, overlap, done = self.piece.lead, self.piece.overlap, self._sizes.block_start(self.blocks)
        opening = ids.read(0, lead)
        rows = [torch.cat([opening, ids.read(max(lead, piece.start - overlap), piece.stop)]) for piece in pieces]
        ends = accumulate(map(len, rows))
        new = [slice(end - (own.stop - max(own.start, done)), end) for own, end in zip(pieces, ends, strict=True)]
        for layer, keys in reader.read_keys(rows, self._retriever.layers).items():
            if (index := self._index_of(layer)) is not None:
                blocks = as_blocks(torch.cat([keys[:, own] for own in new], 1), self._sizes.block_size)
                index.extend(blocks, self._backend_for(keys))
        self.blocks = self._sizes.begun_blocks(pieces[-1].stop)

    def _index_of(self, layer: int) -> KeyIndex | None:
        """None where another rank has all of the layer's retrieval heads."""
        if layer not in self._indexes and (index := self._retriever.new_index(layer, self._allocator)) is not None:
            self._indexes[layer] = index
        return self._indexes.get(layer)

    def _heads(self) -> list[tuple[int, int]]:
        return sorted(self._retriever.known_heads or ())
