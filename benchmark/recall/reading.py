"""Read tokens into a cache, patched or not."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache

from infllm_plus.document.identity import stored_settings
from infllm_plus.document.reading import read_into
from infllm_plus.engine.patch import patch_of, require_patch
from infllm_plus.hf.cache import MemoryCache
from infllm_plus.models.attention_hook import CACHE_ARGUMENT

AfterPiece = Callable[[MemoryCache], None]


@torch.no_grad()
def read(model: Any, ids: list[int], after_piece: AfterPiece | None = None) -> Any:
    """A new cache that holds `ids`. Nothing is selected."""
    if patch_of(model):
        cache: Any = MemoryCache(model)
        read_into(cache, model, ids, sys.stderr.isatty(), after_piece)
        return cache
    cache = DynamicCache(config=model.config)
    if ids:  # In one call, it needs no mask and is fastest.
        model(torch.tensor([ids], device=model.device), logits_to_keep=1, **{CACHE_ARGUMENT: cache})
    return cache


class SharedReading:
    """Keeps the latest reading. It serves every setup that stores the same, since reading selects nothing."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._key: object = None
        self._state: Any = None

    def read(self, model: Any, ids: list[int], shared: int) -> MemoryCache:
        """A cache that holds `ids`. All who read this text want its first `shared` tokens."""
        patch = require_patch(model)
        shared = min(shared, len(ids))
        shared -= shared % patch.sizes.exc_block_size
        keeps_heads = patch.config.question_first or patch.setup.method.rereads
        key = (stored_settings(patch), keeps_heads and list(patch.setup.retriever.ropes), ids[:shared])
        if key == self._key:
            cache = MemoryCache.import_state(model, *self._state)
        else:
            self.forget()  # Frees the memory first.
            cache = read(model, ids[:shared])
            if shared:
                self._key, self._state = key, cache.export_state()
        read_into(cache, model, ids[shared:], progress=False)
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
