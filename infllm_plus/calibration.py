"""Finding the few layers whose votes point at a planted fact."""

from bisect import bisect_right
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from infllm_plus.config import Sizes
from infllm_plus.document.reading import read_into
from infllm_plus.errors import InputError
from infllm_plus.facts import generate_facts, plant
from infllm_plus.hf.cache import CACHE_ARGUMENT, MemoryCache, open_cache
from infllm_plus.hf.installed import decoder_of, require_patch
from infllm_plus.hf.patch import patch_model
from infllm_plus.text.prompt import PromptFormat

# The facts lie in this part of the text, so that all are evicted by its end.
_DEPTHS = (0.05, 0.6)


@torch.no_grad()
def score_layers(model: Any, tokenizer: Any, haystack: str, facts: int = 16, seed: int = 0) -> dict[int, float]:
    """For each layer that could vote, the mean reciprocal rank of a fact's block when that layer votes alone."""
    patch = require_patch(model)
    if patch.config.type != "inf-llm-plus" or not patch.sizes.topk:
        raise InputError("Only inf-llm-plus with a topk above 0 has layers that vote. Calibrate with such a config.")
    candidates = tuple(layer.number for layer in patch.setup.layers if layer.retrieves)
    patch_model(model, replace(patch.config, retrieval_layers=candidates))
    try:
        return _score(model, tokenizer, haystack, facts, seed)
    finally:
        patch_model(model, patch.config)


def _score(model: Any, tokenizer: Any, haystack: str, count: int, seed: int) -> dict[int, float]:
    patch = require_patch(model)
    facts, prompts = generate_facts(count, seed), PromptFormat(tokenizer, patch.config.conv_type)
    depths = torch.linspace(*_DEPTHS, count, device="cpu").tolist()
    planted = plant(haystack, [fact.statement for fact in facts], depths=depths)
    ids, starts = prompts.encode_document(planted.text)
    questions = [prompts.encode_question(planted.text, ids, fact.question, fact.answer_prefix) for fact in facts]
    read = min(kept for kept, _ in questions)
    wanted = [_blocks_of(patch.sizes, *(bisect_right(starts, edge) - 1 for edge in span)) for span in planted.spans]
    evicted = patch.sizes.evicted_blocks(read - patch.sizes.exc_block_size)
    if evicted <= max(patch.sizes.topk, *(blocks.stop for blocks in wanted)) or not all(wanted):
        raise InputError(
            f"A text of {read:,} tokens is too short to calibrate a span of {patch.sizes.span:,}. "
            "Use one of at least three spans, with --tokens or --file."
        )

    cache = MemoryCache(model)
    read_into(cache, model, ids[:read], progress=True)
    reciprocal_ranks: dict[int, list[float]] = {}
    for (kept, question), blocks in zip(tqdm(questions, "Asking"), wanted, strict=True):
        fork, state = open_cache(cache.fork(), patch, decoder_of(model))
        votes: dict[int, Tensor] = {}
        state.report_layer_votes = votes.__setitem__
        model(torch.tensor([ids[read:kept] + question], device=model.device), **{CACHE_ARGUMENT: fork})
        for layer, own in votes.items():
            rank = int((own >= own[blocks.start : blocks.stop].max()).sum())
            reciprocal_ranks.setdefault(layer, []).append(1 / rank)
    return {layer: fmean(values) for layer, values in reciprocal_ranks.items()}


def _blocks_of(sizes: Sizes, first_token: int, last_token: int) -> range:
    first, last = ((token - sizes.n_init) // sizes.block_size for token in (first_token, last_token))
    return range(max(0, first), last + 1)
