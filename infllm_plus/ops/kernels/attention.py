"""Attention over any band, with a soft cap and ALiBi, and the probability that each key received.

A tile's rows run over tokens and, within a token, over the heads that share a KV head, so keys are read once for all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infllm_plus.ops.kernels.launch import SMALLEST_TILE, attention_tiling, card_of, in_rows, launch, padded, tiles
from infllm_plus.ops.kernels.splits import count_splits, empty_parts, join_parts, own_keys
from infllm_plus.ops.kernels.tiles import LOG2_E, absorb, conclude, load_rows, product, store_rows, to_logits
from infllm_plus.ops.partial import Band, Partial, Scoring, nothing_seen

_NO_WINDOW = 1 << 30
_VARYING = ["count", "total", "group", "offset", "window", "nearest"]  # A new value must not compile a new kernel.


def attend(queries: Tensor, keys: Tensor, values: Tensor, band: Band, scoring: Scoring) -> Partial:
    (heads, count, features), (kv_heads, total, _) = queries.shape, keys.shape
    if not total:
        return nothing_seen(queries)
    queries, keys, values = in_rows(queries), in_rows(keys), in_rows(values)
    card, rows = card_of(queries.device), count * heads // kv_heads
    tiling = attention_tiling(card, rows <= SMALLEST_TILE, features, queries.itemsize)
    splits = count_splits(card, tiles(rows, tiling.rows) * kv_heads)
    if splits > 1:
        output, lse = empty_parts(queries, splits)
    else:
        output, lse = queries.new_empty(count, heads, features), queries.new_empty(count, heads, dtype=torch.float32)
    launch(
        _attend, (tiles(rows, tiling.rows), kv_heads, splits), queries, keys, values, output, lse,
        *queries.stride()[:2], *keys.stride()[:2], *values.stride()[:2],
        count, total, heads // kv_heads, *_numbers(band, scoring),
        features, padded(features), tiling.rows, tiling.columns, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return join_parts(output, lse, queries.dtype) if splits > 1 else Partial(output.transpose(0, 1), lse.T)


def received_mass(queries: Tensor, keys: Tensor, band: Band, scoring: Scoring, lse: Tensor) -> Tensor:
    (heads, count, features), (kv_heads, total, _) = queries.shape, keys.shape
    mass = lse.new_empty(heads, total)
    if total:
        queries, keys = in_rows(queries), in_rows(keys)
        side = SMALLEST_TILE if queries.itemsize > 2 else 64 if features <= 128 else 32
        launch(
            _received_mass, (tiles(total, side), heads), queries, keys, lse.contiguous(), mass,
            *queries.stride()[:2], *keys.stride()[:2], count, total, heads // kv_heads, *_numbers(band, scoring),
            features, padded(features), side, num_stages=2,
        )  # fmt: skip
    return mass


def _numbers(band: Band, scoring: Scoring) -> tuple:
    window = _NO_WINDOW if band.window is None else min(band.window, _NO_WINDOW)
    softcap = None if scoring.softcap is None else float(scoring.softcap)
    return band.offset, window, band.nearest, float(scoring.scale), softcap, scoring.slopes


@triton.jit(do_not_specialize=_VARYING)
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, outputs: tl.tensor, lses: tl.tensor,
    query_head: tl.tensor, query_token: tl.tensor, key_head: tl.tensor, key_token: tl.tensor,
    value_head: tl.tensor, value_token: tl.tensor, count: tl.tensor, total: tl.tensor, group: tl.tensor,
    offset: tl.tensor, window: tl.tensor, nearest: tl.tensor, scale: tl.tensor, softcap: tl.tensor, slopes: tl.tensor,
    FEATURES: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    first_row, kv_head = tl.program_id(0) * ROWS, tl.program_id(1).to(tl.int64)
    row = first_row + tl.arange(0, ROWS)
    token, head = row // group, kv_head * group + row % group
    tile = load_rows(queries + head * query_head + token.to(tl.int64) * query_token, token < count, FEATURES, PADDED)
    own_slopes = None if slopes is None else tl.load(slopes + head).to(tl.float32)
    keys, values = keys + kv_head * key_head, values + kv_head * value_head

    # The tiles from `inner` to `outer` are seen whole by every row, and need no mask.
    earliest, latest = offset + first_row // group, offset + tl.minimum((first_row + ROWS - 1) // group, count - 1)
    first, stop = own_keys(tl.maximum(earliest - window + 1, 0), tl.minimum(latest + 1 - nearest, total), COLUMNS)
    inner = first + tl.cdiv(tl.maximum(latest - window + 1 - first, 0), COLUMNS) * COLUMNS
    outer = inner + tl.maximum(tl.minimum(earliest + 1 - nearest, stop) - inner, 0) // COLUMNS * COLUMNS

    peak, mass = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    output, column = tl.zeros([ROWS, PADDED], tl.float32), tl.arange(0, COLUMNS)
    whole = tl.full([COLUMNS], True, tl.int1)
    for start in range(inner, outer, COLUMNS):
        key = start + column
        products = product(tile, tl.trans(load_rows(keys + key * key_token, whole, FEATURES, PADDED)), None)
        logits = to_logits(products, offset + token[:, None] - key[None, :], scale, softcap, own_slopes)
        value_tile = load_rows(values + key * value_token, whole, FEATURES, PADDED)
        peak, mass, output = absorb(logits, value_tile, peak, mass, output)
    for start in range(first, stop - (outer - inner), COLUMNS):
        key = tl.where(start < inner, start, start + outer - inner) + column
        products = product(tile, tl.trans(load_rows(keys + key * key_token, key < stop, FEATURES, PADDED)), None)
        distances = offset + token[:, None] - key[None, :]
        seen = (key < stop)[None, :] & (distances >= nearest) & (distances < window)
        logits = tl.where(seen, to_logits(products, distances, scale, softcap, own_slopes), float("-inf"))
        value_tile = load_rows(values + key * value_token, key < stop, FEATURES, PADDED)
        peak, mass, output = absorb(logits, value_tile, peak, mass, output)
    output, lse = conclude(peak, mass, output)
    place = (token * tl.num_programs(1) * group + head) * tl.num_programs(2) + tl.program_id(2)
    store_rows(outputs + place * FEATURES, output, token < count, FEATURES)
    tl.store(lses + place, lse, token < count)


@triton.jit(do_not_specialize=_VARYING)
def _received_mass(
    queries: tl.tensor, keys: tl.tensor, lses: tl.tensor, masses: tl.tensor,
    query_head: tl.tensor, query_token: tl.tensor, key_head: tl.tensor, key_token: tl.tensor,
    count: tl.tensor, total: tl.tensor, group: tl.tensor,
    offset: tl.tensor, window: tl.tensor, nearest: tl.tensor, scale: tl.tensor, softcap: tl.tensor, slopes: tl.tensor,
    FEATURES: tl.constexpr, PADDED: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    key, head = tl.program_id(0) * SIDE + tl.arange(0, SIDE), tl.program_id(1).to(tl.int64)
    key_tile = load_rows(keys + head // group * key_head + key * key_token, key < total, FEATURES, PADDED)
    own_slopes = None if slopes is None else tl.load(slopes + head + tl.zeros([SIDE], tl.int32)).to(tl.float32)
    mass = tl.zeros([SIDE, SIDE], tl.float32)
    for first in range(0, count, SIDE):
        token = first + tl.arange(0, SIDE)
        tile = load_rows(queries + head * query_head + token * query_token, token < count, FEATURES, PADDED)
        distances = offset + token[:, None] - key[None, :]
        logits = to_logits(product(tile, tl.trans(key_tile), None), distances, scale, softcap, own_slopes)
        lse = tl.load(lses + head * count + token, token < count, 0.0)
        seen = (token < count)[:, None] & (distances >= nearest) & (distances < window)
        mass += tl.exp2(tl.where(seen, logits - lse[:, None] * LOG2_E, float("-inf")))
    tl.store(masses + head * total + key, tl.sum(mass, 0), key < total)
