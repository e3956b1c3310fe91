"""One decoded token of each sequence: rotate it, append it to its span, and attend.

The kernel finds each span through a table of addresses, so one CUDA graph serves every cache at every length.
"""

import triton
import triton.language as tl
from torch import Tensor

from infllm_plus.ops.kernels.launch import attention_tiling, card_of, in_rows, launch, padded
from infllm_plus.ops.kernels.splits import count_splits, empty_parts, join_parts, own_keys
from infllm_plus.ops.kernels.tiles import absorb, conclude, load_rotated, load_rows, product, store_rows, to_logits
from infllm_plus.ops.partial import Scoring
from infllm_plus.ops.rope import Rope


def attend_tokens(
    queries: Tensor, keys: Tensor, values: Tensor, addresses: Tensor, rope: Rope, scoring: Scoring
) -> Tensor:
    """Token `i` belongs to the span at `addresses[i]`, as `token_addresses` gives them. Sinks are included."""
    (heads, rows, head_dim), kv_heads = queries.shape, keys.shape[0]
    queries, keys, values = in_rows(queries), in_rows(keys), in_rows(values)
    card, group = card_of(queries.device), heads // kv_heads
    tiling = attention_tiling(card, True, head_dim, queries.itemsize)
    splits = count_splits(card, rows * kv_heads)
    outputs, lses = empty_parts(queries, splits)
    softcap = None if scoring.softcap is None else float(scoring.softcap)
    launch(
        _decode, (rows, kv_heads, splits), queries, keys, values, addresses, outputs, lses,
        *queries.stride()[:2], *keys.stride()[:2], *values.stride()[:2], addresses.stride(0),
        group, float(scoring.scale), softcap, scoring.slopes,
        head_dim, padded(head_dim), rope.width, rope.interleaved, padded(group), tiling.columns,
        min(16, head_dim * queries.itemsize & -head_dim * queries.itemsize),
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return join_parts(outputs, lses, queries.dtype, scoring.sinks).output


@triton.jit
def _buffer(field: tl.tensor, like: tl.tensor, HEAD_DIM: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """This program's KV head of a buffer. Without the hint, the loads would be narrow and not pipelined."""
    start = tl.multiple_of(tl.load(field).to(like.dtype), ALIGNMENT)
    return start + tl.program_id(1) * tl.load(field + 1) * HEAD_DIM


@triton.jit(do_not_specialize=["group", "line"], do_not_specialize_on_alignment=["addresses"])
def _decode(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, addresses: tl.tensor, outputs: tl.tensor, lses: tl.tensor,
    query_head: tl.tensor, query_row: tl.tensor, key_head: tl.tensor, key_row: tl.tensor,
    value_head: tl.tensor, value_row: tl.tensor, line: tl.tensor,
    group: tl.tensor, scale: tl.tensor, softcap: tl.tensor, slopes: tl.tensor,
    HEAD_DIM: tl.constexpr, PADDED: tl.constexpr, WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr, COLUMNS: tl.constexpr, ALIGNMENT: tl.constexpr,
) -> None:  # fmt: skip
    row, kv_head, member = tl.program_id(0), tl.program_id(1), tl.arange(0, HEADS)
    fields, head, present, same = addresses + row * line, kv_head * group + member, member < group, member * 0
    span_keys = _buffer(fields, keys, HEAD_DIM, ALIGNMENT)
    span_values = _buffer(fields + 2, keys, HEAD_DIM, ALIGNMENT)
    cos, sin = tl.load(fields + 6).to(lses.dtype) + same, tl.load(fields + 7).to(lses.dtype) + same
    earlier = tl.load(fields + 8).to(tl.int32)
    own_slopes = None if slopes is None else tl.load(slopes + head, present, 0.0).to(tl.float32)
    own_query = queries + head * query_head + row * query_row
    tile = load_rotated(own_query, cos, sin, present, HEAD_DIM, PADDED, WIDTH, INTERLEAVED)

    peak, mass = tl.full([HEADS], float("-inf"), tl.float32), tl.zeros([HEADS], tl.float32)
    output = tl.zeros([HEADS, PADDED], tl.float32)
    if tl.program_id(2) == 0:  # It stores the new token, and starts its softmax from it. No program reads it back.
        own_key = keys + kv_head * key_head + row * key_row + same
        rotated = load_rotated(own_key, cos, sin, present, HEAD_DIM, PADDED, WIDTH, INTERLEAVED)
        value = load_rows(values + kv_head * value_head + row * value_row + same, present, HEAD_DIM, PADDED)
        store_rows(span_keys + earlier * HEAD_DIM + same, rotated, member == 0, HEAD_DIM)
        store_rows(span_values + earlier * HEAD_DIM + same, value, member == 0, HEAD_DIM)
        if tl.load(fields + 4) != 0:
            unrotated = _buffer(fields + 4, keys, HEAD_DIM, ALIGNMENT) + same
            store_rows(unrotated, load_rows(own_key, present, HEAD_DIM, PADDED), member == 0, HEAD_DIM)
        own_product = tl.sum(tile.to(tl.float32) * rotated.to(tl.float32), 1)
        peak, mass, output = to_logits(own_product, 0, scale, softcap, None), mass + 1, value.to(tl.float32)

    first, stop = own_keys(earlier * 0, earlier, COLUMNS)
    for start in range(first, stop, COLUMNS):
        key = start + tl.arange(0, COLUMNS)
        products = product(tile, tl.trans(load_rows(span_keys + key * HEAD_DIM, key < stop, HEAD_DIM, PADDED)), None)
        logits = to_logits(products, earlier - key[None, :], scale, softcap, own_slopes)
        value_tile = load_rows(span_values + key * HEAD_DIM, key < stop, HEAD_DIM, PADDED)
        logits = tl.where((key < stop)[None, :], logits, float("-inf"))
        peak, mass, output = absorb(logits, 1.0, value_tile, peak, mass, output)

    output, lse = conclude(peak, mass, output)
    place = (row * tl.num_programs(1) * group + head) * tl.num_programs(2) + tl.program_id(2)
    store_rows(outputs + place * HEAD_DIM, output, present, HEAD_DIM)
    tl.store(lses + place, lse, present)
