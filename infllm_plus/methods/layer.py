"""What every kind of layer does for one sequence."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infllm_plus.memory.allocation import Held
from infllm_plus.methods.step import Step
from infllm_plus.ops.partial import Scoring


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def key_bytes(self) -> int:
        """Of one token's key, or its value."""
        return self.kv_heads * self.head_dim * self.dtype.itemsize


class Stored(NamedTuple):
    """Bytes. The window and block cache lie on the device, the index does if it fits, and the blocks never do."""

    window: int = 0
    block_cache: int = 0
    indexed: int = 0
    blocks: int = 0


class Layer(ABC):
    @abstractmethod
    def attend(self, step: Step, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Take in the step's unrotated states, each [heads, tokens, head_dim]. The output is shaped as the queries."""

    def snapshot(self, length: int) -> Any:
        """What `restore` needs to come back to this moment, at which the layer holds `length` tokens."""
        return length

    def can_restore(self, snapshot: Any) -> bool:
        return self.crop_obstacle(snapshot) is None

    def restore(self, snapshot: Any) -> None:
        self.crop(snapshot)

    def crop_obstacle(self, length: int) -> str | None:
        """Why the layer cannot go back to `length` tokens, if it cannot."""
        return None

    @abstractmethod
    def crop(self, length: int) -> None: ...

    @abstractmethod
    def fork(self) -> "Layer": ...

    @abstractmethod
    def export(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def load(self, tensors: Mapping[str, Tensor], length: int, device: torch.device) -> None: ...

    @abstractmethod
    def held(self) -> Iterator[Held]: ...

    @abstractmethod
    def planned_bytes(self, shape: HeadShape, tokens: int) -> Stored:
        """What `held` will add up to once `tokens` have been read."""
