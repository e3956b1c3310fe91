"""Which rows belong to this process."""

import os
from dataclasses import dataclass

from infllm_plus.errors import ConfigError


@dataclass(frozen=True)
class Shard:
    """A shard is run by one group of `tensor_parallel` consecutive ranks. The first of them writes."""

    index: int
    count: int
    writes: bool
    has_peers: bool

    def own(self, indices: list[int]) -> list[int]:
        return indices[self.index :: self.count]


def find_shard(rank: int | None, world_size: int | None, tensor_parallel: int) -> Shard:
    """`--rank` and `--world_size` deal rows to separate launches; torchrun's ranks divide one launch further."""
    if (rank is None) != (world_size is None):
        raise ConfigError("--rank and --world_size go together. Pass both, or neither.")
    launch, launches = rank or 0, world_size or 1
    if not 0 <= launch < launches:
        raise ConfigError(f"--rank {launch} is outside --world_size {launches}. Use 0 to {launches - 1}.")
    process, processes = 0, 1
    if "LOCAL_RANK" in os.environ:
        process, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    groups, spare = divmod(processes, tensor_parallel)
    if spare:
        raise ConfigError(
            f"tensor_parallel is {tensor_parallel}, but {processes} process(es) were started. "
            f"Start a multiple of {tensor_parallel}: torchrun --nproc_per_node {tensor_parallel} -m benchmark.pred ..."
        )
    group, member = divmod(process, tensor_parallel)
    return Shard(launch + launches * group, launches * groups, member == 0, processes > 1)
