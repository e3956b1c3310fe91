"""The 4-bit form of keys, and products against it.

`codes` [..., head_dim / 2] holds channel `i` in the low half of byte `i` and channel `i + head_dim / 2` in the high
half. `ranges` [..., 2] holds each key's minimum and scale. A scan takes queries [queries, head_dim] and one KV head's
codes [blocks, block size, head_dim / 2], and gives each block's largest product: [blocks, queries].
"""

from collections.abc import Callable

import torch
from torch import Tensor

RANGE_BYTES = 8
LEVELS = 15
_INT8_ALIGNMENT = 8
_INT8_FEWEST_KEYS = 17  # CUDA's int8 product refuses fewer rows.


def quantize(keys: Tensor) -> tuple[Tensor, Tensor]:
    keys = keys.float()
    minimum = keys.amin(-1, keepdim=True)
    scale = (keys.amax(-1, keepdim=True) - minimum) / LEVELS
    low, high = (keys - minimum).div_(scale).nan_to_num_(0.0).round_().to(torch.uint8).chunk(2, -1)
    return low | (high << 4), torch.cat([minimum, scale], -1)


def scan_heads(scan: Callable[..., Tensor], queries: Tensor, codes: Tensor, ranges: Tensor) -> Tensor:
    """`scan` for each KV head: queries [KV heads, queries, head_dim] give [blocks, KV heads, queries]."""
    return torch.stack([scan(own, codes[:, head], ranges[:, head]) for head, own in enumerate(queries)], 1)


def scan_float32(queries: Tensor, codes: Tensor, ranges: Tensor) -> Tensor:
    keys = _unpack(codes).float().mul_(ranges[..., 1:]).add_(ranges[..., :1])
    return (keys @ queries.float().T).amax(1)


def scan_int8(queries: Tensor, codes: Tensor, ranges: Tensor) -> Tensor:
    """Multiply the codes as they are, in integer arithmetic. The queries are rounded to 8 bits for it."""
    count, head_dim = queries.shape
    if head_dim % _INT8_ALIGNMENT:
        return scan_float32(queries, codes, ranges)
    if (blocks := len(codes)) * codes.shape[1] < _INT8_FEWEST_KEYS:  # Pad it, so that a block scores alike in any tile.
        return scan_int8(queries, *(part.repeat(_INT8_FEWEST_KEYS, 1, 1) for part in (codes, ranges)))[:blocks]
    exact = torch.nn.functional.pad(queries.float(), (0, 0, 0, -count % _INT8_ALIGNMENT))
    unit = exact.abs().amax(-1).clamp_min(torch.finfo(torch.float32).tiny) / 127
    rounded = (exact / unit[:, None]).round_().to(torch.int8)
    # Codes centred on zero keep the queries' rounding errors from adding up.
    centred = _unpack(codes).view(torch.int8).sub_(8).flatten(0, 1)
    products = torch._int_mm(centred, rounded.T).unflatten(0, codes.shape[:2])
    minimum, scale = ranges[..., :1], ranges[..., 1:]
    logits = (products * scale).addcmul_(minimum + 8 * scale, exact.sum(-1) / unit)
    return (logits.amax(1) * unit)[:, :count]


def _unpack(codes: Tensor) -> Tensor:
    return torch.cat([codes & LEVELS, codes >> 4], -1)
