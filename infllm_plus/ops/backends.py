"""Choosing the ops for a device. The fused kernels are private to torch, so each is tried before it is trusted."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.errors import BackendError
from infllm_plus.ops import fused, groups, lowbit, reference
from infllm_plus.ops.partial import Attended, Band, Group, Partial, Scoring, merge, with_sinks


class Backend(NamedTuple):
    attend: Callable[[Tensor, Tensor, Tensor, Band, Scoring], Partial]
    scan: Callable[[Tensor, Tensor, Tensor], Tensor]
    received_mass: Callable[[Tensor, Tensor, Band, Scoring, Tensor], Tensor] = reference.received_mass
    joins_groups: bool = False  # Whether ops/groups.py takes the calls that it supports.

    def attend_group(self, group: Group) -> Partial:
        partial = self.attend(group.queries, group.keys, group.values, group.band, group.scoring)
        return partial if group.bias is None else Partial(partial.output, partial.lse + group.bias)

    def attend_and_score(self, parts: Sequence[Group], scored: int) -> Attended:
        """One softmax over `parts`, with masses for the first `scored`. Every query sees a key of the first part."""
        if self.joins_groups and groups.supports(parts):
            return groups.attend(parts, scored)
        output, lse = with_sinks(merge(*map(self.attend_group, parts)), parts[0].scoring)
        masses = [
            self.received_mass(queries, keys, band, scoring, lse if bias is None else lse - bias)
            for queries, keys, _, band, scoring, bias in parts[:scored]
        ]
        return Attended(output, masses)


REFERENCE = Backend(reference.attend, lowbit.scan_float32)


@cache
def choose_backend(name: str, device: torch.device, dtype: torch.dtype, features: int) -> Backend:
    if name == "reference":
        return REFERENCE
    # A 16-bit model's queries are about as coarse as int8 already. A float32 model keeps the exact product.
    in_integers = dtype.itemsize == 2 and _multiplies_int8_natively(device)
    candidate = Backend(fused.attend, lowbit.scan_int8 if in_integers else lowbit.scan_float32, joins_groups=True)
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
    near, far = (Group(queries, keys, values, band, scoring) for band in (Band(31, window=20), Band(8, nearest=12)))
    ours, theirs = (ops.attend_and_score([near, far], 1) for ops in (backend, REFERENCE))
    torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0, check_dtype=False)
    scan_inputs = (queries[0] * scoring.scale, *lowbit.quantize(keys))
    torch.testing.assert_close(backend.scan(*scan_inputs), REFERENCE.scan(*scan_inputs), atol=0.1, rtol=0)
