"""After a failure inside a call: take the pass back if that is exact, and otherwise make the cache refuse."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from infllm_plus.errors import InfLLMError
from infllm_plus.hf.cache import state_of
from infllm_plus.hf.passes import Pass

# Only CUDA's caching allocator has an exception class of its own.
_SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, InfLLMError):
        return False
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error).lower() for sign in _SIGNS)


def can_take_back(failed: Pass) -> bool:
    return failed.is_reversible and not any(
        job.row.setup.config.kv_dtype or layer.crop_obstacle(steps[0].start)
        for job, steps in failed.parts
        for layer in job.row.layers[: failed.layers_seen]
    )


def take_back(failed: Pass) -> None:
    for job, steps in failed.parts:
        for layer in job.row.layers[: failed.layers_seen]:
            layer.crop(steps[0].start)


@contextmanager
def spoil_if_advanced(cache: Any) -> Iterator[None]:
    """If the head fails, the cache has taken the tokens in, and the caller would feed them a second time."""
    state = state_of(cache)
    columns = state and state.columns
    try:
        yield
    except BaseException:
        if state is not None and state.columns != columns:
            state.is_whole = False
        raise
