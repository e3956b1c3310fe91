"""How `inf-llm` ranks blocks by their representative keys."""

from collections.abc import Iterator

import torch
from torch import Tensor

from infllm_plus.memory.slabs import Slabs

_BLOCKS_IN_A_TILE = 256


def similarities(representatives: Slabs, query: Tensor) -> Tensor:
    """Each head's product of `query` [heads, head_dim] with each block: [heads, blocks]."""
    # Not a matrix product, whose rounding depends on where a block lies: equal blocks must tie.
    return torch.cat([(tile * query).sum(-1) for tile in _tiles(representatives, query.device)]).T


def best_blocks(similarity: Tensor, count: int) -> list[list[int]]:
    """The `count` best for each row of [heads or 1, blocks], in text order. The earlier block wins a tie."""
    scores, blocks = similarity.topk(min(count + 1, similarity.shape[1]))
    # Only a tie for the last place needs the full sort.
    if any(row[count - 1] == row[count] for row in scores.tolist() if len(row) > count):
        blocks = similarity.sort(descending=True, stable=True).indices[:, :count]
    return [sorted(row[:count]) for row in blocks.tolist()]


def _tiles(representatives: Slabs, device: torch.device) -> Iterator[Tensor]:
    """The first slabs are short, and cheaper to join than to multiply one by one."""
    runs: list[list[Tensor]] = []
    room = 0
    for piece in representatives.pieces(_BLOCKS_IN_A_TILE):
        if piece.shape[0] > room:
            runs.append([])
            room = _BLOCKS_IN_A_TILE
        runs[-1].append(piece)
        room -= piece.shape[0]
    for run in runs:
        yield run[0].to(device) if len(run) == 1 else torch.cat([piece.to(device) for piece in run])
