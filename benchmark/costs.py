"""The time that a row took, and this process's peak memory as the operating system and torch's allocator count it."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

_STATUS = Path("/proc/self/status")


class Meter:
    """Each lap runs from the end of the last one."""

    def __init__(self) -> None:
        reset_peaks()
        self._started = time.perf_counter()

    def lap(self) -> dict[str, float | None]:
        costs = {"seconds": round(time.perf_counter() - self._started, 4), **memory_figures()}
        reset_peaks()
        self._started = time.perf_counter()
        return costs


def reset_peaks() -> None:
    """Forget earlier peaks, such as those of loading. Where the system refuses, the host's peak includes them."""
    with suppress(OSError):
        _STATUS.with_name("clear_refs").write_text("5")
    for device in range(torch.cuda.device_count()):
        if torch.cuda.max_memory_allocated(device):
            torch.cuda.reset_peak_memory_stats(device)


def memory_figures() -> dict[str, int | None]:
    """Weights included. The device's figure is that of the fullest GPU, and None without one."""
    gpus = [torch.cuda.max_memory_allocated(device) for device in range(torch.cuda.device_count())]
    return {"peak_host_bytes": _peak_resident_bytes(), "peak_device_bytes": max(gpus, default=None)}


def _peak_resident_bytes() -> int | None:
    # On Linux, getrusage would count the parent's peak too.
    for line in _STATUS.read_text().splitlines() if _STATUS.exists() else []:
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
