"""Choosing the ops for a device. The fused kernels are private to torch, so each is tried before it is trusted."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.errors import BackendError
from infllm_plus.ops import fused, lowbit, reference
from infllm_plus.ops.partial import Band, Partial, Scoring


class Backend(NamedTuple):
    attend: Callable[[Tensor, Tensor, Tensor, Band, Scoring], Partial]
    scan: Callable[[Tensor, Tensor, Tensor], Tensor]


REFERENCE = Backend(reference.attend, lowbit.scan_float32)


@cache
def choose_backend(name: str, device: torch.device, dtype: torch.dtype, features: int) -> Backend:
    if name == "reference":
        return REFERENCE
    # A 16-bit model's queries are about as coarse as int8 already. A float32 model keeps the exact product.
    in_integers = dtype.itemsize == 2 and _multiplies_int8_natively(device)
    candidate = Backend(fused.attend, lowbit.scan_int8 if in_integers else lowbit.scan_float32)
    try:
        with torch.autocast(device.type, enabled=False):
            _compare_with_reference(candidate, device, dtype, features)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError, AttributeError) as error:
        cause = f"torch's fused kernels fail on {device} with {dtype} and heads of {features}: {error}".splitlines()[0]
        if name != "auto":
            raise BackendError(f"{cause}. Set backend to 'auto' or 'reference'.") from error
        warnings.warn(f"{cause}. Using the slower reference backend.", stacklevel=2)
        return REFERENCE
    return candidate


def _multiplies_int8_natively(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_vnni_supported()


def _compare_with_reference(backend: Backend, device: torch.device, dtype: torch.dtype, features: int) -> None:
    generator = torch.Generator().manual_seed(0)
    queries, keys, values = (
        torch.randn(heads, count, features, generator=generator, device="cpu").to(device, dtype)
        for heads, count in ((4, 9), (2, 40), (2, 40))
    )
    scoring = Scoring(features**-0.5)
    for band in (Band(31, window=20), Band(8, nearest=12), Band(40)):
        results = (ops.attend(queries, keys, values, band, scoring) for ops in (backend, REFERENCE))
        for got, expected in zip(*results, strict=True):
            torch.testing.assert_close(got.float(), expected.float(), atol=0.05, rtol=0)
    scan_inputs = (queries[0] * scoring.scale, *lowbit.quantize(keys))
    torch.testing.assert_close(backend.scan(*scan_inputs), REFERENCE.scan(*scan_inputs), atol=0.1, rtol=0)
