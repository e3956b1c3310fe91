"""Reading tokens into a cache, so that what it holds depends on the tokens alone."""

import warnings
from array import array
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from tqdm.auto import tqdm

from infllm_plus.engine.admission import admit
from infllm_plus.engine.heads import find_heads
from infllm_plus.engine.patch import require_patch
from infllm_plus.errors import CacheError
from infllm_plus.hf.cache import MemoryCache, require_state
from infllm_plus.index.sentences import spelling_of
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.plan.shape import Workload
from infllm_plus.text.prompt import shared_length

# A document's last tokens are left for the question's call, since they may merge with what follows.
UNREAD_TOKENS = 4
# Each call ends by waiting for the device. A card, or the word index alone, takes about a second for this many chunks.
_CHUNKS_IN_A_CALL = 64


def read_into(
    cache: MemoryCache,
    model: Any,
    ids: Sequence[int],
    progress: bool,
    after_piece: Callable[[MemoryCache], None] | None = None,
    following: int = 0,
) -> None:
    """Every call is whole steps, and the rest comes last, so `chunk_size` does not change where steps fall.

    `following` tokens of the same text will be read next.
    """
    patch, state = require_patch(model), require_state(cache)
    sizes = patch.sizes
    if (end := cache.get_seq_length() + len(ids)) > sizes.span and state.setup.retriever.needs_calibration:
        chunk = admit(patch, state.setup, Workload(((end - len(ids), end),)), state.sequences)
        find_heads(patch, state.setup, chunk, progress)  # Here, so that its progress does not show within ours.
    step = sizes.exc_block_size
    whole = len(ids) - len(ids) % step
    is_quick = model.device.type != "cpu" or not state.setup.retriever.ropes
    chunks = _CHUNKS_IN_A_CALL if state.setup.method.rereads and is_quick else 1
    cuts = sorted({*range(0, whole, max(1, chunks * sizes.chunk_size // step) * step), whole, len(ids)})
    with torch.no_grad(), tqdm(total=len(ids), desc="Reading", unit="token", disable=not progress) as bar:
        for start, end in pairwise(cuts):
            piece = torch.tensor([ids[start:end]], device=model.device)
            with state.announcing(len(ids) - end + following):
                model(piece, **{CACHE_ARGUMENT: cache}, use_cache=True, read_only=True, logits_to_keep=1)
            bar.update(end - start)
            if after_piece:
                after_piece(cache)


def read_document(
    model: Any, tokenizer: Any, ids: array, progress: bool, start: MemoryCache | None = None, kept: int = 0
) -> MemoryCache:
    """A cache for a document's `ids`. The first `kept` of them are also those of `start`, which is left as it is.

    A longer document would read the last, partial step again as part of a whole one. So a cache that cannot take
    that step back exactly stops before it, and leaves it to `catch_up`.
    """
    patch = require_patch(model)
    step, end = patch.sizes.exc_block_size, max(0, len(ids) - UNREAD_TOKENS)
    held = 0 if start is None else min(kept, start.get_seq_length(), end) // step * step
    admit(patch, patch.setup, Workload(((held, len(ids)),), rows=2))  # A question gets a window of its own.
    cache = MemoryCache(model) if start is None else fork_at(start, model, held)
    require_state(cache).spell_with(spelling_of(tokenizer))
    edge = end - end % step
    if edge and patch.config.kv_dtype:  # A crop would bring blocks back into the window rounded.
        end = edge
    read_into(cache, model, ids[cache.get_seq_length() : edge], progress and held < edge, following=end - edge)
    if edge == end:
        return cache
    before = cache.fork()
    read_into(cache, model, ids[edge:end], progress and held == edge)
    return cache if _can_take_back(cache, edge) else before


def read_changed(
    model: Any, tokenizer: Any, ids: array, progress: bool, earlier: MemoryCache, earlier_ids: array
) -> MemoryCache:
    """A cache for a document's `ids`, which shares with `earlier` all that lies before the first token that differs."""
    patch, kept = require_patch(model), shared_length(ids, earlier_ids)
    # Going back would bring stored blocks into the window rounded, and the answers would not be a fresh reading's.
    is_rounded = patch.config.kv_dtype and min(kept, len(ids) - UNREAD_TOKENS) < earlier.get_seq_length()
    return read_document(
        model, tokenizer, ids, progress, None if is_rounded and not patch.setup.method.rereads else earlier, kept
    )


def catch_up(cache: MemoryCache, model: Any, ids: array) -> None:
    """Read what `cache` lacks of a document's `ids`, but for the last few."""
    if missing := ids[cache.get_seq_length() : -UNREAD_TOKENS]:
        read_into(cache, model, missing, progress=False)


def fork_at(cache: MemoryCache, model: Any, length: int) -> MemoryCache:
    """A fork of at most `length` tokens. It is empty if `cache` cannot go back that far."""
    fork = cache.fork()
    if length >= fork.get_seq_length() or _crop(fork, length):
        return fork
    warnings.warn(
        "The new text changes what was read before the document's end, and this cache cannot go back that far, "
        "so the whole document is being read again.",
        stacklevel=1,
    )
    return MemoryCache(model)


def _can_take_back(cache: MemoryCache, length: int) -> bool:
    return require_state(cache).sequences[0].crop_obstacle(length) is None


def _crop(cache: MemoryCache, length: int) -> bool:
    """Some methods and layers store too little to go back far."""
    try:
        cache.crop(length - cache.get_seq_length())
    except CacheError:
        return False
    return True
