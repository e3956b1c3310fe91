"""The buffers that a step attends to, and writing into them with plain torch ops."""

from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.ops.encoding import decode
from infllm_plus.rope import Rope, Table


class Span(NamedTuple):
    """Views of a layer's buffers, whose last tokens are yet to be written. `table` covers those."""

    keys: Tensor  # Rotated.
    values: Tensor
    rope: Rope
    table: Table
    unrotated: Tensor | None = None  # Room for a plain copy of the new keys.
    window: int | None = None

    def addresses(self) -> tuple[int, ...]:
        """A span with one new token, as the decoding kernel reads it. Strides count tokens."""
        (_, tokens, features), (cos, sin) = self.keys.shape, self.table
        hidden = 0 if self.window is None else max(0, tokens - self.window)
        skipped = hidden * features * self.keys.itemsize
        return (
            self.keys.data_ptr() + skipped,
            self.keys.stride(0) // features,
            self.values.data_ptr() + skipped,
            self.values.stride(0) // features,
            *((0, 0) if self.unrotated is None else (self.unrotated.data_ptr(), self.unrotated.stride(0) // features)),
            cos.data_ptr(),
            sin.data_ptr(),
            tokens - hidden - 1,
        )


def append(span: Span, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Write a step's tokens, and return its rotated queries."""
    heads, count, _ = queries.shape
    if count == 1:  # Then the number of ops is all that costs.
        queries, rotated = span.rope.rotate(torch.cat([queries, keys]), span.table).tensor_split((heads,))
    else:
        queries, rotated = span.rope.rotate(queries, span.table), span.rope.rotate(keys, span.table)
    span.keys.narrow(1, -count, count).copy_(rotated)
    span.values.narrow(1, -count, count).copy_(values)
    if span.unrotated is not None:
        span.unrotated.copy_(keys)
    return queries


def place(span: Span, entries: Tensor, slots: Tensor | None) -> None:
    """Fill all of `span` with stored blocks, [2, KV heads, slots, block size, features]: those in `slots`, or all."""
    keys, values = decode(entries if slots is None else entries.index_select(2, slots), span.keys.dtype).flatten(2, 3)
    span.keys.copy_(span.rope.rotate(keys, span.table))
    span.values.copy_(values)
