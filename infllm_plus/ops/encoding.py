"""Blocks as `kv_dtype` stores them. A block is [..., tokens, head_dim].

In int8 each channel has its own centre and scale over the block's tokens, since a few channels of a key can be a
hundred times the rest. Those two are bfloat16, and their bytes follow the tokens as four more rows.
"""

import torch
from torch import Tensor

RANGE_ROWS = 4
LARGEST_CODE = 127


def stored_dtype(kv_dtype: str | None, dtype: torch.dtype) -> torch.dtype:
    """A 16-bit model keeps its own format: the other one would save nothing."""
    wanted = dtype if kv_dtype is None else getattr(torch, kv_dtype)
    return wanted if wanted.itemsize < dtype.itemsize else dtype


def stored_feature_bytes(block_size: int, stored: torch.dtype) -> int:
    """For one channel of one head, over all the tokens of a block."""
    return block_size + RANGE_ROWS if stored == torch.int8 else block_size * stored.itemsize


def encode(blocks: Tensor, stored: torch.dtype) -> Tensor:
    if stored != torch.int8:
        return blocks.to(stored)
    exact = blocks.float()
    centre = ((exact.amin(-2, keepdim=True) + exact.amax(-2, keepdim=True)) / 2).bfloat16()
    offsets = exact - centre
    scale = (offsets.abs().amax(-2, keepdim=True) / LARGEST_CODE).bfloat16()
    codes = offsets.div_(scale).nan_to_num_(0.0).round_().clamp_(-LARGEST_CODE, LARGEST_CODE).to(torch.int8)
    ranges = torch.cat([centre, scale], -1).contiguous().view(torch.int8)
    return torch.cat([codes, ranges.view(*codes.shape[:-2], RANGE_ROWS, -1)], -2)


def decode(entries: Tensor, dtype: torch.dtype) -> Tensor:
    if entries.dtype != torch.int8:
        return entries.to(dtype)
    ranges = entries[..., -RANGE_ROWS:, :].flatten(-2).contiguous().view(torch.bfloat16)
    centre, scale = ranges.float().unsqueeze(-2).chunk(2, -1)
    limit = torch.finfo(dtype).max  # Rounding must not carry a large float16 over the edge.
    return entries[..., :-RANGE_ROWS, :].float().mul_(scale).add_(centre).clamp_(-limit, limit).to(dtype)
