"""How long a piece of work takes."""

import time
from collections.abc import Callable

import torch


@torch.no_grad()
def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Wall and CPU seconds, until every GPU in use has finished."""
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    for device in range(torch.cuda.device_count()):
        if torch.cuda.memory_allocated(device):
            torch.cuda.synchronize(device)
    return time.perf_counter() - wall, time.process_time() - cpu
