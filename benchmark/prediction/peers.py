"""Pass rows among the ranks of one torchrun launch, whose machines need not share a disk."""

import json
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# One rank may finish its rows days before another.
_LONGEST_WAIT = timedelta(days=14)


class Peers:
    def __init__(self) -> None:
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        self._group = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)

    def pool(self, rows: list[Any]) -> list[Any]:
        """Every rank's `rows`, on every rank. They travel as JSON."""
        pooled = []
        for source in range(dist.get_world_size()):
            text = json.dumps(rows).encode() if source == dist.get_rank() else b""
            size = torch.tensor([len(text)], device="cpu")
            dist.broadcast(size, source, self._group)
            buffer = bytearray(text or int(size))
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source, self._group)
            pooled += json.loads(buffer)
        return pooled

    def leave(self) -> None:
        """Wait for all: torchrun ends every rank as soon as one exits with a failure."""
        dist.barrier(self._group)
        dist.destroy_process_group()
