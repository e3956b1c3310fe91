"""Judging layers and heads by questions whose evidence is known: planted facts, or a user's own question set."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from infllm_plus.document.reading import read_into
from infllm_plus.engine.heads import calibrate
from infllm_plus.engine.patch import Patch, require_patch
from infllm_plus.errors import InputError
from infllm_plus.hf.cache import CACHE_ARGUMENT, MemoryCache, open_cache
from infllm_plus.hf.patch import patch_model
from infllm_plus.index.heads import Head, Queries, best_heads
from infllm_plus.index.retriever import Retriever
from infllm_plus.models.decoder import decoder_of
from infllm_plus.question_sets.facts import generate_facts, plant
from infllm_plus.question_sets.texts import Question, Text
from infllm_plus.search.scorer import ask_scorer
from infllm_plus.search.scoring import score_blocks
from infllm_plus.text.prompt import PromptFormat

__all__ = ["score_layers"]

# The facts lie in this part of the text, so that all are evicted by its end.
_DEPTHS = (0.05, 0.6)
_CANDIDATES_FOR_A_HEAD = 3
_FEWEST_QUESTIONS = 20


class Refined(NamedTuple):
    """Both scores are mean reciprocal ranks on the half of the questions that took no part in the search."""

    calibrated: list[str]
    calibrated_score: float
    refined: list[str]
    refined_score: float


@torch.no_grad()
def score_layers(model: Any, tokenizer: Any, haystack: str, facts: int = 16, seed: int = 0) -> dict[int, float]:
    """For each layer that could retrieve, the mean reciprocal rank of a fact's block when that layer selects alone."""
    drawn = generate_facts(facts, seed)
    depths = torch.linspace(*_DEPTHS, facts, device="cpu").tolist()
    planted = plant(haystack, [fact.statement for fact in drawn], depths=depths)
    questions = [Question(0, fact.question, [], [span]) for fact, span in zip(drawn, planted.spans, strict=True)]
    setup = require_patch(model).setup
    candidates = tuple(layer.number for layer in setup.layers[: setup.config.read_layers] if layer.is_global)
    with _patched_afresh(model, retrieval_layers=candidates) as patch:
        retriever = patch.setup.retriever
        alone = {number: replace(retriever, ropes={number: retriever.ropes[number]}) for number in candidates}
        if retriever.needs_calibration:
            grades, make_head = calibrate(patch, patch.setup, patch.sizes.chunk_size, progress=True)
            for number, own in alone.items():
                own.heads = tuple(map(make_head, best_heads([grade for grade in grades if grade.layer == number])))
            retriever.heads = tuple(head for own in alone.values() for head in own.heads or ())
        rankers = _ask(model, tokenizer, Text(planted.text, questions), [fact.answer_prefix for fact in drawn])
        if len(rankers) < facts:
            raise InputError(
                f"The text is too short to calibrate a span of {patch.sizes.span:,} tokens. "
                "Use one of at least three spans, with --tokens or --file."
            )
        return {number: fmean(rank(own) for rank in rankers) for number, own in alone.items()}


@torch.no_grad()
def refine_heads(model: Any, tokenizer: Any, text: Text) -> Refined:
    """Start from the calibrated heads, and add or drop one at a time while that ranks the evidence higher."""
    with _patched_afresh(model, block_scorer=None) as patch:
        retriever = patch.setup.retriever
        grades, make_head = calibrate(patch, patch.setup, patch.sizes.chunk_size, progress=True)
        calibrated = frozenset(map(make_head, best_heads(grades)))
        retriever.heads = _in_order(calibrated | set(map(make_head, best_heads(grades, _CANDIDATES_FOR_A_HEAD))))
        rankers = _ask(model, tokenizer, text, [""] * len(text.questions))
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


def require_selection(patch: Patch) -> None:
    if not patch.setup.retriever.ropes:
        raise InputError("Only inf-llm-plus and reread, with a topk above 0, select by heads. Calibrate with one.")


@contextmanager
def _patched_afresh(model: Any, **settings: Any) -> Iterator[Patch]:
    """The heads that are tried inside never reach the user's own patch."""
    require_selection(patch := require_patch(model))
    if patch.setup.method.rereads:  # Judging heads takes stored keys, and both types use the same heads.
        settings |= asdict(patch.sizes) | {"type": "inf-llm-plus", "span": None}
    try:
        yield require_patch(patch_model(model, replace(patch.config, retrieval_heads=None, **settings)))
    finally:
        patch_model(model, patch.config)


def _ask(model: Any, tokenizer: Any, text: Text, prefixes: Sequence[str]) -> list[Callable[[Retriever], float]]:
    """Read the text and run each question once. What comes back gives a question's reciprocal rank under any heads.

    Questions whose evidence is in view anyway are left out.
    """
    patch = require_patch(model)
    sizes, config = patch.sizes, patch.config
    prompts = PromptFormat(tokenizer, config.conv_type, None, config.chat_template_kwargs)
    ids, starts = prompts.encode_document(text.body)
    asked = [
        prompts.encode_question(text.body, ids, question.text, prefix)
        for question, prefix in zip(text.questions, prefixes, strict=True)
    ]
    read = min((kept for kept, _ in asked), default=0)
    if (evicted := sizes.evicted_blocks(read)) <= sizes.topk:
        return []
    cache, state = open_cache(MemoryCache(model), patch, decoder_of(model))
    read_into(cache, model, ids[:read], progress=True)
    layers = state.sequences[0].method.searchable

    def block_at(character: int) -> int:
        return (bisect_right(starts, character) - 1 - sizes.n_init) // sizes.block_size

    def ranker(queries: Mapping[int, Queries], evidence: list[slice]) -> Callable[[Retriever], float]:
        def reciprocal_rank(retriever: Retriever) -> float:
            if retriever.config.block_scorer is None:
                scores: Tensor = score_blocks(retriever, queries, layers, read).blocks[:evicted]
            else:
                scores = ask_scorer(retriever, queries, layers, evicted)
            return fmean(1 / int((scores >= scores[blocks].max()).sum()) for blocks in evidence)

        return reciprocal_rank

    rankers = []
    for question, (kept, question_ids) in zip(tqdm(text.questions, "Asking"), asked, strict=True):
        evidence = [slice(block_at(start), block_at(end - 1) + 1) for start, end in question.evidence]
        if all(blocks.start >= 0 and blocks.stop <= evicted for blocks in evidence):
            fork, forked = open_cache(cache.fork(), patch, decoder_of(model))
            queries: dict[int, Queries] = {}
            forked.report_queries = queries.update
            prompt = torch.tensor([[*ids[read:kept], *question_ids]], device=model.device)
            model(prompt, logits_to_keep=1, **{CACHE_ARGUMENT: fork})
            rankers.append(ranker(queries, evidence))
    return rankers


def _in_order(heads: frozenset[Head]) -> tuple[Head, ...]:
    return tuple(sorted(heads, key=lambda head: (head.layer, head.number)))
