"""What all sequences of a patched model share for selecting blocks, and what a selection needs of a layer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from infllm_plus.config import Config, Sizes
from infllm_plus.config.heads import layer_and_head
from infllm_plus.index.heads import Head
from infllm_plus.index.keys import KeyIndex
from infllm_plus.memory.allocator import Allocator
from infllm_plus.ops.backends import Backend
from infllm_plus.ops.rope import Rope


class Indexed(Protocol):
    """One sequence's keys in one layer. All are unrotated."""

    @property
    def backend(self) -> Backend: ...

    def index(self) -> KeyIndex:
        """The 4-bit keys of all evicted blocks."""

    def window_keys(self, before: int) -> Tensor:
        """[KV heads, tokens, head_dim], from the last evicted block to the token `before`."""


class Searchable(Indexed, Protocol):
    def evicted_keys(self, blocks: int) -> Iterator[Tensor]:
        """Tiles of [at most `blocks`, KV heads, block size, head_dim], on the layer's device."""


@dataclass(eq=False)
class Retriever:
    """Under tensor parallelism `heads` lists those of all ranks, and this rank computes only `own_heads` of a layer."""

    config: Config
    sizes: Sizes
    ropes: Mapping[int, Rope]  # For each layer that may hold a retrieval head.
    trained_window: int
    own_heads: range
    group: int  # Query heads that share a KV head.
    sum_over_ranks: Callable[[Tensor], Tensor]
    rerank_ropes: Mapping[int, Rope]  # For each layer that may hold a reranking head. Only `reread` has any.
    heads: tuple[Head, ...] | None = None  # Calibration sets these two.
    rerank_heads: tuple[Head, ...] | None = None

    @property
    def needs_calibration(self) -> bool:
        return self.needs_heads or (self.rerank_heads is None and bool(self.rerank_ropes))

    @property
    def needs_heads(self) -> bool:
        return self.heads is None and self.config.block_scorer is None and bool(self.ropes)

    @property
    def known_heads(self) -> list[tuple[int, int]] | None:
        """The layer and number of each, if they were named or have been found."""
        if self.heads is not None:
            return [(head.layer, head.number) for head in self.heads]
        return self.config.retrieval_heads and [layer_and_head(name) for name in self.config.retrieval_heads] or None

    @property
    def head_names(self) -> tuple[str, ...] | None:
        return self.config.retrieval_heads or self.heads and tuple(head.name for head in self.heads) or None

    @property
    def layers(self) -> list[int]:
        """The layers whose queries a selection needs."""
        return sorted(self.ropes if self.heads is None else {head.layer for head in self.heads})

    def take_heads(self, other: "Retriever") -> None:
        """Use what calibration found for the same weights, if it had the same candidates."""
        if self.ropes.keys() == other.ropes.keys() and self.config.retrieval_heads == other.config.retrieval_heads:
            self.heads = other.heads
        if self.rerank_ropes.keys() == other.rerank_ropes.keys():
            self.rerank_heads = other.rerank_heads

    def heads_in(self, layer: int) -> dict[Head, int]:
        """This rank's retrieval heads in `layer`, each with its index in the queries [heads, tokens, head_dim]."""
        own = (head for head in self.heads or () if head.layer == layer and head.number in self.own_heads)
        return {head: head.number - self.own_heads.start for head in own}

    def new_index(self, layer: int, allocator: Allocator) -> KeyIndex | None:
        kv_head_of = {head: place // self.group for head, place in self.heads_in(layer).items()}
        return KeyIndex(kv_head_of, allocator, self.config.device_memory) if kv_head_of else None
