"""After a pass has failed: undo it and try something smaller if that is exact, and otherwise fail its sequences."""

import traceback
import warnings

import torch

from infllm_plus.engine.batch import Part
from infllm_plus.engine.patch import Patch
from infllm_plus.engine.scheduler import Scheduler
from infllm_plus.engine.sequence import Sequence
from infllm_plus.errors import InfLLMError
from infllm_plus.models.parallel import count_ranks

# Only CUDA's caching allocator has an exception class of its own.
_SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, InfLLMError) or not isinstance(error, RuntimeError | MemoryError):
        return False
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error).lower() for sign in _SIGNS)


def recover(patch: Patch, scheduler: Scheduler, batch: list[Part], error: Exception) -> None:
    smaller = _smaller_chunk(patch, scheduler, batch[-1].tokens.stop, error)
    # The other ranks of a split model would be left waiting.
    may_retry = count_ranks(patch.model) == 1 and (smaller or len(batch) > 1)
    for part in batch:
        if may_retry and part.sequence.error is None and _can_undo(part):
            for layer, snapshot in zip(part.sequence.method.layers, part.snapshots or (), strict=False):
                layer.restore(snapshot)
        else:
            part.sequence.fail(error)
    if retried := [part.sequence for part in batch if part.sequence.error is None]:
        if smaller:
            _shrink(scheduler, smaller)
        else:
            scheduler.suspects.update(retried)


def recover_search(patch: Patch, scheduler: Scheduler, sequence: Sequence, error: Exception) -> None:
    """A turn of indexing or searching that failed has changed nothing, so it can be taken again with fewer pieces."""
    if count_ranks(patch.model) == 1 and (smaller := _smaller_chunk(patch, scheduler, scheduler.most_tokens, error)):
        _shrink(scheduler, smaller)
    else:
        sequence.fail(error)


def _smaller_chunk(patch: Patch, scheduler: Scheduler, tokens: int, error: Exception) -> int | None:
    """Half of a pass of `tokens` that ran out of memory. None if it failed otherwise, or cannot be made smaller."""
    smaller = max(patch.sizes.exc_block_size, tokens // 2)
    if not is_out_of_memory(error) or smaller >= min(tokens, scheduler.most_tokens):
        return None
    traceback.clear_frames(error.__traceback__)  # They hold the failed pass's tensors.
    return smaller


def _shrink(scheduler: Scheduler, tokens: int) -> None:
    warnings.warn(f"A chunk ran out of memory. Going on with chunks of {tokens} tokens.", stacklevel=1)
    scheduler.most_tokens = tokens


def _can_undo(part: Part) -> bool:
    if part.snapshots is None or (part.snapshots and part.sequence.setup.config.kv_dtype):  # Blocks were rounded.
        return False
    return all(layer.can_restore(own) for layer, own in zip(part.sequence.method.layers, part.snapshots, strict=False))
