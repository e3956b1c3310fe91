"""`calibrate --questions`: better retrieval heads for a user's own questions, whose evidence is known.

The text is read once, with keys indexed for three times as many heads as calibration would keep. Each question's
queries are kept, so any set of those heads can then be judged without the model: by the mean of 1 / (the rank of the
evidence's best block).
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm

from infllm_plus.document.content import Content
from infllm_plus.document.reading import read_into
from infllm_plus.engine.heads import calibrate
from infllm_plus.engine.patch import Patch, require_patch
from infllm_plus.errors import InputError
from infllm_plus.generation.prompt import question_prompt
from infllm_plus.hf.cache import MemoryCache, open_cache
from infllm_plus.hf.patch import patch_model
from infllm_plus.index.heads import Head, Queries, best_heads
from infllm_plus.index.retriever import Retriever
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.models.decoder import decoder_of
from infllm_plus.question_sets.texts import Text
from infllm_plus.search.scoring import score_blocks
from infllm_plus.text.prompt import PromptFormat

_CANDIDATES_FOR_A_HEAD = 3
_FEWEST_QUESTIONS = 20


class Refined(NamedTuple):
    """Both scores are mean reciprocal ranks on the half of the questions that took no part in the search."""

    calibrated: list[str]
    calibrated_score: float
    refined: list[str]
    refined_score: float


@torch.no_grad()
def refine_heads(model: Any, tokenizer: Any, text: Text) -> Refined:
    """Start from the calibrated heads, and add or drop one at a time while that ranks the evidence higher."""
    with _patched_afresh(model) as patch:
        retriever = patch.setup.retriever
        grades, make_head = calibrate(patch, patch.setup, patch.sizes.chunk_size, progress=True)
        calibrated = frozenset(map(make_head, best_heads(grades)))
        retriever.heads = _in_order(calibrated | set(map(make_head, best_heads(grades, _CANDIDATES_FOR_A_HEAD))))
        rankers = _ask(model, tokenizer, text)
        if len(rankers) < _FEWEST_QUESTIONS:
            raise InputError(
                f"Only {len(rankers)} questions have evidence that must be selected, and refining needs "
                f"{_FEWEST_QUESTIONS}. Give more questions, or a longer text with --tokens."
            )

        @cache
        def score(heads: frozenset[Head], half: int = 0) -> float:
            return fmean(rank(replace(retriever, heads=_in_order(heads))) for rank in rankers[half::2])

        best = calibrated
        for _ in tqdm(retriever.heads, "Refining", leave=False):
            better = max([best, *filter(None, (best ^ {head} for head in retriever.heads))], key=score)
            if better == best:
                break
            best = better
        before, after = ([head.name for head in _in_order(heads)] for heads in (calibrated, best))
        return Refined(before, score(calibrated, half=1), after, score(best, half=1))


@contextmanager
def _patched_afresh(model: Any) -> Iterator[Patch]:
    """The heads that are tried inside never reach the user's own patch."""
    patch = require_patch(model)
    settings: dict[str, Any] = {"retrieval_heads": None, "block_scorer": None}
    if patch.setup.method.rereads:  # Judging heads takes stored keys, and both types use the same heads.
        settings |= asdict(patch.sizes) | {"type": "inf-llm-plus", "span": None}
    try:
        yield require_patch(patch_model(model, replace(patch.config, **settings)))
    finally:
        patch_model(model, patch.config)


def _ask(model: Any, tokenizer: Any, text: Text) -> list[Callable[[Retriever], float]]:
    """Read the text and run each question once. What comes back gives a question's reciprocal rank under any heads.

    Questions whose evidence is in view anyway are left out.
    """
    patch = require_patch(model)
    sizes, config = patch.sizes, patch.config
    prompts = PromptFormat(tokenizer, config.conv_type, None, config.chat_template_kwargs)
    content = Content(text.body, (), *prompts.encode_document(text.body))
    ids, starts = content.ids, content.starts
    asked = [question_prompt(prompts, sizes, own.text, content, "", is_bounded=False).ids for own in text.questions]
    read = min((own.kept for own in asked), default=0)
    if (evicted := sizes.evicted_blocks(read)) <= sizes.topk:
        return []
    cache, state = open_cache(MemoryCache(model), patch, decoder_of(model))
    read_into(cache, model, ids[:read], progress=True)
    layers = state.sequences[0].method.searchable

    def block_at(character: int) -> int:
        return (bisect_right(starts, character) - 1 - sizes.n_init) // sizes.block_size

    def ranker(queries: Mapping[int, Queries], evidence: list[slice]) -> Callable[[Retriever], float]:
        def reciprocal_rank(retriever: Retriever) -> float:
            scores = score_blocks(retriever, queries, layers, read).blocks[:evicted]
            return fmean(1 / int((scores >= scores[blocks].max()).sum()) for blocks in evidence)

        return reciprocal_rank

    rankers = []
    for question, prompt in zip(tqdm(text.questions, "Asking"), asked, strict=True):
        evidence = [slice(block_at(start), block_at(end - 1) + 1) for start, end in question.evidence]
        if all(blocks.start >= 0 and blocks.stop <= evicted for blocks in evidence):
            fork, forked = open_cache(cache.fork(), patch, decoder_of(model))
            queries: dict[int, Queries] = {}
            forked.report_queries = queries.update
            rest = torch.tensor([prompt[read : len(prompt)]], device=model.device)
            model(rest, logits_to_keep=1, **{CACHE_ARGUMENT: fork})
            rankers.append(ranker(queries, evidence))
    return rankers


def _in_order(heads: frozenset[Head]) -> tuple[Head, ...]:
    return tuple(sorted(heads, key=lambda head: (head.layer, head.number)))
