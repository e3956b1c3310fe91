"""Quantising at eviction, for the index and for an int8 store, and the scan of the index."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infllm_plus.ops import encoding, lowbit
from infllm_plus.ops.kernels.launch import SMALLEST_TILE, in_rows, launch, padded, tiles
from infllm_plus.ops.kernels.tiles import load_rows, product, store_rows

_LEVELS = tl.constexpr(lowbit.LEVELS)
_LARGEST_CODE = tl.constexpr(encoding.LARGEST_CODE)
_RANGE_ROWS = tl.constexpr(encoding.RANGE_ROWS)
_BLOCKS_IN_A_PROGRAM = 4


def quantize(keys: Tensor) -> tuple[Tensor, Tensor]:
    blocks, kv_heads, size, head_dim = keys.shape
    keys, half = in_rows(keys), head_dim // 2
    codes = keys.new_empty(blocks, kv_heads, size, half, dtype=torch.uint8)
    ranges = keys.new_empty(blocks, kv_heads, size, 2, dtype=torch.float32)
    grid = (blocks, kv_heads, tiles(size, SMALLEST_TILE))
    launch(_quantize, grid, keys, codes, ranges, *keys.stride()[:3], size, half, padded(half), SMALLEST_TILE)
    return codes, ranges


def encode(blocks: Tensor, stored: torch.dtype) -> Tensor:
    if stored != torch.int8:
        return blocks.to(stored)
    *leading, size, head_dim = blocks.shape
    entries = blocks.new_empty(*leading, size + encoding.RANGE_ROWS, head_dim, dtype=stored)
    grid = (blocks.numel() // (size * head_dim), tiles(head_dim, SMALLEST_TILE))
    launch(_encode, grid, blocks.contiguous(), entries, size, padded(size), head_dim, SMALLEST_TILE)
    return entries


def scan(queries: Tensor, codes: Tensor, ranges: Tensor) -> Tensor:
    (blocks, kv_heads, size, half), count = codes.shape, queries.shape[1]
    best = ranges.new_empty(blocks, kv_heads, count)
    most = 64 if queries.itemsize == 2 else SMALLEST_TILE
    rows, columns = SMALLEST_TILE if count <= SMALLEST_TILE else most, min(most, padded(size))
    launch(
        _scan, (tiles(blocks, _BLOCKS_IN_A_PROGRAM), tiles(count, rows), kv_heads), queries.contiguous(), codes, ranges,
        best, *codes.stride()[:2], *ranges.stride()[:2], blocks, count, size, half, padded(half), rows, columns,
        _BLOCKS_IN_A_PROGRAM, num_stages=2,
    )  # fmt: skip
    return best


@triton.jit
def _nearest_code(offsets: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Half to even, as torch rounds: a float32 this large has no fraction left."""
    steps = tl.div_rn(offsets, tl.where(scale > 0, scale, 1.0) + tl.zeros_like(offsets))
    return ((steps + 12582912.0) - 12582912.0).to(tl.int32)


@triton.jit
def _quantize(
    keys: tl.tensor, codes: tl.tensor, ranges: tl.tensor, key_block: tl.tensor, key_head: tl.tensor,
    key_token: tl.tensor, SIZE: tl.constexpr, HALF: tl.constexpr, PADDED: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    block, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token, is_real = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS), tl.arange(0, PADDED)[None, :] < HALF
    rows, present = keys + block * key_block + head * key_head + token * key_token, token < SIZE
    low = load_rows(rows, present, HALF, PADDED).to(tl.float32)
    high = load_rows(rows + HALF, present, HALF, PADDED).to(tl.float32)
    minimum = tl.min(tl.where(is_real, tl.minimum(low, high), float("inf")), 1)
    scale = (tl.max(tl.where(is_real, tl.maximum(low, high), float("-inf")), 1) - minimum) / _LEVELS
    low_codes = _nearest_code(low - minimum[:, None], scale[:, None])
    high_codes = _nearest_code(high - minimum[:, None], scale[:, None])
    key = (block * tl.num_programs(1) + head) * SIZE + token
    store_rows(codes + key * HALF, low_codes | (high_codes << 4), present, HALF)
    tl.store(ranges + 2 * key, minimum, present)
    tl.store(ranges + 2 * key + 1, scale, present)


