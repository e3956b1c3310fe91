"""What methods and layers know of a patched model: its settings, sizes, layers and allocator. All caches share it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from infllm_plus.config import Config, Sizes
from infllm_plus.index.retriever import Retriever
from infllm_plus.index.sentences import Spelling
from infllm_plus.memory.allocator import Allocator
from infllm_plus.memory.transfers import Host
from infllm_plus.ops.backends import Backend
from infllm_plus.ops.choosing import choose_backend
from infllm_plus.ops.rope import Rope
from infllm_plus.ops.self_test import Traits


class StateSize(NamedTuple):
    """The numbers that a recurrent layer holds for one sequence."""

    hidden: int  # Of one token's input.
    convolution: int  # In the model's dtype.
    recurrent: int  # In float32.
    working: int  # For each token of a chunk, in float32, while the layer runs. An estimate.

    def state_bytes(self, itemsize: int) -> int:
        return self.convolution * itemsize + self.recurrent * 4


@dataclass(frozen=True)
class LayerSetup:
    number: int
    rope_for: Callable[[int], Rope]  # Dynamic and longrope scalings depend on how many positions are in use.
    window: int | None  # The layer's own sliding window.
    is_global: bool  # It has no such window, or every layer of the model has one.
    is_chunked: bool = False  # Its window does not slide, but starts anew at each multiple of its size.
    attends: bool = True
    state: StateSize | None = None  # A layer with neither attention nor a state is an MLP.


@dataclass(frozen=True)
class Context:
    config: Config
    sizes: Sizes
    layers: tuple[LayerSetup, ...]
    rope_changes_after: int | None
    sum_over_ranks: Callable[[Tensor], Tensor]  # Under tensor parallelism each rank has only some of the heads.
    allocator: Allocator
    traits: Traits
    retriever: Retriever
    longest_step: int  # The most queries that attend together. Full attention takes a whole chunk as one step.
    initial_queries: int  # How many of the first tokens keep their queries, for a prompt whose question comes first.
    spelling: Spelling | None = None  # If the model was loaded with its tokenizer.
    other_traits: Mapping[int, Traits] = field(default_factory=dict)  # By head_dim, for layers whose heads differ.

    @property
    def host(self) -> Host:
        return self.allocator.host

    def backend(self, like: Tensor) -> Backend:
        traits = self.other_traits.get(like.shape[-1], self.traits)
        return choose_backend(self.config.backend, self.config.fattn, like.device, like.dtype, like.shape[-1], traits)

    def __deepcopy__(self, memo: dict) -> "Context":
        return self
