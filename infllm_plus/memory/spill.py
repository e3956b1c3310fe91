"""Tensors in memory-mapped files. The files have no name, so nobody else can open them and none outlives us."""

import math
import os
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from infllm_plus.errors import ConfigError, MemoryBudgetError

_ZEROS_AT_ONCE = 1 << 20
_MOUNTS = Path("/proc/self/mountinfo")


def open_spill_dir(setting: str | None) -> str | None:
    """The folder's full path, once a file could be written and mapped there."""
    if setting is None:
        return None
    folder = os.path.abspath(os.path.expanduser(setting))
    try:
        _map(folder, (1,), torch.uint8)
    except (OSError, RuntimeError, ValueError) as error:
        raise ConfigError(
            f"spill_dir is {setting!r}, where no file can be written and mapped: {_cause(error)}. "
            "Name a writable folder on a local disk."
        ) from error
    if _is_in_memory(folder):
        warnings.warn(
            f"spill_dir ({folder}) is a tmpfs, which lies in memory. What spills there is outside host_memory, and "
            "can exhaust the machine. Name a folder on a local disk.",
            stacklevel=1,
        )
    return folder


def free_space(folder: str) -> int:
    """Free bytes on the folder's disk, or 0 if the folder has gone. That stops only the jobs that must spill."""
    try:
        return shutil.disk_usage(folder).free
    except OSError:
        return 0


def allocate_on_disk(folder: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    try:
        return _map(folder, shape, dtype)
    except (OSError, RuntimeError) as error:
        raise MemoryBudgetError(
            f"Cannot spill more blocks to spill_dir ({folder}): {_cause(error)}. "
            "Free some space there, name a larger disk, or raise host_memory."
        ) from error


def _map(folder: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    count = math.prod(shape)
    with tempfile.TemporaryFile(dir=folder) as file, torch.inference_mode(False):
        _reserve(file, count * dtype.itemsize)
        # Python's mmap would keep a descriptor open for each of thousands of slabs.
        return torch.from_file(f"/dev/fd/{file.fileno()}", True, count, dtype=dtype, device="cpu").view(*shape)


def _reserve(file: IO[bytes], size: int) -> None:
    """Take the space now: a write to a mapped page that finds the disk full is a bus error."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
        return
    for done in range(0, size, _ZEROS_AT_ONCE):
        file.write(bytes(min(_ZEROS_AT_ONCE, size - done)))
    file.flush()


def _is_in_memory(folder: str) -> bool:
    if not _MOUNTS.exists():
        return False
    device = os.stat(folder).st_dev
    mounts = (line.partition(" - ") for line in _MOUNTS.read_text(errors="replace").splitlines())
    return any(
        kind.startswith(("tmpfs ", "ramfs ")) and mount.split()[2] == f"{os.major(device)}:{os.minor(device)}"
        for mount, _, kind in mounts
    )


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
