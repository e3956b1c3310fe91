"""Driving a patched model in the tests."""

import torch

from infllm_plus import MemoryCache, patch_model
from infllm_plus.engine.heads import find_heads
from infllm_plus.engine.patch import patch_of, require_patch
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from tests.support.tiny import TINY, tiny_model


def patched(kind="inf-llm-plus", family="llama", **settings):
    return patch_model(tiny_model(family), {**TINY, "type": kind, **settings})


def calibrated(model):
    """With its retrieval heads found, so that no later call spends passes or memory on that."""
    find_heads(patch := require_patch(model), patch.setup, patch.sizes.chunk_size, progress=False)
    return model


def feed(model, cache, ids, **options):
    """The logits. Past its span, `reread` has only those of a prompt's window and of decoded tokens."""
    patch, width = patch_of(model), ids.shape[-1]
    if patch and patch.setup.method.rereads and (cache.get_seq_length() if cache else 0) + width > patch.sizes.span:
        known = patch.sizes.n_local + width - options.get("score_from", width)
        options.setdefault("logits_to_keep", 1 if options.get("read_only") else known)
    return model(ids, **{CACHE_ARGUMENT: cache}, **options).logits


def in_calls(model, ids, calls, cache=None):
    cache = MemoryCache(model) if cache is None else cache
    return torch.cat([feed(model, cache, part) for part in ids.split(calls, 1)], 1)


def naive_in_calls(naive, ids, calls):
    return torch.cat([naive.call(part) for part in ids.split(calls, 1)], 1)


def assert_close(got, expected, tolerance=1e-4):
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=0)
