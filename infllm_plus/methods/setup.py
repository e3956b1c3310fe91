"""What the methods need to know of a patched model. All its caches and their forks share it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch import Tensor

from infllm_plus.config import Config, Sizes
from infllm_plus.memory.ledger import Ledger
from infllm_plus.memory.transfers import Host
from infllm_plus.ops.backends import Backend
from infllm_plus.ops.choosing import choose_backend
from infllm_plus.ops.trial import Traits
from infllm_plus.retrieval.retriever import Retriever
from infllm_plus.rope import Rope


@dataclass(frozen=True)
class LayerSetup:
    number: int
    rope_for: Callable[[int], Rope]  # Dynamic and longrope scalings depend on how many positions are in use.
    window: int | None  # The layer's own sliding window.
    retrieves: bool


@dataclass(frozen=True)
class Setup:
    config: Config
    sizes: Sizes
    layers: tuple[LayerSetup, ...]
    rope_changes_after: int | None
    sum_over_ranks: Callable[[Tensor], Tensor]  # Under tensor parallelism each rank has only some of the heads.
    ledger: Ledger
    traits: Traits
    retriever: Retriever

    @property
    def host(self) -> Host:
        return self.ledger.host

    @property
    def opening_tokens(self) -> int:
        """The first tokens whose queries are kept for later votes."""
        return self.sizes.n_init if self.config.question_first and self.config.type == "inf-llm-plus" else 0

    def layers_with_queries(self, position: int) -> Collection[int]:
        """The initial tokens may be read before the heads are known, so every layer that could hold one keeps them."""
        return self.retriever.ropes if position < self.opening_tokens else self.retriever.layers

    @property
    def longest_step(self) -> int:
        """Steps cannot change what `origin` computes, so it takes a whole chunk as one."""
        return self.sizes.chunk_size if self.config.type == "origin" else self.sizes.exc_block_size

    def backend(self, like: Tensor) -> Backend:
        return choose_backend(
            self.config.backend, self.config.fattn, like.device, like.dtype, like.shape[-1], self.traits
        )

    def __deepcopy__(self, memo: dict) -> "Setup":
        return self
