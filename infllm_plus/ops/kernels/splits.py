"""A few queries cannot fill a card, so their keys are split among several programs. This joins the results."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from infllm_plus.ops.cards import MOST_SPLIT_PROGRAMS, MOST_SPLITS
from infllm_plus.ops.kernels.launch import Card, launch, padded, tiles
from infllm_plus.ops.kernels.tiles import load_rows
from infllm_plus.ops.partial import Partial


@cache
def count_splits(card: Card, programs: int) -> int:
    """The fewest splits with which the card is done soonest. It runs one program on each processor at a time.

    This must not depend on the number of keys, since a CUDA graph repeats one grid.
    """
    most = max(1, min(MOST_SPLITS, min(MOST_SPLIT_PROGRAMS, 2 * card.processors) // programs))
    return min(range(1, most + 1), key=lambda splits: tiles(programs * splits, card.processors) / splits)


def empty_parts(like: Tensor, splits: int) -> tuple[Tensor, Tensor]:
    """For queries `like`: outputs [tokens, heads, splits, head_dim] and their log-sum-exps."""
    heads, count, head_dim = like.shape
    return (
        like.new_empty(count, heads, splits, head_dim, dtype=torch.float32),
        like.new_empty(count, heads, splits, dtype=torch.float32),
    )


def join_parts(outputs: Tensor, lses: Tensor, dtype: torch.dtype, sinks: Tensor | None = None) -> Partial:
    count, heads, splits, head_dim = outputs.shape
    output, lse = outputs.new_empty(count, heads, head_dim, dtype=dtype), lses.new_empty(count, heads)
    launch(_join, (count, heads), outputs, lses, sinks, output, lse, splits, head_dim, padded(head_dim), MOST_SPLITS)
    return Partial(output.transpose(0, 1), lse.T)


@triton.jit
def own_keys(first: tl.tensor, stop: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's share, in whole tiles. The grid's last axis counts the splits."""
    share = tl.cdiv(tl.maximum(stop - first, 0), tl.num_programs(2) * COLUMNS) * COLUMNS
    first += tl.program_id(2) * share
    return first, tl.minimum(stop, first + share)


@triton.jit(do_not_specialize=["splits"])
def _join(
    outputs: tl.tensor, lses: tl.tensor, sinks: tl.tensor, output: tl.tensor, lse: tl.tensor, splits: tl.tensor,
    HEAD_DIM: tl.constexpr, PADDED: tl.constexpr, MOST: tl.constexpr,
) -> None:  # fmt: skip
    row, split = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.arange(0, MOST)
    masses = tl.load(lses + row * splits + split, split < splits, float("-inf"))
    sink = float("-inf") if sinks is None else tl.load(sinks + tl.program_id(1)).to(tl.float32)
    peak = tl.maximum(tl.max(masses), sink)
    base = tl.where(peak == float("-inf"), 0.0, peak)
    weights = tl.exp(masses - base)
    total = tl.sum(weights) + tl.exp(sink - base)
    total = tl.where(total == 0, 1.0, total)
    parts = load_rows(outputs + (row * splits + split) * HEAD_DIM, split < splits, HEAD_DIM, PADDED)
    joined, feature = tl.sum(parts * weights[:, None], 0) / total, tl.arange(0, PADDED)
    tl.store(output + row * HEAD_DIM + feature, joined.to(output.dtype.element_ty), feature < HEAD_DIM)
    tl.store(lse + row, peak + tl.log(total))
