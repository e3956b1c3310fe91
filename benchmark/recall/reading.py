"""Read tokens into a cache, patched or not."""

from collections.abc import Callable
from typing import Any

import torch
from tqdm import tqdm
from transformers import DynamicCache

from infllm_plus.hf.cache import CACHE_ARGUMENT, MemoryCache
from infllm_plus.hf.patch import patch_of


def new_cache(model: Any) -> Any:
    return MemoryCache(model) if patch_of(model) else DynamicCache(config=model.config)


@torch.no_grad()
def read(model: Any, ids: list[int], after_piece: Callable[[MemoryCache], None] | None = None) -> Any:
    """A new cache that holds `ids`. Nothing votes."""
    cache, patch = new_cache(model), patch_of(model)
    if not ids:
        return cache
    row = torch.tensor([ids], device=model.device)
    if patch is None:
        model(row, logits_to_keep=1, **{CACHE_ARGUMENT: cache})  # In one call, it needs no mask and is fastest.
        return cache
    step = patch.sizes.exc_block_size
    with tqdm(total=len(ids), desc="reading", unit="token", leave=False, disable=None) as progress:
        for chunk in row.split(max(1, patch.sizes.chunk_size // step) * step, dim=1):
            model(chunk, read_only=True, logits_to_keep=1, **{CACHE_ARGUMENT: cache})
            progress.update(chunk.shape[1])
            if after_piece:
                after_piece(cache)
    return cache


def fork_point(model: Any, tokens: int, steps_before_end: int) -> int:
    """How much of a text to read beforehand, so that a retrieving type cannot tell where the question starts."""
    patch = patch_of(model)
    if patch is None or not patch.sizes.topk:
        return tokens
    step = patch.sizes.exc_block_size
    point = max(0, tokens - steps_before_end * step)
    # inf-llm cuts its steps from the start of a call. On a step's edge, they fall as in one call for the whole prompt.
    return point + -point % step if patch.config.type == "inf-llm" and steps_before_end else point
