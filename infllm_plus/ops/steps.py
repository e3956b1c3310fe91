"""Attention for all the steps of a chunk, between which the span slides.

The keys of the whole chunk lie in one buffer, and each step sees a later part of it than the one before:

    buffer   |--------------- earlier tokens ---------------|step 0|step 1|step 2|
    step 0   |initial|------------------------------------------->|
    step 1          |initial|------------------------------------------->|
    step 2                 |initial|------------------------------------------->|

The initial tokens stand in for the first keys of that part, so they have other positions in every step.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.ops.partial import Attend, Band, Partial, Scoring


class Stair(NamedTuple):
    """One step: its queries are `first_query` to `stop_query` of the chunk, and it sees no key before `first_key`."""

    first_query: int
    stop_query: int
    first_key: int


class Stairs(NamedTuple):
    """The chunk's own keys are the last of the buffer. No later step needs a key that `initial` overwrites."""

    steps: tuple[Stair, ...]
    table: Tensor  # The same numbers on the device: [steps, 3].
    window: int | None = None
    initial: Tensor | None = None  # Keys and values: [2, KV heads, steps * initial tokens, head_dim].


def attend_steps(
    attend: Attend, queries: Tensor, keys: Tensor, values: Tensor, stairs: Stairs, scoring: Scoring
) -> Partial:
    """One step after another. This writes the initial tokens into `keys` and `values`."""
    steps = with_initial_tokens(stairs, keys, values)
    return concatenate([attend_step(attend, queries, keys, values, step, stairs.window, scoring) for step in steps])


def attend_step(
    attend: Attend, queries: Tensor, keys: Tensor, values: Tensor, step: Stair, window: int | None, scoring: Scoring
) -> Partial:
    earlier = keys.shape[1] - queries.shape[1]
    own, seen = slice(step.first_query, step.stop_query), slice(step.first_key, earlier + step.stop_query)
    return attend(
        queries[:, own], keys[:, seen], values[:, seen], Band(earlier + own.start - seen.start, window), scoring
    )


def with_initial_tokens(stairs: Stairs, keys: Tensor, values: Tensor) -> Iterator[Stair]:
    """Yields each step once its initial tokens are in place."""
    if stairs.initial is None:
        yield from stairs.steps
        return
    count = stairs.initial.shape[2] // len(stairs.steps)
    initial_keys, initial_values = (part.split(count, 1) for part in stairs.initial.unbind())
    for step, own_keys, own_values in zip(stairs.steps, initial_keys, initial_values, strict=True):
        keys.narrow(1, step.first_key, count).copy_(own_keys)
        values.narrow(1, step.first_key, count).copy_(own_values)
        yield step


def concatenate(results: list[Partial]) -> Partial:
    """The results of consecutive queries as one."""
    outputs, lses = zip(*results, strict=True)
    return Partial(torch.cat(outputs, 1), torch.cat(lses, 1))
