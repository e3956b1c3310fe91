"""What the arithmetic needs to know of a model, and of the job."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from infllm_plus.methods.context import LayerSetup
from infllm_plus.methods.layer import HeadShape


class Share(NamedTuple):
    """The part of a model that one device computes."""

    device: torch.device
    weights: int  # Bytes.
    layers: tuple[int, ...]


@dataclass(frozen=True)
class Shape:
    """Under tensor parallelism it describes one of the `ranks`."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_states: int  # Numbers for each token that an MLP holds at once.
    vocabulary: int
    dtype: torch.dtype
    fuses_attention: bool  # torch's fused kernels have no soft cap and no ALiBi.
    unpacked_weight: int  # Bytes of the largest quantised matrix, which a product expands.
    shares: tuple[Share, ...]
    ranks: int = 1
    has_kernels: bool = False  # Triton's, which keep their tiles on the chip. False if it is not known.
    routed_weights: int = 0  # Bytes of the experts through which one token goes in one layer.
    always_copies_experts: bool = False  # The model was loaded with experts_implementation="batched_mm".
    sliding_heads: HeadShape | None = None  # Of the layers with a window of their own, where they may differ.
    is_latent: bool = False  # Then the attention hook copies queries, keys and values into the usual layout.

    @property
    def of_heads(self) -> HeadShape:
        return HeadShape(self.heads, self.kv_heads, self.head_dim, self.dtype)

    def heads_of(self, layer: LayerSetup) -> HeadShape:
        return self.sliding_heads if self.sliding_heads and not layer.is_global else self.of_heads

    @property
    def on_cpu(self) -> bool:
        return self.shares[0].device.type == "cpu"


@dataclass(frozen=True)
class Workload:
    """Lengths count tokens."""

    reads: tuple[tuple[int, int], ...]  # Each sequence's length before and after.
    rows: int = 1  # Rows of the batch. Several may still share a sequence, as beams do, and will each need a window.
    idle: tuple[int, ...] = ()  # The lengths of other caches' sequences.
    question: int = 0
    logits: int = 1  # For each row.
    hidden_states: int = 1
    scored: int = 0  # Positions whose loss is taken at once.
    generates: bool = False  # generate() holds the ids of the cached tokens too.
    selects: bool = True  # Not a call that only reads.
    decoded: int = 0  # The most tokens that a sequence decodes.
    opening: int = 0  # The longest system prompt with its tools, which `reread` keeps in view.

    @property
    def tokens(self) -> int:
        return max(after for _, after in self.reads)

    @property
    def new_tokens(self) -> int:
        return sum(after - before for before, after in self.reads)
