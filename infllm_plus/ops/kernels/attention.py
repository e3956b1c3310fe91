"""Attention over any band, with a soft cap and ALiBi, and the probability that each key received.

A tile's rows run over tokens and, within a token, over the heads that share a KV head, so keys are read once for all.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from infllm_plus.ops.kernels.launch import SMALLEST_TILE, attention_tiling, card_of, in_rows, launch, padded, tiles
from infllm_plus.ops.kernels.splits import count_splits, empty_parts, join_parts, own_keys
from infllm_plus.ops.kernels.tiles import LOG2_E, absorb, conclude, load_rows, product, store_rows, to_logits
from infllm_plus.ops.partial import Band, Partial, Scoring, nothing_seen
from infllm_plus.ops.steps import Stairs

_NO_WINDOW = 1 << 30
_VARYING = ["count", "total", "group", "offset", "window", "nearest"]  # A new value must not compile a new kernel.


def attend(queries: Tensor, keys: Tensor, values: Tensor, band: Band, scoring: Scoring) -> Partial:
    return _launch(queries, keys, values, band, scoring, None) if keys.shape[1] else nothing_seen(queries)


def attend_chunk(queries: Tensor, keys: Tensor, values: Tensor, stairs: Stairs, scoring: Scoring) -> Partial:
    """All the steps in one launch."""
    return _launch(queries, keys, values, Band(keys.shape[1] - queries.shape[1], stairs.window), scoring, stairs)


def _launch(
    queries: Tensor, keys: Tensor, values: Tensor, band: Band, scoring: Scoring, stairs: Stairs | None
) -> Partial:
    (heads, count, head_dim), (kv_heads, total, _) = queries.shape, keys.shape
    queries, keys, values = in_rows(queries), in_rows(keys), in_rows(values)
    card, group = card_of(queries.device), heads // kv_heads
    lengths = [step.stop_query - step.first_query for step in stairs.steps] if stairs else [count]
    tiling = attention_tiling(card, max(lengths) * group <= SMALLEST_TILE, head_dim, queries.itemsize)
    programs = len(lengths) * tiles(max(lengths) * group, tiling.rows)
    splits = count_splits(card, programs * kv_heads)

    # What a call does not use still gets a tensor of the same type, so that one compiled kernel serves all calls.
    if splits > 1:
        output, (parts, lse) = queries, empty_parts(queries, splits)
    else:
        output = queries.new_empty(count, heads, head_dim)
        parts = lse = queries.new_empty(count, heads, dtype=torch.float32)
    table = stairs.table if stairs else _no_table(queries.device)
    initial, replaced = keys, 0
    if stairs and stairs.initial is not None:
        initial, replaced = stairs.initial.contiguous(), stairs.initial.shape[2] // len(lengths)
    launch(
        _attend, (programs, kv_heads, splits), queries, keys, values, table, initial, output, parts, lse,
        *queries.stride()[:2], *keys.stride()[:2], *values.stride()[:2],
        len(lengths) if stairs else 0, replaced, count, total, group, *_numbers(band, scoring),
        head_dim, padded(head_dim), tiling.rows, tiling.columns, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return join_parts(parts, lse, queries.dtype) if splits > 1 else Partial(output.transpose(0, 1), lse.T)


@cache
def _no_table(device: torch.device) -> Tensor:
    return torch.empty(3, dtype=torch.long, device=device)


def received_mass(queries: Tensor, keys: Tensor, band: Band, scoring: Scoring, lse: Tensor) -> Tensor:
    (heads, count, head_dim), (kv_heads, total, _) = queries.shape, keys.shape
    mass = lse.new_empty(heads, total)
    if total:
        queries, keys = in_rows(queries), in_rows(keys)
        side = SMALLEST_TILE if queries.itemsize > 2 else 64 if head_dim <= 128 else 32
        launch(
            _received_mass, (tiles(total, side), heads), queries, keys, lse.contiguous(), mass,
            *queries.stride()[:2], *keys.stride()[:2], count, total, heads // kv_heads, *_numbers(band, scoring),
            head_dim, padded(head_dim), side, num_stages=2,
        )  # fmt: skip
    return mass


def _numbers(band: Band, scoring: Scoring) -> tuple:
    window = _NO_WINDOW if band.window is None else min(band.window, _NO_WINDOW)
    softcap = None if scoring.softcap is None else float(scoring.softcap)
    return band.offset, window, band.nearest, float(scoring.scale), softcap, scoring.slopes


@triton.jit(do_not_specialize=[*_VARYING, "steps", "replaced"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, stairs: tl.tensor, initial: tl.tensor,
    outputs: tl.tensor, parts: tl.tensor, lses: tl.tensor,
    query_head: tl.tensor, query_token: tl.tensor, key_head: tl.tensor, key_token: tl.tensor,
    value_head: tl.tensor, value_token: tl.tensor,
    steps: tl.tensor, replaced: tl.tensor, count: tl.tensor, total: tl.tensor, group: tl.tensor,
    offset: tl.tensor, window: tl.tensor, nearest: tl.tensor, scale: tl.tensor, softcap: tl.tensor, slopes: tl.tensor,
    HEAD_DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """With `steps` above 0, `stairs` is a `Stairs.table`, and `initial` stands in for each step's first keys."""
    step_tiles = tl.num_programs(0) // tl.maximum(steps, 1)
    step, kv_head = tl.program_id(0) // step_tiles, tl.program_id(1).to(tl.int64)
    first_query = tl.load(stairs + 3 * step, steps > 0, 0).to(tl.int32)
    stop_query = tl.load(stairs + 3 * step + 1, steps > 0, count).to(tl.int32)
    first_key = tl.load(stairs + 3 * step + 2, steps > 0, 0).to(tl.int32)
    first_row = first_query * group + tl.program_id(0) % step_tiles * ROWS
    if first_row >= stop_query * group:  # This step is shorter than the longest.
        return
    row = first_row + tl.arange(0, ROWS)
    token, head = row // group, kv_head * group + row % group
    present = token < stop_query
    tile = load_rows(queries + head * query_head + token.to(tl.int64) * query_token, present, HEAD_DIM, PADDED)
    own_slopes = None if slopes is None else tl.load(slopes + head).to(tl.float32)
    keys, values = keys + kv_head * key_head, values + kv_head * value_head
    initial_keys = initial + ((kv_head * steps + step) * replaced - first_key) * HEAD_DIM
    initial_values = initial_keys + tl.num_programs(1).to(tl.int64) * steps * replaced * HEAD_DIM

    # The tiles from `inner` to `outer` are seen whole by every row, and lie in the buffer. They need no mask.
    earliest = offset + first_row // group
    latest = offset + tl.minimum((first_row + ROWS - 1) // group, stop_query - 1)
    first = tl.maximum(earliest - window + 1, first_key)
    first, stop = own_keys(first, tl.minimum(latest + 1 - nearest, total), COLUMNS)
    first_plain = tl.maximum(latest - window + 1, first_key + replaced)
    inner = first + tl.cdiv(tl.maximum(first_plain - first, 0), COLUMNS) * COLUMNS
    outer = inner + tl.maximum(tl.minimum(earliest + 1 - nearest, stop) - inner, 0) // COLUMNS * COLUMNS

    peak, mass = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    output, column = tl.zeros([ROWS, PADDED], tl.float32), tl.arange(0, COLUMNS)
    whole = tl.full([COLUMNS], True, tl.int1)
    for start in range(inner, outer, COLUMNS):
        key = start + column
        products = product(tile, tl.trans(load_rows(keys + key * key_token, whole, HEAD_DIM, PADDED)), None)
        value_tile = load_rows(values + key * value_token, whole, HEAD_DIM, PADDED)
        if softcap is None and slopes is None:
            peak, mass, output = absorb(products, scale * LOG2_E, value_tile, peak, mass, output)
        else:
            logits = to_logits(products, offset + token[:, None] - key[None, :], scale, softcap, own_slopes)
            peak, mass, output = absorb(logits, 1.0, value_tile, peak, mass, output)
    if softcap is None and slopes is None:
        peak *= scale * LOG2_E
    for start in range(first, stop - (outer - inner), COLUMNS):
        key = tl.where(start < inner, start, start + outer - inner) + column
        is_initial = key < first_key + replaced
        key_rows = tl.where(is_initial, initial_keys + key * HEAD_DIM, keys + key * key_token)
        products = product(tile, tl.trans(load_rows(key_rows, key < stop, HEAD_DIM, PADDED)), None)
        distances = offset + token[:, None] - key[None, :]
        seen = (key < stop)[None, :] & (distances >= nearest) & (distances < window)
        logits = tl.where(seen, to_logits(products, distances, scale, softcap, own_slopes), float("-inf"))
        value_rows = tl.where(is_initial, initial_values + key * HEAD_DIM, values + key * value_token)
        value_tile = load_rows(value_rows, key < stop, HEAD_DIM, PADDED)
        peak, mass, output = absorb(logits, 1.0, value_tile, peak, mass, output)
    output, lse = conclude(peak, mass, output)
    place = (token * tl.num_programs(1) * group + head) * tl.num_programs(2) + tl.program_id(2)
    if tl.num_programs(2) > 1:
        store_rows(parts + place * HEAD_DIM, output, present, HEAD_DIM)
    else:
        store_rows(outputs + place * HEAD_DIM, output, present, HEAD_DIM)
    tl.store(lses + place, lse, present)


@triton.jit(do_not_specialize=_VARYING)
def _received_mass(
    queries: tl.tensor, keys: tl.tensor, lses: tl.tensor, masses: tl.tensor,
    query_head: tl.tensor, query_token: tl.tensor, key_head: tl.tensor, key_token: tl.tensor,
    count: tl.tensor, total: tl.tensor, group: tl.tensor,
    offset: tl.tensor, window: tl.tensor, nearest: tl.tensor, scale: tl.tensor, softcap: tl.tensor, slopes: tl.tensor,
    HEAD_DIM: tl.constexpr, PADDED: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    key, head = tl.program_id(0) * SIDE + tl.arange(0, SIDE), tl.program_id(1).to(tl.int64)
    key_tile = load_rows(keys + head // group * key_head + key * key_token, key < total, HEAD_DIM, PADDED)
    own_slopes = None if slopes is None else tl.load(slopes + head + tl.zeros([SIDE], tl.int32)).to(tl.float32)
    mass = tl.zeros([SIDE, SIDE], tl.float32)
    for first in range(0, count, SIDE):
        token = first + tl.arange(0, SIDE)
        tile = load_rows(queries + head * query_head + token * query_token, token < count, HEAD_DIM, PADDED)
        distances = offset + token[:, None] - key[None, :]
        logits = to_logits(product(tile, tl.trans(key_tile), None), distances, scale, softcap, own_slopes)
        lse = tl.load(lses + head * count + token, token < count, 0.0)
        seen = (token < count)[:, None] & (distances >= nearest) & (distances < window)
        mass += tl.exp2(tl.where(seen, logits - lse[:, None] * LOG2_E, float("-inf")))
    tl.store(masses + head * total + key, tl.sum(mass, 0), key < total)
