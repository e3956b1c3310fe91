"""How much memory this process can have."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

# The limit, the usage, and the prefix of the counters that include child groups.
_CGROUP_V2 = ("memory.max", "memory.current", "")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_NO_LIMIT = 1 << 60


class Memory(NamedTuple):
    free: int
    total: int


def device_memory(device: torch.device) -> Memory:
    """What torch has taken but does not use counts as free."""
    if device.type == "mps":  # Metal lets a process use only a part of the machine's memory.
        allowed, used = torch.mps.recommended_max_memory(), torch.mps.current_allocated_memory()
        return Memory(
            max(0, min(allowed - used, host_memory().free + torch.mps.driver_allocated_memory() - used)), allowed
        )
    if device.type != "cuda":
        return host_memory()
    # CUDA's own figure for a shared memory leaves out the cached files, which would give way.
    free, total = host_memory() if is_unified(device) else torch.cuda.mem_get_info(device)
    return Memory(free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total)


def is_unified(device: torch.device) -> bool:
    """Whether the device works in the host's memory, as a CPU, Apple's GPUs and a Jetson do."""
    if device.type == "cuda":
        return torch.cuda.is_available() and bool(torch.cuda.get_device_properties(device).is_integrated)
    return device.type in ("cpu", "mps")


def host_memory(root: Path = Path("/")) -> Memory:
    """The machine's, or less where a container or another control group limits it."""
    found = [_whole_machine()]
    for folder, (limit_file, usage_file, prefix) in _limited_groups(root):
        with suppress(OSError, ValueError):
            limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
            counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            # Cached files, spilt blocks among them, count as usage but give way.
            files = sum(int(counters.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
            found.append(Memory(max(0, limit - usage + files), limit))
    return Memory(min(memory.free for memory in found), min(memory.total for memory in found))


def _whole_machine() -> Memory:
    try:
        import psutil
    except ImportError:  # scripts/gpu_check.sh runs from a checkout on Linux, with only torch and transformers.
        kibibytes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        return Memory(1024 * int(kibibytes["MemAvailable:"]), 1024 * int(kibibytes["MemTotal:"]))
    machine = psutil.virtual_memory()
    return Memory(machine.available, machine.total)


@cache
def _limited_groups(root: Path) -> list[tuple[Path, tuple[str, str, str]]]:
    limited = []
    for folder, names in _own_groups(root):
        with suppress(OSError, ValueError):  # A group with no limit has no such file, or "max" in it.
            if int((folder / names[0]).read_text()) < _NO_LIMIT:
                limited.append((folder, names))
    return limited


def _own_groups(root: Path) -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """With their ancestors, whose limits bind too. A container sees its own group as the topmost."""
    membership, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            base, names = (mount / "memory", _CGROUP_V1) if controllers else (mount, _CGROUP_V2)
            group = Path(path.lstrip("/"))
            yield from ((base / part, names) for part in (group, *group.parents))
