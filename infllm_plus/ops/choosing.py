"""Choosing a backend. Kernels fail in ways that no version check foresees, so each is tried before it is trusted."""

import warnings
from functools import cache
from importlib.util import find_spec

import torch

from infllm_plus.errors import BackendError
from infllm_plus.ops import backends
from infllm_plus.ops.backends import REFERENCE, Backend
from infllm_plus.ops.cards import is_ampere_or_later
from infllm_plus.ops.self_test import Traits, self_test

_USUAL = Traits()


def order(dtype: torch.dtype) -> tuple[str, ...]:
    """The backends, best first. In float32 our kernel cannot use the matrix units, so torch's is faster."""
    return ("flash-attn", *(("triton", "torch") if dtype.itemsize == 2 else ("torch", "triton")), "reference")


@cache
def choose_backend(
    name: str, fattn: bool, device: torch.device, dtype: torch.dtype, head_dim: int, traits: Traits = _USUAL
) -> Backend:
    where = f"on {device} with {dtype} and heads of {head_dim}"
    if name != "auto":
        if isinstance(found := try_backend(name, device, dtype, head_dim, _for(name, traits)), str):
            raise BackendError(f"The {name} backend fails {where}: {found}. Set backend to 'auto'.")
        return found
    failures = []
    for candidate in order(dtype):
        if unsuited(candidate, device, dtype) or (candidate == "flash-attn" and not fattn):
            continue
        if not isinstance(found := try_backend(candidate, device, dtype, head_dim, _for(candidate, traits)), str):
            break
        failures.append(f"The {candidate} backend fails {where}: {found}.")
    assert isinstance(found, Backend)
    if failures:
        warnings.warn(f"{' '.join(failures)} Using the slower {found.name} backend.", stacklevel=2)
    return found


def unsuited(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why `auto` passes over a backend without a warning."""
    if name == "torch" and device.type not in ("cpu", "cuda"):
        return f"torch has no fused attention that returns its log-sum-exp on {device.type}"
    if name not in ("triton", "flash-attn"):
        return None
    if not is_ampere_or_later(device):
        return "it needs a CUDA card of compute capability 8.0 or more"
    if name == "flash-attn" and dtype.itemsize != 2:
        return "it needs float16 or bfloat16"
    if (package := find_spec(name.replace("-", "_"))) is None:
        return "the package is not installed"
    # flash-attn 4 puts only a subpackage into that folder, which then has no module of its own.
    if name == "flash-attn" and package.origin is None and package.submodule_search_locations is not None:
        return "this release lacks flash_attn_func, the interface of flash-attn 2"
    return None


def _for(name: str, traits: Traits) -> Traits:
    """The traits to test a backend with. torch's kernels are the same for every model, so one test serves all."""
    return _USUAL if name == "torch" else traits


@cache
def try_backend(
    name: str, device: torch.device, dtype: torch.dtype, head_dim: int, traits: Traits = _USUAL
) -> Backend | str:
    """The backend if it agrees with the reference, and otherwise the cause."""
    if name == "reference":
        return REFERENCE
    try:
        backend = _build(name, device, dtype, head_dim, traits)
        with torch.autocast(device.type, enabled=False):
            self_test(backend, device, dtype, head_dim, traits)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton and its C compiler raise many kinds.
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        return " ".join(lines[:1] + lines[1:][-1:]).rstrip(".") or type(error).__name__
    return backend


def _build(name: str, device: torch.device, dtype: torch.dtype, head_dim: int, traits: Traits) -> Backend:
    if name == "torch":
        return backends.torch_backend(device, dtype)
    if name == "triton":
        return backends.triton_backend()
    return backends.flash_backend(choose_backend("auto", False, device, dtype, head_dim, traits))
