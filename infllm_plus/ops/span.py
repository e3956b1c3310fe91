"""The buffers that a step attends to, and writing into them with plain torch ops."""

from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.ops.encoding import decode
from infllm_plus.ops.rope import Rope, Table


class Span(NamedTuple):
    """Views of a layer's buffers, [KV heads, tokens, head_dim]. `table` rotates their last, unwritten tokens."""

    keys: Tensor  # Rotated.
    values: Tensor
    rope: Rope
    table: Table
    unrotated: Tensor | None = None  # Room for a plain copy of the new keys.
    window: int | None = None


Address = tuple[int, int]  # A token's address in head 0, and the stride between heads, in tokens.


def token_addresses(keys: Address, values: Address, unrotated: Address | None, table: Table, earlier: int) -> list[int]:
    """A span with `earlier` tokens and room for one more, as the decoding kernel reads it."""
    return [*keys, *values, *(unrotated or (0, 0)), table[0].data_ptr(), table[1].data_ptr(), earlier]


def append(span: Span, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Write a step's tokens, and return its rotated queries."""
    heads, count, _ = queries.shape
    if count == 1:  # For one token, launching an op costs more than its arithmetic.
        queries, rotated = span.rope.rotate(torch.cat([queries, keys]), span.table).tensor_split((heads,))
    else:
        queries, rotated = span.rope.rotate(queries, span.table), span.rope.rotate(keys, span.table)
    span.keys.narrow(1, -count, count).copy_(rotated)
    span.values.narrow(1, -count, count).copy_(values)
    if span.unrotated is not None:
        span.unrotated.copy_(keys)
    return queries


def place(span: Span, entries: Tensor, slots: Tensor | None) -> None:
    """Fill all of `span` with stored blocks, [2, KV heads, slots, block size, head_dim]: those in `slots`, or all."""
    keys, values = decode(entries if slots is None else entries.index_select(2, slots), span.keys.dtype).flatten(2, 3)
    span.keys.copy_(span.rope.rotate(keys, span.table))
    span.values.copy_(values)