@triton.jit
def _store_as_bfloat16(target: tl.tensor, exact: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Returns what was stored. It rounds by hand, since Triton's interpreter would truncate."""
    bits = exact.to(tl.int32, bitcast=True)
    upper = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    tl.store(target, upper.to(tl.int16), wanted)
    return (upper << 16).to(tl.float32, bitcast=True)


@triton.jit
def _encode(
    blocks: tl.tensor, entries: tl.tensor,
    SIZE: tl.constexpr, TOKENS: tl.constexpr, HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    block, token = tl.program_id(0).to(tl.int64), tl.arange(0, TOKENS)[:, None]
    feature = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    wanted, entry = (token < SIZE) & (feature < HEAD_DIM)[None, :], entries + block * (SIZE + _RANGE_ROWS) * HEAD_DIM
    exact = tl.load(blocks + (block * SIZE + token) * HEAD_DIM + feature[None, :], wanted, 0.0).to(tl.float32)
    least = tl.min(tl.where(token < SIZE, exact, float("inf")), 0)
    most = tl.max(tl.where(token < SIZE, exact, float("-inf")), 0)
    ranges = (entry + SIZE * HEAD_DIM).to(tl.pointer_type(tl.int16)) + feature
    centre = _store_as_bfloat16(ranges, (least + most) / 2, feature < HEAD_DIM)
    scale = _store_as_bfloat16(
        ranges + HEAD_DIM, tl.maximum(most - centre, centre - least) / _LARGEST_CODE, feature < HEAD_DIM
    )
    codes = _nearest_code(exact - centre[None, :], scale[None, :])
    codes = tl.minimum(tl.maximum(codes, -_LARGEST_CODE), _LARGEST_CODE)
    tl.store(entry + token * HEAD_DIM + feature[None, :], codes.to(tl.int8), wanted)


@triton.jit(
    do_not_specialize=["blocks", "count", "range_block", "range_head"], do_not_specialize_on_alignment=["ranges"]
)
def _scan(
    queries: tl.tensor, codes: tl.tensor, ranges: tl.tensor, best: tl.tensor,
    code_block: tl.tensor, code_head: tl.tensor, range_block: tl.tensor, range_head: tl.tensor,
    blocks: tl.tensor, count: tl.tensor, SIZE: tl.constexpr, HALF: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Codes up to 15 are exact in any float, so they are multiplied as they are and scaled afterwards."""
    query, head = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(2)
    rows = queries + (head * count + query) * (2 * HALF)
    low, high = load_rows(rows, query < count, HALF, PADDED), load_rows(rows + HALF, query < count, HALF, PADDED)
    sums = tl.sum(low.to(tl.float32) + high.to(tl.float32), 1)
    first = tl.program_id(0) * BLOCKS
    for block in range(first, tl.minimum(first + BLOCKS, blocks)):
        largest = tl.full([ROWS], float("-inf"), tl.float32)
        for start in tl.static_range(0, SIZE, COLUMNS):
            token = start + tl.arange(0, COLUMNS)
            packed = load_rows(codes + block * code_block + head * code_head + token * HALF, token < SIZE, HALF, PADDED)
            products = product(low, tl.trans((packed & _LEVELS).to(tl.float32).to(low.dtype)), None)
            products = product(high, tl.trans((packed >> 4).to(tl.float32).to(low.dtype)), products)
            own_ranges = ranges + block * range_block + head * range_head + 2 * token
            minimum, scale = tl.load(own_ranges, token < SIZE, 0.0), tl.load(own_ranges + 1, token < SIZE, 0.0)
            logits = products * scale[None, :] + sums[:, None] * minimum[None, :]
            largest = tl.maximum(largest, tl.max(tl.where((token < SIZE)[None, :], logits, float("-inf")), 1))
        tl.store(best + (block * tl.num_programs(2) + head) * count + query, largest, query < count)
