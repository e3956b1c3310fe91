"""The ranks that share one model's heads under transformers' tensor parallelism."""

import torch.distributed as dist
from torch import Tensor, nn


def count_ranks(model: nn.Module) -> int:
    return getattr(model, "_tp_size", None) or 1


class Ranks:
    def __init__(self, model: nn.Module) -> None:
        mesh = getattr(model, "_device_mesh", None)
        self._group = None
        if mesh is not None and count_ranks(model) > 1:
            self._group = mesh.get_group("tp" if mesh.ndim > 1 else None)

    def sum(self, part: Tensor) -> Tensor:
        """The sum of `part` over the ranks. Each gets the same total, so all make the same selection."""
        if self._group is not None:
            part = part.contiguous()
            dist.all_reduce(part, group=self._group)
        return part

    def own_heads(self, heads: int) -> range:
        """This rank's part of a layer's `heads`."""
        if self._group is None:
            return range(heads)
        count, rank = heads // dist.get_world_size(self._group), dist.get_rank(self._group)
        return range(rank * count, (rank + 1) * count)

    def __deepcopy__(self, memo: dict) -> "Ranks":
        return self
