"""Turn a matrix of weights into 8-bit integers.

A few channels of a model's states are hundreds of times larger than the rest, which plain rounding would turn to zero.
An orthogonal matrix H spreads them over their neighbours, and changes no product: (x H)(W H)^T = x W^T. The idea is
QuaRot's (Ashkboos et al., 2024). It needs no calibration.
"""

import math
from functools import cache

import torch
from torch import Tensor

LARGEST_CODE = 127
_SMALLEST_PEAK = 1e-15  # Stands in for the peak of a row of zeros, so that one can divide by it.
GROUP, SMALLEST_GROUP = 32, 16
_WEIGHTS_AT_ONCE = 1 << 17  # So that the passes over a piece find it in the processor's cache.


def group_size(features: int) -> int:
    """How many neighbouring channels are mixed: a power of two that divides their number."""
    return math.gcd(features, GROUP)


@cache
def hadamard(size: int, gain: float = 1.0) -> Tensor:
    """Sylvester's matrix [size, size], orthogonal but for `gain`. Entry (i, j) has the sign (-1)^popcount(i & j)."""
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    with torch.inference_mode(False):
        return torch.tensor(signs, dtype=torch.float32, device="cpu") * (gain / math.sqrt(size))


def row_peaks(rows: Tensor) -> Tensor:
    """The largest magnitude in each row, as [..., 1]. It is NaN for a row that holds one."""
    return rows.abs().amax(-1, keepdim=True).clamp_min_(_SMALLEST_PEAK)


def round_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 codes [out, in] and a scale for each row [out], whose product is close to the rotated weight.

    Without VNNI, an x86 processor adds the products of two neighbouring channels in 16 bits. Inputs go up to 255, so
    each pair of codes must add up to at most 128: 255 * 128 < 2^15. That costs half a bit. It holds on every
    processor, so that all of them compute the same thing.
    """
    features = weight.shape[1]
    rotation, step = hadamard(group_size(features)), max(1, _WEIGHTS_AT_ONCE // features)
    codes = torch.empty(weight.shape, dtype=torch.int8, device="cpu")
    scales = torch.empty(len(weight), 1, dtype=torch.float32, device="cpu")
    for rows, row_codes, row_scales in zip(weight.split(step), codes.split(step), scales.split(step), strict=True):
        rows = rows.float().reshape(-1, len(rotation)).mm(rotation).view(-1, features)
        peaks = torch.maximum(row_peaks(rows), row_peaks(rows[:, 0::2] + rows[:, 1::2]))
        torch.div(peaks, LARGEST_CODE, out=row_scales)
        row_codes.copy_(rows.mul_(row_scales.reciprocal()).round_())
    return codes, scales[:, 0]
