"""Choosing a backend. Kernels fail in ways that no version check foresees, so each is tried before it is trusted."""

import warnings
from functools import cache
from importlib.util import find_spec

import torch

from infllm_plus.errors import BackendError
from infllm_plus.ops import backends
from infllm_plus.ops.backends import REFERENCE, Backend
from infllm_plus.ops.cards import is_ampere_or_later
from infllm_plus.ops.trial import Trial

ORDER = ("flash-attn", "triton", "torch", "reference")


@cache
def choose_backend(name: str, fattn: bool, device: torch.device, dtype: torch.dtype, features: int) -> Backend:
    where = f"on {device} with {dtype} and heads of {features}"
    if name != "auto":
        if isinstance(found := try_backend(name, device, dtype, features), str):
            raise BackendError(f"The {name} backend fails {where}: {found}. Set backend to 'auto'.")
        return found
    failures = []
    for candidate in ORDER:
        if unsuited(candidate, device, dtype) or (candidate == "flash-attn" and not fattn):
            continue
        if not isinstance(found := try_backend(candidate, device, dtype, features), str):
            break
        failures.append(f"The {candidate} backend fails {where}: {found}.")
    assert isinstance(found, Backend)
    if failures:
        warnings.warn(f"{' '.join(failures)} Using the slower {found.name} backend.", stacklevel=2)
    return found


def unsuited(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why `auto` passes over a backend without a warning."""
    if name in ("triton", "flash-attn") and not is_ampere_or_later(device):
        return "it needs a CUDA card of compute capability 8.0 or more"
    if name == "flash-attn" and dtype.itemsize != 2:
        return "it needs float16 or bfloat16"
    if name == "flash-attn" and find_spec("flash_attn") is None:
        return "the package is not installed"
    return None


@cache
def try_backend(name: str, device: torch.device, dtype: torch.dtype, features: int) -> Backend | str:
    """The backend if it agrees with the reference, and otherwise the cause."""
    if name == "reference":
        return REFERENCE
    try:
        backend = _build(name, device, dtype, features)
        with torch.autocast(device.type, enabled=False):
            Trial(device, dtype, features).run(backend)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton and its C compiler raise many kinds.
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        return " ".join(lines[:1] + lines[1:][-1:]).rstrip(".") or type(error).__name__
    return backend


def _build(name: str, device: torch.device, dtype: torch.dtype, features: int) -> Backend:
    if name == "torch":
        return backends.torch_backend(device, dtype)
    if name == "triton":
        return backends.triton_backend()
    return backends.flash_backend(choose_backend("auto", False, device, dtype, features))
