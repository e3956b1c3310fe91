"""Writing into a span, each in one launch: a step's own tokens, and blocks from the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infllm_plus.ops.encoding import RANGE_ROWS
from infllm_plus.ops.kernels.launch import in_rows, launch, padded, tiles
from infllm_plus.ops.kernels.tiles import load_rotated, load_rows, partner_features, store_rows, turn
from infllm_plus.ops.span import Span

_TOKENS = 16


def append(span: Span, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    (heads, count, head_dim), kv_heads = queries.shape, keys.shape[0]
    queries, keys, values = in_rows(queries), in_rows(keys), in_rows(values)
    rotated = queries.new_empty(heads, count, head_dim)
    launch(
        _append, (tiles(count, _TOKENS), kv_heads + heads), queries, keys, values, *span.table,
        rotated, span.keys, span.values, span.unrotated, *queries.stride()[:2], *keys.stride()[:2],
        *values.stride()[:2], span.keys.stride(0), span.values.stride(0),
        0 if span.unrotated is None else span.unrotated.stride(0), span.keys.shape[1] - count, count, kv_heads,
        head_dim, padded(head_dim), span.rope.width, span.rope.interleaved, _TOKENS,
    )  # fmt: skip
    return rotated


def place(span: Span, entries: Tensor, slots: Tensor | None) -> None:
    kv_heads, count, head_dim = span.keys.shape
    is_int8 = entries.dtype == torch.int8
    launch(
        _place, (tiles(count, _TOKENS), kv_heads), entries, slots, *span.table, span.keys, span.values,
        *entries.stride()[:3], span.keys.stride(0), span.values.stride(0),
        entries.shape[3] - RANGE_ROWS * is_int8, count, torch.finfo(span.keys.dtype).max,
        head_dim, padded(head_dim), span.rope.width, span.rope.interleaved, _TOKENS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["earlier", "count", "kv_heads"])
def _append(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    rotated: tl.tensor, span_keys: tl.tensor, span_values: tl.tensor, unrotated: tl.tensor,
    query_head: tl.tensor, query_token: tl.tensor, key_head: tl.tensor, key_token: tl.tensor,
    value_head: tl.tensor, value_token: tl.tensor,
    span_key_head: tl.tensor, span_value_head: tl.tensor, unrotated_head: tl.tensor,
    earlier: tl.tensor, count: tl.tensor, kv_heads: tl.tensor,
    HEAD_DIM: tl.constexpr, PADDED: tl.constexpr, WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1).to(tl.int64)
    present, cosines, sines = token < count, cos + token * WIDTH, sin + token * WIDTH
    if head < kv_heads:
        own_keys, target = keys + head * key_head + token * key_token, (earlier + token) * HEAD_DIM
        turned = load_rotated(own_keys, cosines, sines, present, HEAD_DIM, PADDED, WIDTH, INTERLEAVED)
        store_rows(span_keys + head * span_key_head + target, turned, present, HEAD_DIM)
        own_values = load_rows(values + head * value_head + token * value_token, present, HEAD_DIM, PADDED)
        store_rows(span_values + head * span_value_head + target, own_values, present, HEAD_DIM)
        if unrotated is not None:
            plain = load_rows(own_keys, present, HEAD_DIM, PADDED)
            store_rows(unrotated + head * unrotated_head + token * HEAD_DIM, plain, present, HEAD_DIM)
    else:
        own_queries = queries + (head - kv_heads) * query_head + token * query_token
        turned = load_rotated(own_queries, cosines, sines, present, HEAD_DIM, PADDED, WIDTH, INTERLEAVED)
        store_rows(rotated + ((head - kv_heads) * count + token) * HEAD_DIM, turned, present, HEAD_DIM)


@triton.jit(do_not_specialize=["size", "count"], do_not_specialize_on_alignment=["slots"])
def _place(
    entries: tl.tensor, slots: tl.tensor, cos: tl.tensor, sin: tl.tensor, span_keys: tl.tensor, span_values: tl.tensor,
    entry_part: tl.tensor, entry_head: tl.tensor, entry_slot: tl.tensor,
    span_key_head: tl.tensor, span_value_head: tl.tensor, size: tl.tensor, count: tl.tensor, limit: tl.tensor,
    HEAD_DIM: tl.constexpr, PADDED: tl.constexpr, WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1).to(tl.int64)
    present, feature = token < count, tl.arange(0, PADDED)[None, :]
    dtype: tl.constexpr = span_keys.dtype.element_ty
    slot = token // size if slots is None else tl.load(slots + token // size, present, 0)
    block, within = (entries + head * entry_head + slot.to(tl.int64) * entry_slot)[:, None], (token % size)[:, None]
    wanted, turns = present[:, None] & (feature < HEAD_DIM), present[:, None] & (feature < WIDTH)
    keys = _stored(block, within, feature, wanted, size, limit, HEAD_DIM).to(dtype)
    partners = _stored(block, within, partner_features(WIDTH, INTERLEAVED, PADDED), turns, size, limit, HEAD_DIM)
    turned = turn(keys, partners.to(dtype), cos + token * WIDTH, sin + token * WIDTH, present, WIDTH)
    store_rows(span_keys + head * span_key_head + token * HEAD_DIM, turned, present, HEAD_DIM)
    values = _stored(block + entry_part, within, feature, wanted, size, limit, HEAD_DIM)
    store_rows(span_values + head * span_value_head + token * HEAD_DIM, values, present, HEAD_DIM)


@triton.jit
def _stored(
    block: tl.tensor, token: tl.tensor, feature: tl.tensor, wanted: tl.tensor, size: tl.tensor, limit: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    states = tl.load(block + token * HEAD_DIM + feature, wanted, 0)
    if states.dtype == tl.int8:
        ranges = (block + size * HEAD_DIM).to(tl.pointer_type(tl.bfloat16)) + feature
        centre, scale = tl.load(ranges, wanted, 0.0), tl.load(ranges + HEAD_DIM, wanted, 0.0)
        states = states.to(tl.float32) * scale.to(tl.float32) + centre.to(tl.float32)
        states = tl.where(states > limit, limit, tl.where(states < -limit, -limit, states))
    return states
